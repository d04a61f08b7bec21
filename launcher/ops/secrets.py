"""The values of a job's `secrets`, which only the controller's environment holds."""

import os

from launcher.config.model import Job
from launcher.contract.errors import ConfigError, Finding


def secrets_of(job: Job) -> dict[str, str]:
    if missing := [name for name in job.secrets if name not in os.environ]:
        remedy = "export it before you run ddpctl, or take it out of `secrets`"
        raise ConfigError(*(Finding(f"the secret {name} is not set on this machine", remedy) for name in missing))
    return {name: os.environ[name] for name in job.secrets}
