"""Problems as users see them: where, what, and what to do."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Optional

Severity = Literal["error", "warning"]

MOVE_STATE = "export DDPCTL_HOME as a folder of your own there, where a non-interactive login sees it, as in ~/.bashrc"


class Finding(NamedTuple):
    message: str
    remedy: Optional[str] = None
    hosts: tuple[str, ...] = ()
    severity: Severity = "error"

    def __str__(self) -> str:
        return f"{', '.join(self.hosts)}: {self.message}" if self.hosts else self.message


class DdpctlError(Exception):
    """One or more problems that the user can act on."""

    exit_code = 1

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = findings

    def __str__(self) -> str:
        return "\n".join(f"{f}\n  fix: {f.remedy}" if f.remedy else str(f) for f in self.findings)


class ConfigError(DdpctlError):
    """Bad usage or a bad hosts file."""

    exit_code = 2


class Refused(DdpctlError):
    """The launch, or a step of it, cannot go ahead."""

    exit_code = 3


class Unreachable(Refused):
    """A host does not answer, or does not let us in."""


def raise_on_errors(findings: Iterable[Finding]) -> None:
    errors = [finding for finding in findings if finding.severity == "error"]
    if errors:
        raise Refused(*fold_findings(errors))


def fold_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Merges the findings that differ only in their hosts."""
    folded: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        folded.setdefault(finding._replace(hosts=()), {}).update(dict.fromkeys(finding.hosts))
    return [finding._replace(hosts=tuple(hosts)) for finding, hosts in folded.items()]


def merge_errors(errors: Sequence[DdpctlError]) -> DdpctlError:
    kinds = {type(error) for error in errors}
    merged = (kinds.pop() if len(kinds) == 1 else Refused)(*fold_findings(f for e in errors for f in e.findings))
    merged.__cause__ = errors[0]
    return merged
