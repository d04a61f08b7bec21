"""The checks that `start`, `plan`, `doctor` and `join` make on surveyed hosts. None of them changes anything."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from launcher.contract.errors import DdpctlError, Finding, raise_on_errors
from launcher.diagnose.checks import Needs, check_programs, check_sites, taken_port
from launcher.diagnose.gpus import check_gpus
from launcher.diagnose.variables import hidden_failures, unexpanded
from launcher.host.agent.calls.etcd import Etcd
from launcher.ops.context import Context
from launcher.ops.launch import project
from launcher.ops.launch.rendezvous import check_etcd, check_rendezvous, find_etcd
from launcher.ops.launch.workload import Workload
from launcher.plan.network import Site


@dataclass(frozen=True)
class Preflight:
    context: Context
    workload: Workload
    sites: Sequence[Site]
    needs: Needs
    live_peers: Sequence[Site] = ()  # for `join`: hosts that run the job already

    @cached_property
    def etcd(self) -> Etcd | None:
        return find_etcd(self.context)

    def require(self) -> None:
        """Report the warnings, and raise the errors of the first round that has any."""
        for checks in ROUNDS:
            findings = [finding for check in checks for finding in check(self)]
            self.context.warn(findings)
            raise_on_errors(findings)

    def findings(self) -> Iterator[Finding]:
        """Make every check, whatever the earlier ones find."""
        for checks in ROUNDS:
            for check in checks:
                try:
                    yield from check(self)
                except DdpctlError as error:
                    yield from error.findings

    def passes_but_for_ports(self) -> bool:
        """Whether the first round finds no error other than a taken port."""
        others = (check for check in ROUNDS[0] if check is not _ports)
        return all(finding.severity != "error" for check in others for finding in check(self))


def _hosts(preflight: Preflight) -> Iterable[Finding]:
    return check_sites(preflight.context.config, preflight.sites, preflight.needs)


def _gpus(preflight: Preflight) -> Iterable[Finding]:
    return check_gpus(preflight.sites, preflight.needs)


def _programs(preflight: Preflight) -> Iterable[Finding]:
    return check_programs(preflight.sites) if preflight.workload.has_project else ()


def _variables(preflight: Preflight) -> Iterable[Finding]:
    hosts = [site.host for site in preflight.sites]
    return [*unexpanded(hosts), *hidden_failures(hosts)]


def _ports(preflight: Preflight) -> Iterable[Finding]:
    for site in preflight.sites:
        yield from (
            taken_port(site.name, purpose, port) for purpose, port in site.survey.ports.items() if not port.free
        )


def _checkpoints(preflight: Preflight) -> Iterable[Finding]:
    found = {site.name: site.survey.checkpoints or {} for site in preflight.sites if site.host.procs != 0}
    if not any(found.values()):
        return ()
    from launcher.project.sharing import differing_checkpoints

    return filter(None, [differing_checkpoints(preflight.context.config, found)])


def _fit_with_live_peers(preflight: Preflight) -> Iterable[Finding]:
    if not preflight.live_peers:
        return ()
    sites = [*preflight.live_peers, *preflight.sites]
    config = preflight.context.config
    config = replace(config, job=replace(config.job, collectives="native"))  # an elastic run has no bridge
    findings = check_sites(config, sites, {site.name: ("torch",) for site in sites})
    return [finding for finding in findings if len(finding.hosts) > 1]


def _rendezvous(preflight: Preflight) -> Iterable[Finding]:
    # A live run has its rendezvous already, and `join` dials it once the network is proved.
    if not preflight.live_peers:
        check_rendezvous(preflight.context, preflight.sites)
    return ()


def _etcd(preflight: Preflight) -> Iterable[Finding]:
    return check_etcd(preflight.context.config, preflight.etcd)


# A check returns its findings, or raises `DdpctlError`. Those of the first round must not call any host.
ROUNDS: Sequence[Sequence[Callable[[Preflight], Iterable[Finding]]]] = (
    (_hosts, _gpus, _programs, _variables, _checkpoints, _ports),
    (_fit_with_live_peers, _rendezvous, _etcd),
)


def as_at_launch(context: Context, sites: Sequence[Site], synced: Collection[str]) -> list[Site]:
    """Predict the sites as a launch would find them, for the checks of a verb that launches nothing.

    By then the job's live run has given up its ports, and the hosts named in `synced` have the project's program.
    """

    def predicted(site: Site) -> Site:
        ports = {purpose: port for purpose, port in site.survey.ports.items() if port.job != context.job}
        survey, command = site.survey._replace(ports=ports), site.host.program.command
        if site.name in synced and project.brings(context.config, site):
            survey = survey._replace(script_found=True, tool=command[0] if command else None)
        return Site(site.host, survey)

    return [predicted(site) for site in sites]
