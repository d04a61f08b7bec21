"""Reaching the API of the job that runs now, for `test`, `chat` and `forward`."""

import contextlib
import os

from launcher.config.model import Api, Config
from launcher.contract.errors import ConfigError, DdpctlError, Finding
from launcher.contract.status import Checkup
from launcher.ops.apicheck import check_api, not_running
from launcher.ops.context import Context
from launcher.ops.forward import forward
from launcher.ops.status import status
from launcher.plan import roles


def api_of(config: Config) -> Api:
    if config.api is None:
        raise ConfigError(Finding(f"{config.job.name} has no API", "add [serve] or [api] to the hosts file"))
    return config.api


def api_key(config: Config) -> str | None:
    variable = api_of(config).api_key_env
    return os.environ.get(variable) if variable else None


def running_api(context: Context, port: int = 0) -> contextlib.AbstractContextManager[str]:
    """Gives the URL of the API's root, on this machine's loopback."""
    api_of(context.config)  # so that a job with no API is told so, running or not
    if not status(context).live:
        raise DdpctlError(not_running(context.job))
    return _forward(context, port)


def check_running_api(context: Context) -> Checkup:
    config, now = context.config, status(context)
    if not now.live:
        return Checkup((not_running(context.job),))
    with _forward(context, 0) as url:
        stages = len(now.ranks) if config.serve else None
        return check_api(url, api_key(config), health=api_of(config).health, stages=stages)


def _forward(context: Context, port: int) -> contextlib.AbstractContextManager[str]:
    return forward(context.config, context.fleet, roles.workers(context.config)[0], port, context.listener)
