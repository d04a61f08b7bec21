"""NVIDIA GPUs and who uses them, as nvidia-smi tells it. Numbers follow the PCI bus, as its own do."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from launcher.contract.facts import Gpu, GpuUser, Memory
from launcher.host.system.places import path_folders
from launcher.host.system.tool import output_of

# Without persistence mode, the driver takes a second or two to wake each GPU.
TIMEOUT = 20.0
MIB = 1 << 20
NO_ERRORS = ("No devices were found", "WARNING:")
# Where WSL, some container runtimes and older Windows drivers put it.
OFF_PATH = ("/usr/bin", "/usr/lib/wsl/lib", "/usr/local/nvidia/bin", r"C:\Program Files\NVIDIA Corporation\NVSMI")


class Driver(NamedTuple):
    """What decides which builds of torch run on one GPU. None is what nvidia-smi does not say."""

    major: int | None  # of the driver's version
    capability: float | None


def gpus(timeout: float = TIMEOUT) -> list[Gpu]:
    """Lists the GPUs, or none where nvidia-smi is missing, broken or stuck."""
    return gpus_and_error(timeout)[0]


def gpus_and_error(timeout: float = TIMEOUT) -> tuple[list[Gpu], str | None]:
    """Lists the GPUs, and returns the error that nvidia-smi printed in place of some or all of them."""
    found = []
    # The name comes last because it may hold a comma.
    fields = "index,uuid,memory.total,memory.free,utilization.gpu,name"
    text = _csv("gpu", fields, timeout)
    for row in _rows(text, fields):
        number, uuid, total, free, busy, name = row
        memory = Memory(_bytes(total) or 0, _bytes(free) or 0)
        found.append(Gpu(int(number), name, memory, uuid, _number(busy)))
    lines = map(str.strip, text.splitlines())
    errors = (line for line in lines if line and not line[0].isdecimal() and not line.startswith(NO_ERRORS))
    return found, next(errors, None)


def drivers(names: Sequence[str] | None, timeout: float = TIMEOUT) -> list[Driver]:
    """Describes the GPUs with these numbers or UUIDs. None, or a name that matches none, as a MIG one, means all."""
    rows = _query("gpu", "index,uuid,driver_version", timeout) if names is None or names else []
    chosen = [row for row in rows for name in names or () if name == row[0] or row[1].startswith(name)]
    # Asked apart, because one field that an older driver does not know fails the whole query.
    capabilities = {row[0]: _number(row[1]) for row in _query("gpu", "index,compute_cap", timeout)} if rows else {}
    return [
        Driver(int(major) if (major := version.partition(".")[0]).isdecimal() else None, capabilities.get(number))
        for number, _, version in (chosen if names and len(chosen) == len(names) else rows)
    ]


def gpu_users(timeout: float = TIMEOUT) -> list[GpuUser]:
    rows = _query("compute-apps", "pid,gpu_uuid,used_gpu_memory", timeout)
    # Windows hides the memory of processes, and lists all that draw on the desktop among those that compute.
    drawing = _drawing(timeout) if any(_bytes(used) is None for _, _, used in rows) else set()
    rows = [row for row in rows if row[0] not in drawing]
    if not rows:
        return []
    numbers = {uuid: int(number) for number, uuid in _query("gpu", "index,uuid", timeout)}
    return [GpuUser(int(pid), numbers[uuid], _bytes(used)) for pid, uuid, used in rows if uuid in numbers]


def _drawing(timeout: float) -> set[str]:
    """Finds the pids whose type is G or C+G, which no CSV query tells."""
    found, pid = set(), ""
    for line in _ask(["-q", "-d", "PIDS"], timeout).splitlines():
        label, _, value = (part.strip() for part in line.partition(":"))
        if label == "Process ID":
            pid = value
        elif label == "Type" and "G" in value.split("+"):
            found.add(pid)
    return found


def _query(subject: str, fields: str, timeout: float) -> list[list[str]]:
    return _rows(_csv(subject, fields, timeout), fields)


def _csv(subject: str, fields: str, timeout: float) -> str:
    return _ask([f"--query-{subject}={fields}", "--format=csv,noheader,nounits"], timeout)


def _ask(arguments: Sequence[str], timeout: float) -> str:
    program = _program()
    return output_of([program, *arguments], timeout) if program else ""


def _rows(text: str, fields: str) -> list[list[str]]:
    """Returns the rows that start with a number. nvidia-smi prints its errors among them."""
    commas = fields.count(",")
    rows = ([cell.strip() for cell in line.split(",", commas)] for line in text.splitlines())
    return [row for row in rows if len(row) == commas + 1 and row[0].isdecimal()]


def _program() -> str | None:
    name = "nvidia-smi.exe" if os.name == "nt" else "nvidia-smi"
    paths = (os.path.join(folder, name) for folder in (*path_folders(), *OFF_PATH) if os.path.isabs(folder))
    return next((path for path in paths if os.path.isfile(path)), None)


def _number(cell: str) -> float | None:
    """Parses a number, or returns None for [N/A], [Not Supported] and the like."""
    try:
        return float(cell)
    except ValueError:
        return None


def _bytes(mebibytes: str) -> int | None:
    number = _number(mebibytes)
    return None if number is None else int(number * MIB)
