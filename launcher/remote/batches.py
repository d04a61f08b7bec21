"""The project's files, read in batches. Hosts that want the same files share the reading."""

import functools
import os
import threading
from collections.abc import Iterator, Sequence

from launcher.contract.sync import UNKNOWN, Piece
from launcher.project.files import unreadable
from launcher.project.manifest import Manifest

BATCH = 2**19
KEPT = 48  # batches; a host that falls further behind has its own read again

Batch = tuple[list[Piece], bytes]


class Batches:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._reading = threading.Lock()
        self._recent = functools.lru_cache(KEPT)(self._read)

    def of(self, names: Sequence[str]) -> Iterator[Batch]:
        for places in self._cut(names):
            with self._reading:
                batch = self._recent(places)
            yield batch

    def _cut(self, names: Sequence[str]) -> Iterator[tuple[tuple[str, int], ...]]:
        """Yields each batch's files and offsets, by the sizes that the scan found."""
        places, filled = [], 0
        for name in names:
            _, scanned, link = self._manifest.files[name]
            size = scanned.st_size if link is None else 0
            for offset in range(0, size or 1, BATCH):
                places.append((name, offset))
                filled += min(BATCH, size - offset) + 100
                if filled >= BATCH:
                    yield tuple(places)
                    places, filled = [], 0
        if places:
            yield tuple(places)

    def _read(self, places: tuple[tuple[str, int], ...]) -> Batch:
        pieces, blocks = zip(*(self._piece(name, offset) for name, offset in places), strict=True)
        return list(pieces), b"".join(blocks)

    def _piece(self, name: str, offset: int) -> tuple[Piece, bytes]:
        _, scanned, link = self._manifest.files[name]
        signature = self._manifest.signatures[name]
        if link is not None:
            return Piece(name, signature, 0, True), b""
        try:
            with open(f"{self._manifest.project}/{name}", "rb", buffering=0) as file:
                if offset:
                    file.seek(offset)
                size = min(BATCH, scanned.st_size - offset)
                block = file.read(size)
                while len(block) < size and (more := file.read(size - len(block))):
                    block += more
                status = os.fstat(file.fileno())
        except OSError as error:
            raise unreadable(error) from None
        if (status.st_size, status.st_mtime_ns) != (scanned.st_size, scanned.st_mtime_ns):
            signature = signature[:3] + UNKNOWN
        return Piece(name, signature, len(block), offset + BATCH >= scanned.st_size), block
