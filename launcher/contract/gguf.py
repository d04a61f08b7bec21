"""Reading the headers of GGUF files, on the controller or on a host. Bad input raises ValueError."""

import os
import re
import struct
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple, Optional

MAX_HEADER = 2**28  # bytes; a large vocabulary takes a tenth of that
_MAX_ENTRIES = 2**17
_MAX_WORDS = 2**22
_KEPT = 4096  # longer arrays and strings are the vocabulary and the chat template, which no plan needs
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


class GgufFile(NamedTuple):
    name: str
    size: int
    settings: dict[str, Any]
    tensors: dict[str, int]  # bytes, with the padding after each


class Gguf(NamedTuple):
    """A model or an adapter, in one file or several."""

    files: tuple[GgufFile, ...]

    @property
    def tensors(self) -> dict[str, int]:
        return {name: size for file in self.files for name, size in file.tensors.items()}

    @property
    def architecture(self) -> str:
        return str(self.files[0].settings.get("general.architecture", ""))

    @property
    def is_adapter(self) -> bool:
        return bool(self.files[0].settings.get("general.type") == "adapter")

    def number(self, key: str) -> int:
        """Returns a setting of the architecture, or 0. Of one that differs between layers, it is the largest."""
        value = self.files[0].settings.get(f"{self.architecture}.{key}")
        return max([0, *(each for each in (value if isinstance(value, list) else [value]) if isinstance(each, int))])


def parts_of(name: str) -> list[str]:
    """Lists all files of the split model that this one belongs to, or else only this one."""
    found = _PART.search(name)
    count = int(found[2]) if found else 0
    return [_PART.sub(f"-{part + 1:05}-of-{count:05}", name) for part in range(count)] or [name]


def models_among(names: Iterable[str], tag: Optional[str] = None) -> list[str]:
    """Lists the first file of each model. With `tag`, only those that are named so or end with it."""
    firsts = {
        _PART.sub(r"-00001-of-\2", name)
        for name in names
        if name.lower().endswith(".gguf") and not re.search(r"(^|/)(\.|imatrix)|mmproj", name.lower())
    }
    ending = re.compile(rf"(^|[-./_]){re.escape(tag or '')}(\.gguf)?$", re.IGNORECASE)
    return sorted(name for name in firsts if not tag or name == tag or ending.search(_PART.sub("", name)))


def read_path(path: str) -> tuple[str, Gguf]:
    """Reads a file with its other parts, or a folder's one model. Returns the folder too."""
    folder, name = os.path.split(path)
    if os.path.isdir(path):
        folder, found = path, models_among(os.listdir(path))
        if len(found) != 1:
            raise ValueError(f"it holds several models: {', '.join(found)}" if found else "it holds no GGUF model")
        name = found[0]
    files = []
    for part in parts_of(name):
        if not os.path.isfile(os.path.join(folder, part)):
            raise ValueError(f"{part} is missing")
        with open(os.path.join(folder, part), "rb") as file:
            files.append(read_header(file, part, os.fstat(file.fileno()).st_size))
    return folder, joined(files)


def joined(files: Sequence[GgufFile]) -> Gguf:
    count = files[0].settings.get("split.count") or 1
    if count != len(files):
        raise ValueError(f"{files[0].name} is one of {count} parts, whose names must end as in -00001-of-00002.gguf")
    return Gguf(tuple(files))


def read_header(file: IO[bytes], name: str, size: int) -> GgufFile:
    reader = _Reader(file, name, size)
    magic = reader.take(min(size, 4))
    if magic != b"GGUF":
        raise ValueError(f"{name} is {'only a Git LFS pointer' if magic == b'vers' else 'not a GGUF file'}")
    if (version := reader.number("I")) not in (2, 3):
        raise ValueError(f"{name} has version {version} of the format, and only 2 and 3 are known")
    tensors, keys = reader.count(_MAX_ENTRIES), reader.count(_MAX_ENTRIES)
    settings = {reader.string(): reader.value(reader.number("I")) for _ in range(keys)}
    offsets = {}
    for _ in range(tensors):
        tensor = reader.string()
        reader.take(8 * reader.number("I") + 4)  # its shape and type
        offsets[tensor] = reader.number("Q")
    alignment = settings.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise reader.damaged()
    # A tensor reaches to the next one, so a type that llama.cpp adds later needs no entry here.
    names = sorted(offsets, key=offsets.__getitem__)
    ends = [*(offsets[each] for each in names[1:]), size - reader.position - -reader.position % alignment]
    if names and ends[-1] <= offsets[names[-1]]:
        raise ValueError(f"{name} is cut short")
    return GgufFile(name, size, settings, {each: end - offsets[each] for each, end in zip(names, ends)})


class _Reader:
    def __init__(self, file: IO[bytes], name: str, size: int) -> None:
        self._file, self._name, self._size = file, name, size
        self.position = 0

    def damaged(self) -> ValueError:
        return ValueError(f"the header of {self._name} is damaged")

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > MAX_HEADER:
            raise self.damaged()
        if self.position > self._size or len(data := self._file.read(count)) < count:
            raise ValueError(f"{self._name} is cut short")
        return data

    def number(self, form: str) -> Any:
        return struct.unpack(f"<{form}", self.take(struct.calcsize(form)))[0]

    def count(self, limit: int) -> int:
        if (count := int.from_bytes(self.take(8), "little")) > limit:
            raise self.damaged()
        return count

    def string(self) -> str:
        return self.take(self.count(MAX_HEADER))[:_KEPT].decode("utf-8", "replace")

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise self.damaged()
        item, count = self.number("I"), self.count(_MAX_WORDS)
        if item in _SCALARS:
            data = self.take(count * struct.calcsize(_SCALARS[item]))
            return list(struct.unpack(f"<{count}{_SCALARS[item]}", data)) if count <= _KEPT else None
        if item != _STRING:
            raise self.damaged()
        for _ in range(count):
            self.take(self.count(MAX_HEADER))
        return None
