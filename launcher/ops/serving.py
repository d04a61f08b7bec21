"""What `[serve]` launches: the built-in server, with its packages, its key and each host's part of the model."""

import os
from collections.abc import Iterator, Mapping, Sequence

from launcher.config.model import Config, Host, Serve
from launcher.contract.environments import Pythons
from launcher.contract.errors import Finding
from launcher.contract.facts import Identity, Survey
from launcher.diagnose.checks import Needs
from launcher.models.placement import Placement, engine_of
from launcher.ops.context import Context
from launcher.ops.model import spread_model
from launcher.ops.provision import provision
from launcher.ops.workload import Workload
from launcher.plan.network import Site
from launcher.serve.options import Options, check_exposure

_REQUIREMENTS = ("torch==2.13.0", "transformers==5.27.1", "starlette", "uvicorn", "prometheus-client")


class Serving(Workload):
    has_project = False

    def __init__(self, serve: Serve) -> None:
        self._serve = serve

    def secrets(self, context: Context) -> dict[str, str]:
        """Refuses to face a network without a key."""
        variable = self._serve.api_key_env
        key = os.environ.get(variable, "").strip()
        check_exposure(self._serve.listen, variable, key)
        return {**({variable: key} if key else {}), **context.secrets()}

    def needs(self, context: Context, hosts: Sequence[Host]) -> Needs:
        specs = _requirements_by_host(context, hosts)
        return {name: tuple(spec.partition("=")[0].partition("[")[0] for spec in own) for name, own in specs.items()}

    def pythons(self, context: Context, hosts: Sequence[Host], needs: Needs, *, dry: bool) -> Pythons:
        return provision(context, hosts, needs, dry=dry, packages=_requirements_by_host(context, hosts))

    def stage(self, context: Context, sites: Sequence[Site], *, dry: bool) -> Mapping[str, tuple[str, ...]]:
        context.warn([found for site in sites for found in untested_versions(site.host, site.survey)])
        placement, folders = spread_model(context, self._serve, sites, dry=dry)
        return {
            name: ("launcher.serve", *_options(context.config, self._serve, placement, name, folder).arguments())
            for name, folder in folders.items()
        }


def requirements(host: Host, identity: Identity) -> tuple[str, ...]:
    """What the server needs on a host, as pip takes it. MLX hosts need torch too: it joins the stages."""
    if engine_of(host, identity) == "torch":
        return _REQUIREMENTS
    return (*_REQUIREMENTS, "mlx==0.32.5" if identity.family == "darwin" else "mlx[cpu]==0.32.5", "mlx-lm==0.32.2")


def untested_versions(host: Host, survey: Survey) -> Iterator[Finding]:
    """The server reaches into these two libraries' models, so another release may break it."""
    installed = survey.python.packages if survey.python else {}
    for name, _, tested in (spec.partition("==") for spec in requirements(host, survey.identity)):
        found = installed.get(name.replace("-", "_"), tested)
        if name in ("transformers", "mlx-lm") and found != tested:
            message = f"{name} is {found}, but splitting models is tested only with {tested}"
            yield Finding(message, f"install {name}=={tested}, or remove `python`", (host.name,), "warning")


def _requirements_by_host(context: Context, hosts: Sequence[Host]) -> dict[str, tuple[str, ...]]:
    return context.fleet.each(lambda host, agent: requirements(host, agent.identity), hosts)


def _options(config: Config, serve: Serve, placement: Placement, host: str, folder: str) -> Options:
    return Options(
        model=folder,
        name=serve.model,
        split=",".join(map(str, placement.split)),
        engine=placement.shares[host].engine,
        dtype=placement.dtype,
        listen=serve.listen,
        port=serve.port,
        api_key_env=serve.api_key_env,
        max_context=placement.context,
        cache_tokens=placement.cache_tokens,
        max_batch=serve.max_batch,
        max_queue=serve.max_queue,
        timeout=config.job.peer_timeout,
    )
