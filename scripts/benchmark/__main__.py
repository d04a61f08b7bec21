"""Measures ddpctl beside its peers on namespace hosts, and prints a Markdown table.

    python -m scripts.benchmark [--rounds N] [PART ...]

Needs root, the dev extra, and Debian's pdsh, openmpi-bin, parallel and rsync.
"""

import argparse
import compileall
import os
import shutil
import sys

from scripts.benchmark import bridge, copying, gguf, launching, overhead, queueing, transfer
from tests.support import lab

PARTS = {
    "ddp": launching.small_job,
    "wide": launching.many_hosts,
    "scale": launching.growth,
    "logs": transfer.log_lines,
    "sync": transfer.sync,
    "push": copying.push,
    "share": copying.background,
    "supervisor": overhead.supervisor,
    "help": overhead.help_text,
    "status": overhead.status,
    "delay": launching.slow_link,
    "bridge": bridge.beside_gloo,
    "gguf": gguf.beside_llama_cpp,
    "handover": queueing.handover,
    "sweep": queueing.sweep,
    "waiting": queueing.waiting,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    if not lab.available() or not all(map(shutil.which, ("pdsh", "mpirun", "parallel", "rsync"))):
        sys.exit("error: run as root, after: apt install openssh-server iproute2 pdsh openmpi-bin parallel rsync")
    # As on a user's machine: an install compiles the package, and a shell does not set these.
    compileall.compile_dir(lab.CHECKOUT / "launcher", quiet=1)
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED"):
        os.environ.pop(name, None)
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start, medians of {options.rounds}\n")
    print("| Work | ddpctl | Compared with | Ratio |\n|---|---|---|---|")
    before = _cpu_ticks()
    for name in options.parts or PARTS:
        for row in PARTS[name](options.rounds):
            print(f"| {' | '.join(row)} |", flush=True)
    spent = [now - then for now, then in zip(_cpu_ticks(), before, strict=True)]
    print(f"\nThe hypervisor took {spent[-1] / sum(spent):.1%} of the cores' time")


def _cpu_ticks() -> list[int]:
    """The last is the time that was stolen from a virtual machine. It slows most whichever contender computes more."""
    with open("/proc/stat") as file:
        return [int(word) for word in file.readline().split()[1:9]]


main()
