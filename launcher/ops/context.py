"""What every verb works with."""

import os
from dataclasses import dataclass

from launcher.config.model import Config, Job
from launcher.contract.errors import ConfigError, Finding, fold_findings
from launcher.contract.events import Listener, Note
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


def known_secrets(job: Job) -> list[str]:
    """Return the values of those of the job's `secrets` that are set on the controller, for the debug log to hide."""
    return [os.environ[name] for name in job.secrets if name in os.environ]


def secrets_of(job: Job) -> dict[str, str]:
    """The values of the job's `secrets`, from the controller's environment."""
    if missing := [name for name in job.secrets if name not in os.environ]:
        remedy = "export it before you run ddpctl, or take it out of `secrets`"
        raise ConfigError(*(Finding(f"the secret {name} is not set on this machine", remedy) for name in missing))
    return {name: os.environ[name] for name in job.secrets}
