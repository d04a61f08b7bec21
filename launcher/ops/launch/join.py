"""Bringing a host into a running elastic job."""

from dataclasses import replace

from launcher.config.load import load
from launcher.config.model import Config, Host, Overrides
from launcher.config.names import identity
from launcher.contract import wording
from launcher.contract.errors import ConfigError, DdpctlError, Finding, Refused
from launcher.contract.plan import Plan, RunPlan, run_number
from launcher.contract.status import RunStatus
from launcher.host.agent.calls import logs, net, runs
from launcher.ops.context import Context
from launcher.ops.launch import project
from launcher.ops.launch.claim import hold_for_launch
from launcher.ops.launch.network import choose_network
from launcher.ops.launch.preflight import Preflight
from launcher.ops.launch.survey import clear_ports_and_survey, survey, with_rendezvous_needs
from launcher.ops.launch.workload import UserProgram
from launcher.ops.outcomes import split
from launcher.ops.runs.logs import Reader
from launcher.ops.runs.status import judge, look
from launcher.ops.runs.watch import watch
from launcher.plan.join import pair, plan_join
from launcher.plan.launch import Facts
from launcher.plan.network import Network


def join(context: Context, name: str, *, python: str | None = None, sync: bool = True) -> RunStatus:
    """Add a host and wait until its ranks are up. An interrupt, or a failure here, leaves the job alone."""
    newcomer = _host_called(context.config, name, python)
    listed = context.config.hosts
    hosts = listed if newcomer in listed else (*listed, newcomer)
    run, ends = admit(context, newcomer, sync=sync)
    if newcomer not in listed:
        context.listener(_not_listed(context.config, newcomer))
    own = watch(Reader(context, run, [newcomer], cursors={newcomer.name: ends}), until_up=True)
    status = judge(context, look(replace(context, config=replace(context.config, hosts=hosts)), run))
    if status.live and not own.live:
        why = f"{own.cause.headline}: {own.cause.summary}" if own.cause else "it was stopped"
        remedy = (own.cause and own.cause.remedy) or "its log is above"
        raise DdpctlError(Finding(f"it did not get into the job: {why}", remedy, (newcomer.name,)))
    return status


def admit(context: Context, newcomer: Host, *, sync: bool) -> tuple[str, dict[str, int]]:
    """Start the host's supervisor in the live run. Returns the run, and where the host's logs ended before."""
    with hold_for_launch(context):
        peer, live = _find_live_peer(context, newcomer)
        earlier = _claim(context, newcomer, live.run)
        both = replace(context, config=pair(context.config, peer, live, newcomer, earlier))
        secrets = context.secrets()
        plan = _prepare(both, live, sync)
        ranks = wording.counted(plan.run.procs[newcomer.name], "rank")
        context.note(f"joining {newcomer.name} to {context.job} (run {run_number(live.run.run)}): {ranks}")
        agent = context.fleet.agent(newcomer)
        ends = agent.call(logs.tail, context.job, newcomer.name, live.run.run, lines=0)
        agent.call(runs.launch, plan, secrets)
        context.fleet.agent(peer).call(runs.release)
    return live.run.run, ends


def _host_called(config: Config, name: str, python: str | None) -> Host:
    known = [host for host in config.hosts if host.name.lower() == name.lower()]
    known += [host for host in config.hosts if identity(host.ssh) == identity(name)]
    if known:
        return known[0]
    names = tuple(host.name for host in config.hosts)
    new = load(config.path, Overrides((*names, name), python, name=config.job.name)).hosts[len(names) :]
    if len(new) > 1:
        raise ConfigError(Finding(f"{name} stands for {len(new)} hosts", "join them one at a time"))
    return new[0]


def _find_live_peer(context: Context, newcomer: Host) -> tuple[Host, Plan]:
    """Find a host that has ranks in the live run, and fetch its plan."""
    seen = split(look(context))
    views = {name: view for name, view in seen.answers.items() if view.alive}
    if not views:
        raise Refused(Finding(f"{context.job} is not running, so there is nothing to join", "run `ddpctl start`"))
    run = next(iter(views.values())).plan
    if run.policy.min_hosts is None:
        remedy = "set min_hosts in [torchrun], and run `ddpctl start --replace`"
        raise Refused(Finding(f"{context.job} is not elastic: it was started with a fixed set of hosts", remedy))
    if newcomer.name in views:
        raise Refused(_already_in(run, newcomer))
    if newcomer.procs == 0:
        raise ConfigError(Finding("it has procs = 0, so it would take no rank", "give it a rank", (newcomer.name,)))
    if error := seen.errors.get(newcomer.name):
        raise error
    for host in context.config.hosts:
        view = views.get(host.name)
        has_running_ranks = view and view.plan.procs[host.name] and not view.history.halting
        if has_running_ranks and (plan := _plan(context, host, run)):
            return host, plan
    raise Refused(Finding(f"{context.job} is ending, or none of its ranks can be reached", "see `ddpctl status`"))


def _claim(context: Context, host: Host, run: RunPlan) -> Plan | None:
    """Claim the job on the host and end what a lost supervisor left. Returns its plan, if it was in this run before."""
    agent = context.fleet.agent(host)
    claim = agent.call(runs.claim, context.job, host.name, wait=0.2)
    if not claim.granted:
        raise Refused(Finding(f"another ddpctl is starting {context.job} right now", "wait for it", (host.name,)))
    if run.run in claim.live:
        raise Refused(_already_in(run, host))
    if claim.live:
        message = f"it is in another run of {context.job}"
        raise Refused(Finding(message, "end that one with `ddpctl stop` and its own hosts", (host.name,)))
    if claim.leftovers:
        context.note(f"{host.name}: ended {wording.counted(claim.leftovers, 'process')} that it had left behind")
    latest = agent.call(runs.view, context.job, host.name, run=None)
    # `status` and `logs` take the run with the highest number for the latest.
    if latest and latest.plan.run != run.run and run_number(latest.plan.run) >= run_number(run.run):
        message = f"it has a record of another run {run_number(latest.plan.run)} of {context.job}, on other hosts"
        remedy = f"rename ~/.ddpctl/jobs/{context.job} there, or list it in `hosts` and run `ddpctl start --replace`"
        raise Refused(Finding(message, remedy, (host.name,)))
    return _plan(context, host, run)


def _prepare(both: Context, live: Plan, sync: bool) -> Plan:
    """Get the newcomer ready, check it against its live peer, and make its plan."""
    config, workload = both.config, UserProgram()
    peer, newcomer = config.hosts
    project.send(both, [newcomer], project.gather(config, [newcomer], syncing=sync))
    live_peers = survey(both, [peer], {peer.name: ("torch",)})
    needs = with_rendezvous_needs(config, [newcomer], workload.needs(both, [newcomer]))
    pythons = workload.install(both, [newcomer], needs)
    arriving = clear_ports_and_survey(both, [newcomer], needs, pythons)
    Preflight(both, workload, arriving, needs, live_peers).require()
    sites = [*live_peers, *arriving]
    network = choose_network(both, sites)
    _check_reaches_run(both, live, network)
    return plan_join(config, Facts({site.name: site.survey for site in sites}, network), live)


def _check_reaches_run(both: Context, live: Plan, network: Network) -> None:
    peer, newcomer = both.config.hosts
    if network[peer.name].address != live.host.address:
        message = f"{both.job} was started on one machine, and listens only on {live.host.address}"
        remedy = "set `network` in [defaults], and run `ddpctl start --replace`"
        raise Refused(Finding(message, remedy, (newcomer.name,)))
    for what, where in (("rendezvous", live.run.rendezvous), ("hub", live.run.hub)):
        assert where
        if error := both.fleet.agent(newcomer).call(net.probe_port, where.address, where.port):
            message = f"cannot reach the job's {what} at {where}: {error}"
            raise Refused(Finding(message, "let that host's firewall accept all TCP from this one", (newcomer.name,)))


def _plan(context: Context, host: Host, run: RunPlan) -> Plan | None:
    return context.fleet.agent(host).call(runs.plan, context.job, host.name, run.run)


def _already_in(run: RunPlan, host: Host) -> Finding:
    return Finding(f"it is already in {run.job} (run {run_number(run.run)})", "see `ddpctl status`", (host.name,))


def _not_listed(config: Config, host: Host) -> Finding:
    message = "it is not among the job's hosts, so `status` and `logs` leave it out; it still ends with the job"
    file = config.path.name if config.path else "the hosts file"
    return Finding(message, f'add "{host.ssh}" to the hosts in {file}, or to -H', (host.name,), "warning")
