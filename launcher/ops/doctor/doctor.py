"""Checking everything that a job needs of its hosts, without installing anything or disturbing a run."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from launcher.config.model import Config, Host
from launcher.contract import wording
from launcher.contract.checkup import HostHealth
from launcher.contract.environments import Pythons
from launcher.contract.errors import DdpctlError, Finding, fold_findings
from launcher.contract.events import Event, Progress
from launcher.contract.facts import Question
from launcher.contract.status import Checkup, Measurement
from launcher.diagnose import health, readings
from launcher.diagnose.checks import Needs, has_torch
from launcher.host.agent.calls import checkup as host_checkup
from launcher.ops.context import Context
from launcher.ops.doctor.bridge import find_route
from launcher.ops.doctor.canary import check_canaries
from launcher.ops.doctor.collective import check_collective
from launcher.ops.doctor.listeners import check_listeners
from launcher.ops.doctor.paths import measure_paths
from launcher.ops.launch import project
from launcher.ops.launch.bridge import offer_one_port
from launcher.ops.launch.claim import hold_for_checks
from launcher.ops.launch.preflight import Preflight, as_at_launch
from launcher.ops.launch.survey import questions, take_survey, with_rendezvous_needs
from launcher.ops.launch.workload import Workload
from launcher.ops.outcomes import split
from launcher.ops.workloads import workload_for
from launcher.plan import roles, variables
from launcher.plan.network import Link, Site
from launcher.remote.agent import Agent

STRAGGLER_WAIT = 2.0
STEPS = ("logging in", "examining the hosts", "measuring paths", "detaching a process", "running an all-reduce")


def doctor(context: Context) -> Checkup:
    hosts = roles.members(context.config)
    with hold_for_checks(context):
        try:
            _step(context, 0)
            logins = _Logins(context, hosts)
            # A host that is down takes seconds to give up on, in which the others can be checked.
            early = logins.so_far()
            checkup = _Examination(context, early).run()
            arrived, refusals = logins.all()
            if arrived != early:
                checkup = _Examination(context, arrived).run()
        finally:
            _step(context, len(STEPS))
    detail = f"{len(arrived)} of {wording.counted(len(hosts), 'host')}"
    login = Measurement("login", not refusals, detail, {host.name: host in arrived for host in hosts})
    findings = sorted(fold_findings([*refusals, *checkup.findings]), key=lambda finding: finding.severity != "error")
    return Checkup(tuple(findings), (login, *checkup.measurements))


def _step(context: Context, number: int) -> None:
    detail = STEPS[number] if number < len(STEPS) else ""
    context.listener(Progress("doctor", number, len(STEPS), "steps", detail))


class _Logins:
    def __init__(self, context: Context, hosts: Sequence[Host]) -> None:
        self._hosts = hosts
        self._arrivals: dict[str, float] = {}
        self._outcome: dict[str, object] = {}
        self._crash: BaseException | None = None
        self._thread = threading.Thread(target=self._log_in, args=(context,), daemon=True)
        self._thread.start()

    def so_far(self) -> list[Host]:
        """List the hosts that are logged in, once no other has answered for a while."""
        while self._thread.is_alive():
            self._thread.join(0.05)
            latest = max(self._arrivals.copy().values(), default=None)
            if latest and time.monotonic() > latest + STRAGGLER_WAIT:
                break
        return [host for host in self._hosts if host.name in self._arrivals]

    def all(self) -> tuple[list[Host], list[Finding]]:
        while self._thread.is_alive():
            self._thread.join(0.5)
        if self._crash:
            raise self._crash
        return self.so_far(), split(self._outcome).findings

    def _log_in(self, context: Context) -> None:
        try:
            arrive = self._arrivals.setdefault
            self._outcome = dict(
                context.fleet.attempt(lambda host, _: arrive(host.name, time.monotonic()), self._hosts)
            )
        except BaseException as error:
            self._crash = error


class _Examination:
    """Checks the hosts that accepted the login. A step that fails adds its findings, and the others go on."""

    def __init__(self, context: Context, hosts: Sequence[Host]) -> None:
        self._findings: list[Finding] = []
        self._measurements: list[Measurement] = []
        self._listener = context.listener
        self._context = Context(replace(context.config, hosts=tuple(hosts)), context.fleet, self._hear)
        self._workload = workload_for(context.config)

    def run(self) -> Checkup:
        if roles.workers(self._context.config):
            self._check_project()
            with self._noting_errors():
                self._check_hosts(self._survey())
        return Checkup(tuple(self._findings), tuple(self._measurements))

    def _check_project(self) -> None:
        config = self._context.config
        with self._noting_errors():
            self._workload.secrets(self._context)
        with self._noting_errors():
            if self._workload.has_project and _has_program(config):
                project.gather(config, config.hosts, syncing=True)

    def _survey(self) -> list[Site]:
        context, config, workload = self._context, self._context.config, self._workload
        _step(context, 1)
        needs = _needs(context, workload)
        pythons: Pythons = {}
        with self._noting_errors():
            pythons = workload.find_pythons(context, config.hosts, needs)
        asked = questions(context, config.hosts, needs, pythons)

        def ask(host: Host, agent: Agent) -> Site:
            return take_survey(host, agent, _with_master_port(config, host, asked[host.name]))

        surveys = split(context.fleet.attempt(ask, config.hosts))
        sites = list(surveys.answers.values())
        self._findings += surveys.findings
        expected = as_at_launch(context, sites, synced=surveys.answers.keys())
        self._findings.extend(Preflight(context, workload, expected, needs).findings())
        self._findings += health.check_pythons(sites)
        if config.serve and config.serve.on_llama_cpp:
            from launcher.ops.gguf.builds import find_builds

            with self._noting_errors():
                find_builds(context, config.serve, sites)
        return sites

    def _check_hosts(self, sites: Sequence[Site]) -> None:
        context = self._context
        if all(site.host.procs == 0 for site in sites):
            return
        clocks = _begin(context, sites)
        route = find_route(context, sites, _needs(context, self._workload))
        conditions = _finish(context, sites)
        for site in sites:
            self._findings += health.check_condition(site, conditions[site.name], context.job)
        self._findings += health.check_clocks(clocks)
        self._measurements.append(readings.of_hosts(sites, conditions, clocks, self._findings))
        _step(context, 2)
        report = measure_paths(context, sites, route.network, route.reaches)
        faults = offer_one_port(report.findings) if route.could_bridge else report.findings
        report = replace(report, findings=(*route.findings, *faults))
        self._findings += [*report.findings, *check_listeners(context, sites, report)]
        self._measurements += route.measurements
        self._measurements += readings.of_network(report.network, report.paths, report.findings)
        _step(context, 3)
        self._add(check_canaries(context, sites, report))
        _step(context, 4)
        self._check_collective([site for site in sites if site.host.procs != 0], conditions, report.findings)

    def _check_collective(
        self, workers: Sequence[Site], conditions: Mapping[str, HostHealth], path_findings: Sequence[Finding]
    ) -> None:
        """Run the all-reduce, unless it would hang or fail for a reason that is known already."""
        context = self._context
        hosts = tuple(site.host for site in workers)
        faulty = {name for finding in self._findings if finding.severity == "error" for name in finding.hosts}
        lacking = tuple(site.name for site in workers if not has_torch(site) and site.name not in faulty)
        if lacking and not all(site.survey.pending for site in workers if site.name in lacking):
            message = "its Python has no torch, so no all-reduce was tried"
            self._findings.append(Finding(message, "if the job needs torch, set `python`", lacking, "warning"))
        has_faulty_host = any(host.name in faulty for host in hosts)
        has_broken_path = any(finding.severity == "error" for finding in path_findings)
        if lacking or has_faulty_host or has_broken_path:
            return
        if any(condition.resolver_stalls for condition in conditions.values()):
            hosts = tuple(replace(h, env={**h.env, "RES_OPTIONS": "timeout:1 attempts:1"}) for h in hosts)
        self._add(check_collective(replace(context, config=replace(context.config, hosts=hosts))))

    def _add(self, checkup: Checkup) -> None:
        self._findings += checkup.findings
        self._measurements += checkup.measurements

    def _hear(self, event: Event) -> None:
        if isinstance(event, Finding):
            self._findings.append(event)
        else:
            self._listener(event)

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except DdpctlError as error:
            self._findings += error.findings


def _with_master_port(config: Config, host: Host, question: Question) -> Question:
    """Ask every host with ranks for the master port, since any of them may be listed first one day."""
    if host.procs == 0:
        return question
    ports = dict(question.ports or {})
    ports.setdefault("master", config.job.master_port or roles.DEFAULT_MASTER_PORT)
    return question._replace(ports=ports)


def _has_program(config: Config) -> bool:
    return any(host.program.given for host in roles.workers(config))


def _needs(context: Context, workload: Workload) -> Needs:
    """List the packages that each host needs. A job that names no program is taken to need torch."""
    config = context.config
    if workload.has_project and not _has_program(config):
        needs: Needs = {host.name: ("torch",) for host in config.hosts}
    else:
        needs = workload.needs(context, config.hosts)
    return with_rendezvous_needs(config, config.hosts, needs)


def _begin(context: Context, sites: Sequence[Site]) -> dict[str, tuple[float, float]]:
    """Starts the hosts' slow checks. Returns how far each clock is ahead of ours, and the error of that."""
    by_name = {site.name: site for site in sites}
    peers = [site.addresses[0] for site in sites[:2] if site.addresses and len(sites) > 1]

    def begin(host: Host, agent: Agent) -> tuple[float, float]:
        site = by_name[host.name]
        clock = min((_read_clock(agent) for _ in range(3)), key=lambda reading: reading[1])
        interface = site.interface_of(next(iter(site.addresses), None)) or site.interface_of("127.0.0.1")
        env = variables.for_host(host, site.survey, None)
        if interface:  # a wrong name of the user's is a finding of its own
            env.update(variables.for_host(replace(host, env={}), site.survey, Link("", interface.name)))
        python = site.survey.python.path if site.survey.python and has_torch(site) else None
        agent.call(host_checkup.begin, python=python, env=env, addresses=peers, survey=site.survey)
        return clock

    return context.fleet.each(begin, [site.host for site in sites])


def _read_clock(agent: Agent) -> tuple[float, float]:
    before = time.time()
    theirs = agent.call(host_checkup.clock)
    half_trip = (time.time() - before) / 2
    return theirs - before - half_trip, half_trip


def _finish(context: Context, sites: Sequence[Site]) -> dict[str, HostHealth]:
    workdirs = {site.name: site.survey.workdir for site in sites}
    return context.fleet.each(
        lambda host, agent: agent.call(host_checkup.finish, workdirs[host.name]),
        [site.host for site in sites],
    )
