"""Getting the project's code to the hosts."""

from collections.abc import Sequence
from pathlib import Path

from launcher.config.model import Config, Host
from launcher.config.settings import is_absolute
from launcher.contract.errors import ConfigError, Finding, Refused, fold_findings
from launcher.contract.sync import Copy
from launcher.ops.context import Context
from launcher.plan import roles
from launcher.plan.network import Site
from launcher.project.manifest import Manifest, take_manifest
from launcher.remote.sync import sync


def synced_workdirs(config: Config, hosts: Sequence[Host]) -> dict[str, str]:
    """The workdir of each host that gets a copy. A local host that works in the project itself needs none."""
    found = {}
    for host in hosts:
        workdir = roles.workdir(config, host)
        works_in_project = host.local and Path(workdir).expanduser().resolve() == config.project.resolve()
        if host.procs != 0 and not works_in_project:
            found[host.name] = workdir
    return found


def gather(config: Config, hosts: Sequence[Host], *, syncing: bool) -> Manifest | None:
    """List the files to send, if any. It raises for a missing or ignored script, before any host is touched."""
    workers = [host for host in hosts if host.procs != 0]
    idle = tuple(host.name for host in workers if not host.program.given)
    if idle:
        remedy = "name a script, as in `ddpctl run train.py`, or set [job] script"
        raise ConfigError(Finding("there is nothing to run", remedy, idle if len(idle) < len(workers) else ()))
    synced = synced_workdirs(config, hosts)
    own = [
        (host, script)
        for host in workers
        if (script := host.program.script or host.program.file) and not is_absolute(script)
    ]
    missing = [
        _missing(config, host, script)
        for host, script in own
        if (syncing or host.name not in synced) and not (config.project / script).exists()
    ]
    if missing:
        raise ConfigError(*fold_findings(missing))
    if not syncing or not synced:
        return None
    manifest = take_manifest(config.project, config.sync)
    ignored = [
        Finding(f"{script} is left out of the sync", f'add "{script}" to [sync] include', (host.name,))
        for host, script in own
        if host.name in synced and not manifest.has(script)
    ]
    if ignored:
        raise Refused(*fold_findings(ignored))
    return manifest


def copies(config: Config, hosts: Sequence[Host], manifest: Manifest | None) -> dict[str, Copy]:
    """Return the copy of the project that a sync would leave on each host."""
    workdirs = synced_workdirs(config, hosts)
    return {name: Copy(workdir, manifest.digest) for name, workdir in workdirs.items()} if manifest else {}


def send(context: Context, hosts: Sequence[Host], manifest: Manifest | None) -> None:
    if manifest:
        with context.fleet.outlasting_stalls(context.config.job.peer_timeout):
            sync(context.fleet, synced_workdirs(context.config, hosts), manifest, context.listener, hosts)


def brings(config: Config, site: Site) -> bool:
    """Whether the host's script or command is to come from the project. `gather` names a script that is not there."""
    program = site.host.program
    path = program.script or (program.command[0] if program.command else None)
    return path is not None and not is_absolute(path) and bool(program.script or (config.project / path).exists())


def _missing(config: Config, host: Host, script: str) -> Finding:
    import difflib

    folder = (config.project / script).parent
    nearby = (
        [
            path.relative_to(config.project).as_posix()
            for path in folder.glob("*.sh" if script.endswith(".sh") else "*.py")
        ]
        if ".." not in script
        else []
    )
    guess = difflib.get_close_matches(script, nearby, 1)
    remedy = f"did you mean {guess[0]}?" if guess else "give its path from the project's folder"
    return Finding(f"there is no {script} in {config.project}", remedy, (host.name,))
