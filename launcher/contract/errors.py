"""Problems as users see them: where, what, and what to do."""

from collections.abc import Iterable
from typing import NamedTuple, Optional


class Finding(NamedTuple):
    message: str
    remedy: Optional[str] = None
    hosts: tuple[str, ...] = ()
    severity: str = "error"  # or "warning"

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
        raise Refused(*errors)
