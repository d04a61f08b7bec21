"""Sending files to a host, block by block. `push`, the sync's large files and a model's weights all go this way."""

import threading
from collections.abc import Callable, Iterable, Sequence

from launcher.contract.blocks import BLOCK, FileInfo, Hashed, block_count, block_hash, block_size, read_block
from launcher.contract.errors import Finding, Refused
from launcher.host.agent.calls import transfer
from launcher.remote.agent import Agent

Places = Sequence[tuple[int, int]]  # each a file's index in its batch, and a block's in that file
_PLACE_COST = 100  # bytes, so that a message of tiny files stays small too


class Source:
    """A file to send. `read` gives the block with an index. Hosts that get the same file share its hashing."""

    def __init__(self, info: FileInfo, read: Callable[[int], bytes]) -> None:
        self.info, self.read = info, read
        self._hashed: Hashed | None = None
        self._hashing = threading.Lock()

    @classmethod
    def of_file(cls, path: str, info: FileInfo) -> "Source":
        def read(index: int) -> bytes:
            try:
                return read_block(path, info.size, index)
            except OSError as error:
                raise Refused(Finding(f"cannot read {path}: {error.strerror}", "mend that, and try again")) from None

        return cls(info, read)

    def hashed(self) -> Hashed:
        with self._hashing:
            if self._hashed is None:
                blocks = map(self.read, range(block_count(self.info.size)))
                self._hashed = Hashed(self.info, b"".join(map(block_hash, blocks)))
            return self._hashed


def bytes_in(batch: Sequence[Source], places: Iterable[tuple[int, int]]) -> int:
    return sum(block_size(batch[index].info.size, block) for index, block in places)


def begin(agent: Agent, folder: str, batch: Sequence[Source]) -> Places:
    """Tell a host what is coming. Returns the blocks that it has neither in an old version nor from an earlier try."""
    return agent.call(transfer.begin, folder, [source.hashed() for source in batch])


def send_blocks(agent: Agent, batch: Sequence[Source], places: Places, on_sent: Callable[[int], None]) -> None:
    with agent.pipeline(depth=8) as pipeline:
        message: list[tuple[int, int, bytes]] = []
        size = 0
        for count, (index, block) in enumerate(places, 1):
            message.append((index, block, batch[index].read(block)))
            size += len(message[-1][2])
            if size + _PLACE_COST * len(message) >= BLOCK or count == len(places):
                pipeline.send(transfer.write, message)
                on_sent(size)
                message, size = [], 0
