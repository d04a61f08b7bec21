"""The quick checks on surveyed facts, which `start` and `doctor` share."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from launcher.config.model import Config
from launcher.contract import wording
from launcher.contract.errors import Finding
from launcher.contract.facts import Interface, Port, Survey
from launcher.plan import bridge, roles
from launcher.plan.network import Site

Needs = Mapping[str, tuple[str, ...] | None]  # by host: the packages it must have, or None if we cannot tell


def check_sites(config: Config, sites: Sequence[Site], needs: Needs) -> Iterator[Finding]:
    for site in sites:
        found = [*_python(config, site, needs[site.name]), *_devices(site), *_addresses(site), *_interface_names(site)]
        yield from (finding._replace(hosts=(site.name,)) for finding in found)
    workers = [site for site in sites if site.host.procs != 0]
    if config.serve:  # its stages form no torch group
        yield from _amd_gpus(workers)
        return
    if not bridge.applies(config, workers, needs):
        yield from _families(workers, needs)
    yield from _drift([site for site in workers if needs[site.name] is None or "torch" in (needs[site.name] or ())])


def check_programs(sites: Sequence[Site]) -> Iterator[Finding]:
    for site in sites:
        program, survey = site.host.program, site.survey
        if site.host.procs == 0:
            continue
        if program.crlf_script and survey.identity.family != "windows":
            message = f"{program.crlf_script} has Windows' line ends, which the shell would take for part of each line"
            yield Finding(message, "save it with LF line ends; in git, set core.autocrlf to input", (site.name,))
        if program.command and survey.tool is None:
            remedy = "install it there, or give its absolute path in `command`"
            yield Finding(f"{program.command[0]} is not on PATH, nor in any usual place", remedy, (site.name,))
        elif not survey.script_found and program.command:
            yield Finding(f"{survey.tool} does not exist or is not executable", "chmod +x it", (site.name,))
        elif not survey.script_found:
            remedy = "put it there, or give a path inside the project and let ddpctl sync it"
            yield Finding(f"there is no {program.script} in {survey.workdir}", remedy, (site.name,))


def taken_port(host: str, purpose: str, port: Port) -> Finding:
    setting = "remove master_port to get a free port" if purpose == "master" else "set another `port`"
    if purpose == "bridge":
        setting = "set another bridge_port"
    holder = port.holder
    if port.job:
        return Finding(
            f"port {port.number} belongs to the running job {port.job}", f"stop that job, or {setting}", (host,)
        )
    if holder and holder.process:
        who = f"pid {holder.process.pid} ({holder.command}, user {holder.user})"
        message = f"port {port.number} is held by {who}, which ddpctl did not start"
        return Finding(message, f"stop it, {setting}, or pass --force to end it", (host,))
    who = f"a process of user {holder.user}" if holder and holder.user else "a process that this user cannot see"
    remedy = f"find it with `sudo lsof -i :{port.number}` and stop it, or {setting}"
    return Finding(f"port {port.number} is held by {who}, which ddpctl did not start", remedy, (host,))


def has_torch(site: Site) -> bool:
    return site.survey.python is not None and "torch" in site.survey.python.packages


def nccl_of(site: Site) -> str | None:
    packages = site.survey.python.packages if site.survey.python else {}
    return next((version for name, version in packages.items() if name.startswith("nvidia-nccl")), None)


def differences(what: str, versions: Mapping[str, str | None], remedy: str) -> Iterator[Finding]:
    """Names the hosts that differ from the most usual version. One that is not known does not count."""
    groups: dict[str, list[str]] = {}
    for name, version in versions.items():
        if version and version != "unknown":
            groups.setdefault(version, []).append(name)
    usual = max(groups, key=lambda version: len(groups[version]), default="")
    for version, hosts in groups.items():
        if version != usual:
            message = f"{what} is {version} here, but {usual} on {wording.some(groups[usual])}"
            yield Finding(message, remedy.format(usual), tuple(hosts), "warning")


def _amd_gpus(workers: Sequence[Site]) -> Iterator[Finding]:
    for site in workers:
        is_unseen = site.survey.python and site.survey.python.has_rocm and not site.survey.amd_gpus
        if is_unseen and site.host.layers is None and roles.stated_gpus(site.host) != 0:
            message = "its torch is built for AMD GPUs, whose memory ddpctl cannot see, so its share is planned by RAM"
            yield Finding(message, "set `layers` to what its GPUs hold", (site.name,), "warning")


def _drift(workers: Sequence[Site]) -> Iterator[Finding]:
    # The part after "+" names the build, and a CPU build works with a CUDA one of the same release.
    torch = {s.name: s.survey.python.packages.get("torch", "").partition("+")[0] for s in workers if s.survey.python}
    yield from differences("torch", torch, "pip install torch=={}    (or pin it in [job] requirements)")
    nccl = {site.name: nccl_of(site) for site in workers if site.survey.gpus}
    yield from differences("NCCL", nccl, "install the same build of torch on all hosts")


def _python(config: Config, site: Site, needs: tuple[str, ...] | None) -> Iterator[Finding]:
    host, survey = site.host, site.survey
    python = survey.python
    if python and survey.pending:
        message = "the job's environment is not set up yet, so its packages were not checked"
        yield Finding(message, "none needed: the next `ddpctl run` or `ddpctl start` sets it up", severity="warning")
    elif python is None and host.prefix:
        if needs or not host.program.command:
            remedy = "correct `prefix`, or set `python` to its path behind the prefix"
            yield Finding(f"{shlex.join([*host.prefix, *survey.searched])} {survey.python_error or 'failed'}", remedy)
    elif python is None and host.python and survey.python_error:
        yield Finding(f"python = {host.python} {survey.python_error}", "mend that on the host, or set another `python`")
    elif python is None and host.python:
        remedy = "correct `python`, or remove it and ddpctl looks for one"
        yield Finding(f"python = {host.python} does not exist there, or does not run", remedy)
    elif python is None and (needs or (host.procs != 0 and not host.program.command)):
        yield Finding("no Python for the job was found", "install one, or set `python` to its path")
    elif python and (missing := [name for name in needs or () if name not in python.packages]):
        looked = (
            "" if host.python else f", nor has any other of the {wording.counted(len(survey.searched), 'Python')} found"
        )
        quote = (lambda word: f'"{word}"') if survey.identity.family == "windows" else shlex.quote
        remedy = f"{quote(python.path)} -m pip install {' '.join(missing)}    (or set [job] requirements, or `python`)"
        if config.job.requirements and not config.serve and host.procs != 0:
            yield Finding(
                f"the job needs {', '.join(missing)}, which {config.job.requirements} does not bring", "add it there"
            )
            return
        if missing == ["python-etcd"] and roles.uses_etcd(config):
            remedy += "; or remove [torchrun] to launch directly, which needs no etcd"
        lacks = f"{python.path} has no {', '.join(missing)}{looked if len(survey.searched) > 1 else ''}"
        yield Finding(f"{lacks}; {survey.passed_over}" if survey.passed_over else lacks, remedy)


def _devices(site: Site) -> Iterator[Finding]:
    numbers = [gpu.number for gpu in site.survey.gpus]
    absent = [device for device in site.host.devices or () if device not in numbers]
    if absent and numbers:
        yield Finding(f"there is no GPU {wording.spans(absent)}", f"choose `devices` from {wording.spans(numbers)}")
    elif absent:
        yield Finding("`devices` is set, but nvidia-smi shows no GPU", "check the driver", severity="warning")


def _addresses(site: Site) -> Iterator[Finding]:
    named = any(interface.name == site.host.network for interface in site.survey.interfaces)
    if named and not site.addresses:
        message = f"{site.host.network} has only an IPv6 link-local address, which torch cannot use"
        yield Finding(message, "give it an address on each host, such as 192.168.5.1/24 and 192.168.5.2/24")
    elif site.host.network and not site.addresses:
        yield Finding(f"network = {site.host.network} matches nothing here", f"it has {interfaces_of(site.survey)}")


def _interface_names(site: Site) -> Iterator[Finding]:
    names = [interface.name for interface in site.survey.interfaces]
    remedy = f"remove it and ddpctl sets the right one, or choose from {interfaces_of(site.survey)}"
    gloo, nccl = (site.host.env.get(name) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"))
    if gloo and not all(name in names for name in gloo.split(",")):
        yield Finding(f"GLOO_SOCKET_IFNAME={gloo} names no interface here", remedy)
    if nccl and not nccl.startswith("^"):
        wanted = nccl.removeprefix("=").split(",")
        if not any(name in wanted if nccl.startswith("=") else name.startswith(tuple(wanted)) for name in names):
            yield Finding(f"NCCL_SOCKET_IFNAME={nccl} matches no interface here", remedy)


def _families(workers: Sequence[Site], needs: Needs) -> Iterator[Finding]:
    families: dict[str, list[str]] = {}
    for site in workers:
        families.setdefault(wording.SYSTEM_NAMES[site.survey.identity.family], []).append(site.name)
    certain = any("torch" in (needs[site.name] or ()) for site in workers)
    if len(families) > 1 and (certain or any(needs[site.name] is None for site in workers)):
        mix = " and ".join(f"{family} ({wording.some(hosts)})" for family, hosts in families.items())
        yield Finding(
            f"ranks on {mix} cannot form one torch group, because Gloo's transports differ between systems",
            "keep the ranks on one of them; give the other hosts `procs = 0`, so that they only coordinate",
            tuple(site.name for site in workers),
            "error" if certain else "warning",
        )


def interfaces_of(survey: Survey) -> str:
    def best(interface: Interface) -> str:
        """macOS and Windows list IPv6 first, and usually its link-local address."""
        return min((ip for ip, _ in interface.addresses), key=lambda ip: (":" in ip, ip.startswith("fe80:")))

    return ", ".join(f"{each.name} ({best(each)})" for each in survey.interfaces if each.addresses)
