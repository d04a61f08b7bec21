"""The parts of a host's state that make jobs fail late: disks, limits, logind and GPUs in use."""

from __future__ import annotations

import contextlib
import os
import shutil

from launcher.contract.checkup import Disk, GpuHolder, HostHealth, Logind
from launcher.contract.errors import DdpctlError
from launcher.contract.facts import Memory
from launcher.host.agent.session import Session
from launcher.host.runs.cleanup import run_of
from launcher.host.runs.rundir import names_in
from launcher.host.system.gpus import gpu_users

SYSTEMD_FOLDERS = ("etc/systemd", "run/systemd", "usr/local/lib/systemd", "usr/lib/systemd")  # the first wins
FIRST_ORDINARY_USER = 1000


def examine(session: Session, workdir: str) -> HostHealth:
    condition = HostHealth(disks=_disks(workdir, session.state), gpu_holders=_gpu_holders(session))
    if session.system.family != "linux":
        return condition
    import resource

    open_files, memlock = resource.getrlimit(resource.RLIMIT_NOFILE)[1], resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    shm = shutil.disk_usage("/dev/shm") if os.path.isdir("/dev/shm") else None
    return condition._replace(
        shm=Memory(shm.total, shm.free) if shm else Memory(0, 0),
        open_files=None if open_files == resource.RLIM_INFINITY else open_files,
        memlock=None if memlock == resource.RLIM_INFINITY else memlock,
        infiniband=any(name.startswith("uverbs") for name in names_in("/dev/infiniband")),
        logind=logind("/", session.system.user(), os.getuid()),
    )


def logind(root: str, user: str, uid: int) -> Logind:
    running = os.path.isdir(os.path.join(root, "run/systemd/seats"))
    if not running or os.path.exists(os.path.join(root, "var/lib/systemd/linger", user)):
        return Logind()
    settings = _logind_settings(root)

    def is_on(name: str) -> bool:
        return settings.get(name, "").lower() in ("yes", "true", "on", "1")

    only, spared = settings.get("KillOnlyUsers", "").split(), settings.get("KillExcludeUsers", "root").split()
    kills = user not in spared and (user in only if only else is_on("KillUserProcesses"))
    return Logind(kills, is_on("RemoveIPC") and uid >= FIRST_ORDINARY_USER)


def _logind_settings(root: str) -> dict[str, str]:
    folders = [os.path.join(root, folder) for folder in SYSTEMD_FOLDERS]
    main = [path for folder in folders if os.path.exists(path := os.path.join(folder, "logind.conf"))][:1]
    drop_ins = {
        name: os.path.join(folder, "logind.conf.d", name)
        for folder in reversed(folders)
        for name in names_in(os.path.join(folder, "logind.conf.d"))
        if name.endswith(".conf")
    }
    built_in, chosen = {"RemoveIPC": "yes"}, {}
    for path in [*main, *(drop_ins[name] for name in sorted(drop_ins))]:
        with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
            for line in file:
                name, _, value = (part.strip() for part in line.partition("="))
                if not name.startswith("#"):
                    chosen[name] = value
                elif path in main:  # distributions differ in their defaults, and list them there as comments
                    built_in[name[1:]] = value
    return {**built_in, **chosen}


def _disks(*folders: str) -> tuple[Disk, ...]:
    found: dict[int, Disk] = {}
    for folder in folders:
        existing = folder
        while not os.path.exists(existing) and os.path.dirname(existing) != existing:
            existing = os.path.dirname(existing)
        try:
            disk = Disk(folder, shutil.disk_usage(existing).free, os.access(existing, os.W_OK))
            found.setdefault(os.stat(existing).st_dev, disk)
        except OSError:  # a drive that is not there
            found[-1] = Disk(folder, 0, False)
    return tuple(found.values())


def _gpu_holders(session: Session) -> tuple[GpuHolder, ...]:
    users = gpu_users()
    tagged = session.system.tagged(session.state) if users else {}
    jobs = {}
    for process, tag in tagged.items():
        with contextlib.suppress(OSError, ValueError, DdpctlError):
            jobs[process.pid] = run_of(session.system, tag).plan().run.job
    return tuple(GpuHolder(user.gpu, user.pid, user.memory_bytes, jobs.get(user.pid)) for user in users)
