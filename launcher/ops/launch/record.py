"""What a launch writes down about its code, so that a result can be traced to it."""

from collections.abc import Mapping, Sequence

from launcher.config.model import Config, Program
from launcher.contract import wording
from launcher.contract.plan import Plan, Source
from launcher.host.runs.lines import hide_secrets, secret_forms
from launcher.plan import roles
from launcher.project.manifest import Manifest
from launcher.project.revision import Revision, diff_to_keep

MOST_UNTRACKED = 50


def with_record(
    plans: Mapping[str, Plan], config: Config, revision: Revision, secrets: Mapping[str, str]
) -> dict[str, Plan]:
    source = source_of(config, roles.workers(config)[0].program, revision, secrets)
    return {name: plan._replace(run=plan.run._replace(source=source)) for name, plan in plans.items()}


def source_of(config: Config, program: Program, revision: Revision, secrets: Mapping[str, str]) -> Source:
    what = ("-m", program.module) if program.module else (program.script,) if program.script else program.command
    words = ("serve", config.serve.model) if config.serve else (*what, *program.args)
    return Source(without_secrets(words, secrets), revision.commit, revision.dirty)


def without_secrets(words: Sequence[str], secrets: Mapping[str, str]) -> tuple[str, ...]:
    hidden = secret_forms(secrets.values())
    return tuple(hide_secrets(word.encode("utf-8", "replace"), hidden).decode("utf-8", "replace") for word in words)


def diff_of(config: Config, revision: Revision, manifest: Manifest | None, secrets: Mapping[str, str]) -> str:
    def is_sent(path: str) -> bool:
        # With no sync there is no list of what may leave this machine, but a local host is this machine.
        return path in manifest.files if manifest else all(host.local for host in config.hosts)

    new = [path for path in revision.untracked if is_sent(path)]
    untracked = f"(not in git: {wording.some(new, MOST_UNTRACKED)})\n" if new else ""
    return untracked + diff_to_keep(revision.diff, is_sent, secret_forms(secrets.values()))
