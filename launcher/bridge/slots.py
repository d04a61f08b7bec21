"""Memory that a gate shares with a rank. A large frame is decrypted into it, and so is not copied through loopback.

Only Linux has it. Elsewhere, and whenever no slot is free, a frame's data follows its header on the connection.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import weakref
from collections.abc import Iterator

SLOT = 2**21  # bytes
COUNT = 12
SMALLEST = 2**15  # a smaller frame is cheaper to copy
# The first page has a byte for each slot: the rank sets it when the slot is free, and the gate clears it.
_FLAGS = 4096
_SIZE = _FLAGS + COUNT * SLOT


class Slots:
    """One stream's. They are numbered from 1, so that 0 can stand for none."""

    def __init__(self, descriptor: int) -> None:
        self._memory, self._pid = mmap.mmap(descriptor, _SIZE), os.getpid()

    def take(self, size: int) -> int:
        """In the gate: reserve a slot for so many bytes, if one is free. The first is preferred, to touch few pages."""
        number = self._memory.find(b"\1", 1, COUNT + 1) if SMALLEST <= size <= SLOT else -1
        if number < 0:
            return 0
        self._memory[number] = 0
        return number

    def view(self, number: int, size: int) -> memoryview:
        start = _FLAGS + (number - 1) * SLOT
        return memoryview(self._memory)[start : start + size]

    def lend(self, number: int, size: int) -> memoryview:
        """In the rank: the slot is free again once the result is gone. A tensor on it keeps it; a slice does not."""
        content = self.view(number, size)
        weakref.finalize(content, self.free, number).atexit = False
        return content

    def free(self, number: int) -> None:
        if os.getpid() == self._pid:  # and not a forked child, such as a data loader's worker
            self._memory[number] = 1


@contextlib.contextmanager
def offer() -> Iterator[tuple[Slots | None, str, str]]:
    """In the gate: make slots, and give the arguments for `accept`. None is free until that call has succeeded."""
    made, path, name = None, "", f"ddpctl-{os.urandom(8).hex()}"
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux" and hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError):
                descriptor = os.memfd_create(name)
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, _SIZE)
                made, path = Slots(descriptor), f"/proc/{os.getpid()}/fd/{descriptor}"
        yield made, path, name


def accept(path: str, name: str) -> Slots | None:
    """In the rank. One that is in a container sees other processes than its gate does, and does without slots."""
    with contextlib.suppress(OSError):
        if name in os.readlink(path):
            with open(path, "r+b", buffering=0) as file:
                slots = Slots(file.fileno())
            for number in range(1, COUNT + 1):
                slots.free(number)
            return slots
    return None
