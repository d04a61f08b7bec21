"""What `[serve]` launches: the built-in server, with its packages, its key and each host's part of the model."""

import hmac
import os
from collections.abc import Iterator, Sequence

from launcher.config.model import Config, Host, Serve
from launcher.contract.environments import Pythons
from launcher.contract.errors import Finding
from launcher.contract.facts import Identity, Survey
from launcher.contract.plan import RunPlan
from launcher.diagnose.checks import Needs
from launcher.models.placement import Placement, engine_of
from launcher.ops.context import Context
from launcher.ops.launch import provision
from launcher.ops.launch.workload import Assignment
from launcher.ops.serving.model import send_weights, split_model
from launcher.plan.network import Site
from launcher.serve.options import LINK_KEY, ServerOptions, check_exposure

_REQUIREMENTS = ("transformers==5.27.1", "starlette", "uvicorn", "pydantic", "prometheus-client", "llguidance", "pyzmq")


class Serving:
    has_project = False

    def __init__(self, serve: Serve) -> None:
        self._serve = serve

    def secrets(self, context: Context) -> dict[str, str]:
        """Add the API's key to the job's secrets. Raises if an API on a network would have none."""
        variable = self._serve.api_key_env
        key = os.environ.get(variable, "").strip()
        check_exposure(self._serve.listen, variable, key)
        return {**({variable: key} if key else {}), **context.secrets()}

    def keys(self, run: RunPlan) -> dict[str, str]:
        return {LINK_KEY: hmac.digest(run.token.encode(), b"link", "sha256").hex()}

    def needs(self, context: Context, hosts: Sequence[Host]) -> Needs:
        specs = _requirements_by_host(context, hosts)
        return {name: tuple(spec.partition("=")[0].partition("[")[0] for spec in own) for name, own in specs.items()}

    def find_pythons(self, context: Context, hosts: Sequence[Host], needs: Needs) -> Pythons:
        return provision.find(context, hosts, _recipes(context, hosts, needs))

    def install(self, context: Context, hosts: Sequence[Host], needs: Needs) -> Pythons:
        return provision.install(context, hosts, _recipes(context, hosts, needs), "the server's packages")

    def assign(self, context: Context, sites: Sequence[Site]) -> Assignment:
        context.warn([found for site in sites for found in untested_versions(site.host, site.survey)])
        model = split_model(context, self._serve, sites)
        modules = {
            name: ("launcher.serve", *_options(context.config, self._serve, model.placement, name, folder).arguments())
            for name, folder in model.folders.items()
        }
        return Assignment(modules, lambda: send_weights(context, model))


def requirements(host: Host, identity: Identity) -> tuple[str, ...]:
    """What the server needs on a host, as pip takes it."""
    if engine_of(host, identity) == "torch":
        return ("torch==2.13.0", "accelerate", *_REQUIREMENTS)
    return (*_REQUIREMENTS, "mlx==0.32.5" if identity.family == "darwin" else "mlx[cpu]==0.32.5", "mlx-lm==0.32.2")


def untested_versions(host: Host, survey: Survey) -> Iterator[Finding]:
    """Warn of other releases of transformers and mlx-lm, because the server uses their models' internals."""
    installed = survey.python.packages if survey.python else {}
    for name, _, tested in (spec.partition("==") for spec in requirements(host, survey.identity)):
        found = installed.get(name.replace("-", "_"), tested)
        if name in ("transformers", "mlx-lm") and found != tested:
            message = f"{name} is {found}, but splitting models is tested only with {tested}"
            yield Finding(message, f"install {name}=={tested}, or remove `python`", (host.name,), "warning")


def _recipes(context: Context, hosts: Sequence[Host], needs: Needs) -> provision.Recipes:
    return provision.package_recipes(context, hosts, needs, _requirements_by_host(context, hosts))


def _requirements_by_host(context: Context, hosts: Sequence[Host]) -> dict[str, tuple[str, ...]]:
    return context.fleet.each(lambda host, agent: requirements(host, agent.identity), hosts)


def _options(config: Config, serve: Serve, placement: Placement, host: str, folder: str) -> ServerOptions:
    return ServerOptions(
        model=folder,
        name=serve.name or serve.model,
        split=",".join(map(str, placement.split)),
        engine=placement.shares[host].engine,
        device=placement.shares[host].device,
        dtype=placement.dtype,
        speculation=serve.speculation,
        listen=serve.listen,
        port=serve.port,
        api_key_env=serve.api_key_env,
        max_context=placement.context,
        cache_tokens=placement.cache_tokens,
        max_batch=serve.max_batch,
        max_queue=serve.max_queue,
        timeout=config.job.peer_timeout,
        alias=serve.model if serve.name else None,
        cors=",".join(serve.cors),
    )
