"""Reaching the API of the job that runs now, for `test`, `chat` and `forward`. The run's plan says where it is."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from launcher.config.model import Config, Host, Serve
from launcher.contract.errors import ConfigError, DdpctlError, Finding
from launcher.contract.history import View
from launcher.contract.plan import ApiPlan
from launcher.contract.results import Forwarded
from launcher.contract.status import Checkup
from launcher.diagnose.summary import Seen
from launcher.ops.api.chat import Chat
from launcher.ops.api.check import check_api, not_running
from launcher.ops.api.client import ApiClient
from launcher.ops.api.forward import forward
from launcher.ops.context import Context
from launcher.ops.outcomes import split
from launcher.ops.runs.status import judge, look
from launcher.plan import roles
from launcher.plan.launch import plan_api


class _Running(NamedTuple):
    host: Host
    api: ApiPlan
    ranks: int


class _NotRunning(DdpctlError):
    pass


@contextlib.contextmanager
def forward_api(context: Context, port: int | None) -> Iterator[Forwarded]:
    """Bring the API to a port on this machine's loopback. None is the API's own number, and 0 is any free port."""
    if port is not None and not 0 <= port <= 65535:
        raise ConfigError(Finding(f"there is no port {port}", "choose one from 0 to 65535"))
    running = _find(context, look(context))
    with _forward(context, running, running.api.address.port if port is None else port) as url:
        yield Forwarded(url, f"{url}/v1")


@contextlib.contextmanager
def open_chat(
    context: Context, system: str | None, temperature: float | None, max_tokens: int | None
) -> Iterator[Chat]:
    running = _find(context, look(context))
    with _forward(context, running, 0) as url:
        client = ApiClient(url, _key(context.config, running.api))
        yield Chat(client, system, temperature=temperature, max_tokens=max_tokens)


def has_api(context: Context) -> bool:
    """Whether the job is a server: by its hosts file, by its live run or, if it has no program, by its latest run."""
    if context.config.api:
        return True
    has_program = any(host.program.given for host in context.config.hosts)
    return any(view.plan.api and (view.alive or not has_program) for view in split(look(context)).answers.values())


def served_model(context: Context) -> str | None:
    """Names the model of the job's live run, if that is ddpctl's own server."""
    views = split(look(context)).answers.values()
    return next((view.plan.api.model for view in views if view.alive and view.plan.api), None)


def check_running_api(context: Context) -> Checkup:
    try:
        running = _find(context, look(context))
    except _NotRunning as error:
        return Checkup(tuple(error.findings))
    with _forward(context, running, 0) as url:
        stages = running.ranks if running.api.model and not running.api.on_llama_cpp else None
        return check_api(url, _key(context.config, running.api), health=running.api.health, stages=stages)


def _find(context: Context, seen: Seen) -> _Running:
    config, views = context.config, split(seen).answers
    run = next((view.plan for view in views.values()), None)
    # On Kubernetes a context exists only while pods run.
    if config.kubernetes is None and not judge(context, seen).live:
        raise _NotRunning(not_running(context.job, _how_to_start(config, run.api if run else None)))
    if run and run.api:
        return _Running(_first_host(context, seen, views), run.api, sum(run.procs.values()))
    api = plan_api(config)  # a pod's plan has none, and nor has an earlier release's
    if api is None:
        remedy = "serve a model with `ddpctl serve MODEL`, or add [api] to the hosts file for a server of your own"
        raise ConfigError(Finding(f"{context.job} has no API", remedy))
    return _Running(roles.workers(config)[0], api, sum(run.procs.values()) if run else 0)


def _first_host(context: Context, seen: Seen, views: dict[str, View]) -> Host:
    """Finds the host of rank 0, which this command may list in another place or under another name."""
    run = next(iter(views.values())).plan
    first = next(name for name, procs in run.procs.items() if procs)
    for host in context.config.hosts:
        if host.name in views and (views[host.name].host or host.name) == first:
            return host
    if isinstance(error := seen.get(first), DdpctlError):
        raise error
    raise ConfigError(Finding(f"the API of {context.job} is on {first}, which is not among the hosts", "add it to -H"))


def _how_to_start(config: Config, latest: ApiPlan | None) -> str:
    if config.api:
        return "start it with `ddpctl start`"
    model = latest.model if latest and latest.model else "MODEL"
    return f"start it with `ddpctl serve {model}`; a job from another folder needs --name, which `ddpctl jobs` shows"


def _key(config: Config, api: ApiPlan) -> str | None:
    """The variable's name never comes from the run, or a host could ask for any secret of this machine."""
    variable = config.api.api_key_env if config.api else None
    return os.environ.get(variable or (Serve.api_key_env if api.model else ""))


def _forward(context: Context, running: _Running, port: int) -> contextlib.AbstractContextManager[str]:
    return forward(context.fleet, running.host, running.api.address, port, context.listener)
