"""NVIDIA GPUs and who uses them, as nvidia-smi tells it. Numbers follow the PCI bus, as its own do."""

from __future__ import annotations

import os

from launcher.contract.facts import Gpu, GpuUser, Memory
from launcher.host.system.places import path_folders
from launcher.host.system.tool import output_of

# Without persistence mode, the driver takes a second or two to wake each GPU.
TIMEOUT = 20.0
MIB = 1 << 20
# Where WSL, some container runtimes and older Windows drivers put it.
OFF_PATH = ("/usr/bin", "/usr/lib/wsl/lib", "/usr/local/nvidia/bin", r"C:\Program Files\NVIDIA Corporation\NVSMI")


def gpus(timeout: float = TIMEOUT) -> list[Gpu]:
    """Empty where nvidia-smi is missing, broken or stuck."""
    found = []
    # The name comes last because it may hold a comma.
    for row in _query("gpu", "index,uuid,memory.total,memory.free,utilization.gpu,name", timeout):
        number, uuid, total, free, busy, name = row
        memory = Memory(_bytes(total) or 0, _bytes(free) or 0)
        found.append(Gpu(int(number), name, memory, uuid, _number(busy)))
    return found


def gpu_users(timeout: float = TIMEOUT) -> list[GpuUser]:
    rows = _query("compute-apps", "pid,gpu_uuid,used_gpu_memory", timeout)
    if not rows:
        return []
    numbers = {uuid: int(number) for number, uuid in _query("gpu", "index,uuid", timeout)}
    return [GpuUser(int(pid), numbers[uuid], _bytes(used)) for pid, uuid, used in rows if uuid in numbers]


def _query(subject: str, fields: str, timeout: float) -> list[list[str]]:
    """The rows that start with a number. It prints its complaints among them, also when only one GPU is at fault."""
    program = _program()
    if program is None:
        return []
    text = output_of([program, f"--query-{subject}={fields}", "--format=csv,noheader,nounits"], timeout)
    commas = fields.count(",")
    rows = ([cell.strip() for cell in line.split(",", commas)] for line in text.splitlines())
    return [row for row in rows if len(row) == commas + 1 and row[0].isdecimal()]


def _program() -> str | None:
    name = "nvidia-smi.exe" if os.name == "nt" else "nvidia-smi"
    paths = (os.path.join(folder, name) for folder in (*path_folders(), *OFF_PATH) if os.path.isabs(folder))
    return next((path for path in paths if os.path.isfile(path)), None)


def _number(cell: str) -> float | None:
    """None for [N/A], [Not Supported] and the like."""
    try:
        return float(cell)
    except ValueError:
        return None


def _bytes(mebibytes: str) -> int | None:
    number = _number(mebibytes)
    return None if number is None else int(number * MIB)
