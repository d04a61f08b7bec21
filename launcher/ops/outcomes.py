"""What each host answered, apart from the errors of the hosts that did not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from launcher.contract.errors import DdpctlError, Finding

T = TypeVar("T")


@dataclass(frozen=True)
class Outcomes(Generic[T]):
    """Both are by host name, in the hosts' order. A host that answered None is in neither."""

    answers: dict[str, T]
    errors: dict[str, DdpctlError]

    @property
    def findings(self) -> list[Finding]:
        return [finding for error in self.errors.values() for finding in error.findings]

    @property
    def warnings(self) -> list[Finding]:
        """The errors, for a verb that can go on without those hosts."""
        return [finding._replace(severity="warning") for finding in self.findings]


def split(results: Mapping[str, T | DdpctlError | None]) -> Outcomes[T]:
    outcomes: Outcomes[T] = Outcomes({}, {})
    for name, result in results.items():
        if isinstance(result, DdpctlError):
            outcomes.errors[name] = result
        elif result is not None:
            outcomes.answers[name] = result
    return outcomes
