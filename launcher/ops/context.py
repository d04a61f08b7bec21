"""What every verb works with."""

from dataclasses import dataclass

from launcher.config.model import Config
from launcher.contract.errors import Finding, fold_findings
from launcher.contract.events import Listener, Note
from launcher.ops.secrets import secrets_of
from launcher.remote.fleet import Fleet


@dataclass(frozen=True)
class Context:
    config: Config
    fleet: Fleet
    listener: Listener

    @property
    def job(self) -> str:
        return self.config.job.name

    def note(self, text: str) -> None:
        self.listener(Note(text))

    def warn(self, findings: list[Finding]) -> None:
        for finding in fold_findings(findings):
            if finding.severity == "warning":
                self.listener(finding)

    def secrets(self) -> dict[str, str]:
        return secrets_of(self.config.job)
