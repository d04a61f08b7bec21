"""Explaining a failure by files that the hosts do not all have."""

import re

from launcher.config.settings import is_absolute
from launcher.contract import wording
from launcher.contract.history import View
from launcher.contract.sharing import is_under
from launcher.contract.status import Cause
from launcher.diagnose.summary import Seen
from launcher.diagnose.texts import missing_paths
from launcher.host.agent.calls import files
from launcher.ops.context import Context
from launcher.ops.outcomes import split
from launcher.project.sharing import differing_checkpoints, line_to_add

_ABOUT_A_CHECKPOINT = re.compile(r"checkpoint", re.IGNORECASE)


def with_files_elsewhere(context: Context, seen: Seen, cause: Cause) -> Cause:
    """Asks the other hosts, but only about a failure that may come from a missing file."""
    views = split(seen).answers
    own = views.get(cause.host or "")
    if len(views) < 2 or cause.kind not in ("rank", "hang"):
        return cause
    if own and (remedy := _remedy_for_missing(context, views, own, cause)):
        return cause._replace(remedy=remedy)
    # Hosts that resume from different steps leave the loop at different times, or wait in different collectives.
    is_out_of_step = cause.kind == "hang" or cause.summary == "it left early"
    if is_out_of_step or _ABOUT_A_CHECKPOINT.search(cause.summary):
        found = context.fleet.attempt(
            lambda host, agent: agent.call(files.checkpoints, views[host.name].workdir),
            [
                host
                for host in context.config.hosts
                if host.name in views and views[host.name].plan.procs.get(host.name)
            ],
        )
        if finding := differing_checkpoints(context.config, split(found).answers):
            both = [cause.remedy, f"{finding.message}; {finding.remedy}"]
            return cause._replace(remedy=". Also, ".join(filter(None, both)))
    return cause


def _remedy_for_missing(context: Context, views: dict[str, View], own: View, cause: Cause) -> str | None:
    life = own.history.lives.get(str(cause.rank))
    # torch.distributed.checkpoint raises its own exception, which quotes the one that names the file.
    quoted = life.exited.stderr if life and life.exited and _ABOUT_A_CHECKPOINT.search(cause.summary) else ""
    paths = [
        path
        for path in missing_paths(f"{cause.summary}\n{quoted}", own.workdir)
        if not is_absolute(path) and ".." not in path.split("/") and not path.endswith((".py", "/"))
        if not is_under(path, own.plan.policy.shared) and not (context.config.project / path).exists()
    ]
    others = [host for host in context.config.hosts if host.name in views and host.name != cause.host]
    if not paths:
        return None
    found = context.fleet.attempt(
        lambda host, agent: agent.call(files.present, views[host.name].workdir, paths), others
    )
    holders = {host: present for host, present in split(found).answers.items() if present}
    if not holders:
        return None
    path = next(iter(holders.values()))[0]
    where = wording.some([host for host, present in holders.items() if path in present])
    if own.plan.policy.min_hosts is not None:
        return f"{path} is on {where}, but not on {cause.host}: keep it on a disk that all hosts share"
    line = line_to_add(context.config, [path])
    return f"{path} is on {where}, but not on {cause.host}. To have it on every host, {line}"
