"""The files that one host needs, read straight out of the model's own.

Each layer is a file, so when free memory moves the split, only the layers that changed hosts travel.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.contract.checkpoint import MANIFEST, Tensor, lay_out, part_file, small_files
from launcher.contract.errors import Finding, Refused
from launcher.models.source import ModelSource

_CHUNK = 4 * 2**20


@dataclass(frozen=True)
class SliceFile:
    """A file that is never stored on the controller: some bytes, then stretches of other files."""

    name: str
    head: bytes = b""
    stretches: tuple[tuple[Path, int, int], ...] = ()  # path, offset, length

    @property
    def size(self) -> int:
        return len(self.head) + sum(length for _, _, length in self.stretches)

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        stop = self.size if stop is None else stop
        buffer = bytearray(self.head[start:stop])
        position = len(self.head)
        for path, offset, length in self.stretches:
            begin, end = max(start - position, 0), min(stop - position, length)
            position += length
            with path.open("rb") as file:
                file.seek(offset + begin)
                while begin < end:
                    data = file.read(min(_CHUNK, end - begin))
                    if not data:
                        raise Refused(Finding(f"{path} changed while it was being sent", "start again"))
                    begin += len(data)
                    buffer += data
                    if len(buffer) >= _CHUNK:
                        yield bytes(buffer)
                        buffer.clear()
        if buffer or not self.size:
            yield bytes(buffer)


def slice_for(source: ModelSource, layers: range) -> list[SliceFile]:
    checkpoint = source.checkpoint
    by_part: dict[str | None, list[Tensor]] = defaultdict(list)
    for tensor in checkpoint.tensors:
        by_part[checkpoint.part_of(tensor.name)].append(tensor)
    listed = [t._replace(file=_file_name(part), offset=0) for part, tensors in by_part.items() for t in tensors]
    tokenizes = layers.start == 0 or layers.stop == checkpoint.layers  # the last stage enforces grammars
    small = [path for path in map(Path, small_files(str(source.folder))) if tokenizes or path.name == "config.json"]
    return [
        *(SliceFile(path.name, stretches=((path, 0, path.stat().st_size),)) for path in small),
        SliceFile(MANIFEST, json.dumps({"tensors": listed}).encode()),
        *(
            _safetensors(_file_name(part), source.folder, by_part[part])
            for part in sorted(checkpoint.parts_for(layers))
            if part in by_part
        ),
    ]


def _file_name(part: str | None) -> str:
    return part_file(part) if part else ""


def _safetensors(name: str, folder: Path, tensors: list[Tensor]) -> SliceFile:
    head, ordered = lay_out(name, tensors)
    stretches = {tensor.name: (folder / tensor.file, tensor.offset, tensor.size) for tensor in tensors}
    return SliceFile(name, head, tuple(stretches[tensor.name] for tensor in ordered))
