"""What `serve MODEL` makes of a job."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.config import conflicts, runtime
from launcher.config.hosts import Entry
from launcher.config.model import Api, Config, Program, Serve
from launcher.config.schema import SCHEMA
from launcher.config.settings import is_absolute
from launcher.config.values import Invalid
from launcher.contract.errors import ConfigError, Finding


def with_model(config: Config, model: str, port: int | None = None) -> Config:
    """Returns the job with the server in place of its own program. The other settings under [serve] stay."""
    if config.kubernetes and not config.serve:
        remedy = "add [serve] with `model` to the hosts file, where `chat` and `test` look for it"
        raise ConfigError(Finding("on Kubernetes, `serve` only changes the model of a [serve] table", remedy))
    model = _from_project(_checked("model", model), config.project)
    serve = replace(config.serve, model=model) if config.serve else Serve(model)
    if port is not None:
        serve = replace(serve, port=_checked("port", port))
    served = replace(config, serve=serve, api=Api(serve.port, api_key_env=serve.api_key_env))
    if not config.serve:
        served = _without_program(served)
    served = runtime.settle(served)
    entries = [Entry(host.name, host.ssh, {}, ()) for host in served.hosts]
    clashes = (*runtime.conflicts(served, entries), *conflicts.in_job(served, entries))
    if found := [Finding(cause, remedy) for _, cause, remedy in clashes]:
        raise ConfigError(*dict.fromkeys(found))
    return served


def _checked(name: str, value: object) -> Any:
    try:
        return SCHEMA["serve"][name].read(value)
    except Invalid as error:
        remedy = f"give one such as {SCHEMA['serve'][name].example}"
        raise ConfigError(Finding(f"the {name} {error.cause}", remedy)) from None


def _from_project(model: str, project: Path) -> str:
    """A path is typed from the current folder, and [serve] reads it from the project."""
    if is_absolute(model) or not os.path.exists(model):
        return model
    path = Path(os.path.abspath(model))
    return path.relative_to(project).as_posix() if project in path.parents else str(path)


def _without_program(config: Config) -> Config:
    job = replace(config.job, program=Program(), restart_args=(), shared=(), collectives="auto", bridge_port=None)
    hosts = tuple(replace(host, program=Program()) for host in config.hosts)
    return replace(config, job=job, hosts=hosts, sync=replace(config.sync, shared=()), torchrun=None)
