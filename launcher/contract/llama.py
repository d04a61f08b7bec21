"""What a host's build of llama.cpp is, and what it can do."""

import re
from typing import NamedTuple, Optional

SERVER = "llama-server"
WORKERS = ("ggml-rpc-server", "rpc-server")  # its name now, and earlier
CACHED_ABOVE = 10 * 2**20  # a worker keeps only larger tensors on its disk
_DEVICE = re.compile(r"^ +(\w+): .*\((\d+) MiB, (\d+) MiB free\)", re.MULTILINE)


class Device(NamedTuple):
    name: str  # such as CUDA0
    total: int
    free: int


class Build(NamedTuple):
    server: str
    worker: Optional[str]  # in the same folder, and so of the same build
    version: str  # as it prints it
    options: tuple[str, ...]
    devices: tuple[Device, ...]  # without the CPU


def as_field(text: str) -> str:
    """Quotes a value for an option that llama.cpp reads as a row of CSV."""
    return '"' + text.replace('"', '""') + '"' if "," in text or text.startswith('"') else text


def devices_in(listing: str) -> tuple[Device, ...]:
    """Leaves out BLAS, which has no memory, and all backends but the first, which show the same GPUs again."""
    found = [Device(name, int(total) << 20, int(free) << 20) for name, total, free in _DEVICE.findall(listing)]
    found = [device for device in found if device.total]
    return tuple(each for each in found if each.name.rstrip("0123456789") == found[0].name.rstrip("0123456789"))
