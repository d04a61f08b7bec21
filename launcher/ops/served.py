"""Jobs with an API: launching the built-in server, and checking whichever server runs."""

from collections.abc import Mapping, Sequence

from launcher.config.model import Host
from launcher.contract.environments import Pythons
from launcher.contract.errors import Finding
from launcher.contract.status import Checkup
from launcher.diagnose.checks import Needs
from launcher.ops import serving
from launcher.ops.apicheck import check_api
from launcher.ops.context import Context
from launcher.ops.forward import api_key, forward
from launcher.ops.status import status
from launcher.ops.workload import Workload
from launcher.plan import roles
from launcher.plan.launch import procs_of
from launcher.plan.network import Site


class Served(Workload):
    has_project = False

    def secrets(self, context: Context) -> dict[str, str]:
        assert context.config.serve
        return {**serving.secrets(context.config.serve), **context.secrets()}

    def needs(self, context: Context, hosts: Sequence[Host]) -> Needs:
        specs = _requirements(context, hosts)
        return {name: tuple(spec.partition("=")[0].partition("[")[0] for spec in own) for name, own in specs.items()}

    def pythons(self, context: Context, hosts: Sequence[Host], needs: Needs, *, dry: bool) -> Pythons:
        from launcher.ops.provision import provision

        return provision(context, hosts, needs, dry=dry, packages=_requirements(context, hosts))

    def stage(self, context: Context, sites: Sequence[Site], *, dry: bool) -> Mapping[str, tuple[str, ...]]:
        surveys = {site.name: site.survey for site in sites}
        procs = {site.name: procs_of(site.host, site.survey) for site in sites}
        context.warn([found for site in sites for found in serving.untested_versions(site.host, site.survey)])
        arguments = serving.prepare(context.config, context.fleet, surveys, procs, context.listener, transfer=not dry)
        return {name: (serving.MODULE, *own) for name, own in arguments.items()}


def _requirements(context: Context, hosts: Sequence[Host]) -> dict[str, tuple[str, ...]]:
    return context.fleet.each(lambda host, agent: serving.requirements(host, agent.identity), hosts)


def check_running_api(context: Context) -> Checkup:
    config = context.config
    assert config.api
    now = status(context)
    if not now.live:
        return Checkup((Finding(f"{context.job} is not running", "start it with `ddpctl start`"),))
    with forward(config, context.fleet, roles.workers(config)[0]) as url:
        return check_api(
            url, api_key(config), health=config.api.health, stages=len(now.ranks) if config.serve else None
        )
