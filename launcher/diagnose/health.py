"""The checks that only `doctor` has time for."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from launcher.contract import wording
from launcher.contract.checkup import HostHealth, Torch
from launcher.contract.errors import Finding
from launcher.contract.probes import Reach
from launcher.diagnose.checks import differences
from launcher.diagnose.gpus import has_unusable_gpus
from launcher.diagnose.paths import kept_off_the_local_network
from launcher.plan.network import Site
from launcher.plan.roles import gpus_of, needs_gpu

FULL_DISK, LOW_DISK = 50 * 10**6, 10**9
LOW_SHM = 500 * 10**6
LOW_MEMLOCK = 2**30
LOW_OPEN_FILES = 4096
CLOCK_SLACK = 2.0


def check_condition(site: Site, health: HostHealth, job: str) -> list[Finding]:
    found = [
        *_torch(site, health.torch),
        *_gpus(site, health, job),
        *_space(health),
        *_limits(health),
        *_logind(health),
    ]
    if health.resolver_stalls:
        message = "its DNS resolver does not answer, and torch's reverse look-ups will add 10 s or more to every start"
        found.append(_warning(message, "mend its nameserver, or list the hosts' addresses in its /etc/hosts"))
    return [finding._replace(hosts=(site.name,)) for finding in found]


def check_pythons(sites: Sequence[Site]) -> Iterator[Finding]:
    pythons = {site.name: site.survey.python for site in sites if site.host.procs != 0}
    versions = {name: python.version.rpartition(".")[0] for name, python in pythons.items() if python}
    yield from differences("Python", versions, "give all hosts the same minor version, with `python`")


def check_clocks(offsets: Mapping[str, tuple[float, float]]) -> Iterator[Finding]:
    """Warns of clocks that differ. `offsets` has each host's lead over the controller, and its margin of error."""
    # The controller has a vote too, which settles a tie between two hosts.
    usual = statistics.median_low([0.0, *(offset for offset, _ in offsets.values())])
    for name, (offset, error) in offsets.items():
        if len(offsets) > 1 and abs(offset - usual) > CLOCK_SLACK + error:
            gap = f"{wording.duration(round(abs(offset - usual)))} {'ahead of' if offset > usual else 'behind'}"
            remedy = "sudo timedatectl set-ntp true    (on macOS: sudo sntp -sS time.apple.com)"
            yield Finding(f"its clock is {gap} the others", remedy, (name,), "warning")


def check_canary(site: Site, alive: bool, error: str | None, reaches: Sequence[Reach]) -> Iterator[Finding]:
    """Checks that a detached process survives and reaches its peers, on paths that work for the agent."""
    failed = [reach for reach in reaches if not reach.ok]
    if not alive:
        remedy = "sudo loginctl enable-linger $USER    (without systemd, find what cleans up after a logout)"
        yield Finding("a detached process dies when its SSH session ends, and so would a job", remedy, (site.name,))
    elif error:
        remedy = "set `python` to a Python 3.9 or later that runs without a login shell"
        yield Finding(f"the job's Python fails when it is detached: {error}", remedy, (site.name,))
    elif failed:
        python = site.survey.python.path if site.survey.python else "Python"
        privacy = kept_off_the_local_network(site, failed)
        why = "macOS keeps it off the local network" if privacy else failed[0].error
        message = f"once detached, {python} cannot reach {failed[0].dial.host}, though an SSH session can: {why}"
        yield Finding(message, privacy or "allow that program in the host's firewall or security tool", (site.name,))


def _torch(site: Site, torch: Torch | None) -> Iterator[Finding]:
    if torch and torch.error and torch.step == "import":
        yield Finding(f"`import torch` fails: {torch.error}", "install a build of torch that suits this host")
    elif torch and torch.error:
        message = f"torch {torch.version} cannot form even a group of one with Gloo: {torch.error}"
        yield Finding(message, "install another build or version of torch there")
    elif has_unusable_gpus(site):  # `check_gpus` has said so
        return
    elif torch and gpus_of(site.host, site.survey.gpus) and not torch.cuda:
        message = f"it has GPUs, but torch {torch.version} is built without CUDA"
        yield _warning(message, "install a CUDA build of torch")
    elif torch and gpus_of(site.host, site.survey.gpus) and not torch.cuda_works:
        remedy = f"update the driver to one for CUDA {torch.cuda}, or install a torch built for an older CUDA"
        planned = needs_gpu(site.host, site.survey.gpus)
        yield Finding(f"torch {torch.version} cannot use its GPUs", remedy, severity="error" if planned else "warning")


def _gpus(site: Site, health: HostHealth, job: str) -> Iterator[Finding]:
    own = {gpu.number for gpu in gpus_of(site.host, site.survey.gpus)}
    others = [each for each in health.gpu_holders if each.job != job and each.gpu in own]
    for owner in dict.fromkeys(each.job for each in others):
        held = [each for each in others if each.job == owner]
        pids = list(dict.fromkeys(str(each.pid) for each in held))
        who = f"the job {owner}" if owner else f"pid {wording.some(pids)}"
        amount = sum(each.memory_bytes or 0 for each in held)
        message = f"GPU {wording.spans(each.gpu for each in held)} is in use by {who}"
        lister = "Get-Process -Id" if site.survey.identity.family == "windows" else "ps -fp"
        look = f"stop it with `ddpctl stop --name {owner}`" if owner else f"see `{lister} {','.join(pids)}`"
        yield _warning(f"{message} ({wording.size(amount)})" if amount else message, f"{look}, or set `devices`")


def _space(health: HostHealth) -> Iterator[Finding]:
    for disk in health.disks:
        remedy = "free some space, or set `workdir` to a folder on another disk"
        if not disk.writable:
            yield Finding(f"{disk.path} cannot be written", "set `workdir` to a folder of your own")
        elif disk.free < FULL_DISK:
            yield Finding(f"the disk of {disk.path} is full ({wording.size(disk.free)} free)", remedy)
        elif disk.free < LOW_DISK:
            yield _warning(f"the disk of {disk.path} has only {wording.size(disk.free)} free", remedy)
    shm = health.shm
    if shm and shm.total < LOW_SHM:
        message = f"/dev/shm holds only {wording.size(shm.total)}, too little for DataLoader workers and NCCL"
        yield _warning(message, "sudo mount -o remount,size=8G /dev/shm    (for Docker: --shm-size=8g)")
    elif shm and shm.available < LOW_SHM:
        message = f"/dev/shm has only {wording.size(shm.available)} free, too little for DataLoader workers and NCCL"
        yield _warning(message, "see what fills it with `ls -lS /dev/shm`")


def _limits(health: HostHealth) -> Iterator[Finding]:
    def raise_limit(name: str, value: str) -> str:
        return f"echo '* - {name} {value}' | sudo tee -a /etc/security/limits.conf"

    memlock, files = health.memlock, health.open_files
    if health.infiniband and memlock is not None and memlock < LOW_MEMLOCK:
        message = f"it has InfiniBand, but a memlock limit of {wording.size(memlock)}, so NCCL cannot register memory"
        yield _warning(message, raise_limit("memlock", "unlimited"))
    if files is not None and files < LOW_OPEN_FILES:
        message = f"its hard limit on open files is {files}, which DataLoader workers can use up"
        yield _warning(message, raise_limit("nofile", "65536"))


def _logind(health: HostHealth) -> Iterator[Finding]:
    remedy = "sudo loginctl enable-linger $USER"
    if health.logind.kills:
        yield _warning("logind has KillUserProcesses=yes, so it ends a job when you log out", remedy)
    if health.logind.removes_ipc:
        yield _warning("logind has RemoveIPC=yes, so it may delete a job's shared memory when you log out", remedy)


def _warning(message: str, remedy: str) -> Finding:
    return Finding(message, remedy, severity="warning")
