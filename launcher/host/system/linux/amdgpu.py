"""The memory of AMD's GPUs, from the files of the amdgpu driver."""

from __future__ import annotations

import glob

from launcher.contract.facts import Memory
from launcher.host.system.linux import procfs

# A GPU inside the processor reports a small reserved part of the system's memory, and takes the rest as it needs it.
LARGEST_RESERVE = 2 * 2**30


def memories(devices: str = "/sys/class/drm") -> tuple[Memory, ...]:
    found = []
    for folder in sorted(glob.glob(f"{devices}/renderD*/device")):
        total, used = (int(procfs.read(f"{folder}/mem_info_vram_{name}") or 0) for name in ("total", "used"))
        if total > LARGEST_RESERVE:
            found.append(Memory(total, total - used))
    return tuple(found)
