"""Bringing a host into a running elastic job."""

from dataclasses import replace

from launcher.config.load import load
from launcher.config.model import Config, Host, Overrides
from launcher.config.names import identity
from launcher.contract import wording
from launcher.contract.errors import ConfigError, DdpctlError, Finding, Refused, raise_on_errors
from launcher.contract.facts import Claim
from launcher.contract.history import View
from launcher.contract.plan import Plan, RunPlan, run_number
from launcher.contract.records import from_data
from launcher.contract.status import RunStatus
from launcher.diagnose.checks import check_sites
from launcher.ops import code
from launcher.ops.context import Context
from launcher.ops.launch import Options, check_hosts
from launcher.ops.logs import Reader
from launcher.ops.network import choose_network
from launcher.ops.status import judge, look
from launcher.ops.survey import survey
from launcher.ops.watch import watch
from launcher.ops.workload import Workload
from launcher.plan.join import pair, plan_join
from launcher.plan.launch import Facts


def join(context: Context, name: str, *, python: str | None = None, sync: bool = True) -> RunStatus:
    """Returns once the host's ranks are up. An interrupt, or a failure here, leaves the job alone."""
    newcomer = _host_called(context.config, name, python)
    listed = context.config.hosts
    hosts = context.fleet.hosts = listed if newcomer in listed else (*listed, newcomer)
    try:
        guide, live = _find_guide(context, newcomer)
        earlier = _claim(context, newcomer, live.run)
        both = replace(context, config=pair(context.config, guide, live, newcomer, earlier))
        secrets = context.secrets()
        plan = _prepare(both, live, sync)
        ranks = wording.counted(plan.run.procs[newcomer.name], "rank")
        context.note(f"joining {newcomer.name} to {context.job} (run {run_number(live.run.run)}): {ranks}")
        agent = context.fleet.agent(newcomer)
        ends = agent.call("logs.tail", job=context.job, host=newcomer.name, run=live.run.run, lines=0)
        agent.call("runs.launch", plan=plan, secrets=secrets)
        context.fleet.agent(guide).call("runs.release")
    except BaseException:
        context.fleet.disconnect()  # which lets go of the claim and the ports
        raise
    finally:
        context.fleet.hosts = listed
    if newcomer not in listed:
        context.listener(_not_listed(context.config, newcomer))
    own = watch(Reader(context, live.run.run, [newcomer], cursors={newcomer.name: ends}), until_up=True)
    status = judge(context, look(replace(context, config=replace(context.config, hosts=hosts)), live.run.run))
    if status.live and not own.live:
        why = f"{own.cause.headline}: {own.cause.summary}" if own.cause else "it was stopped"
        remedy = (own.cause and own.cause.remedy) or "its log is above"
        raise DdpctlError(Finding(f"it did not get into the job: {why}", remedy, (newcomer.name,)))
    return status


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


def _find_guide(context: Context, newcomer: Host) -> tuple[Host, Plan]:
    """A host that has ranks in the live run, and its plan."""
    seen = look(context)
    views = {name: view for name, view in seen.items() if isinstance(view, View) and view.alive}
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
    if isinstance(error := seen.get(newcomer.name), DdpctlError):
        raise error
    for host in context.config.hosts:
        view = views.get(host.name)
        if view and view.plan.procs[host.name] and not view.history.halting and (plan := _plan(context, host, run)):
            return host, plan
    raise Refused(Finding(f"{context.job} is ending, or none of its ranks can be reached", "see `ddpctl status`"))


def _claim(context: Context, host: Host, run: RunPlan) -> Plan | None:
    """Also ends what a lost supervisor left. Returns the host's plan, if it has been in this run before."""
    agent = context.fleet.agent(host)
    claim = from_data(Claim, agent.call("runs.claim", job=context.job, host=host.name, wait=0.2))
    if not claim.granted:
        raise Refused(Finding(f"another ddpctl is starting {context.job} right now", "wait for it", (host.name,)))
    if run.run in claim.live:
        raise Refused(_already_in(run, host))
    if claim.live:
        message = f"it is in another run of {context.job}"
        raise Refused(Finding(message, "end that one with `ddpctl stop` and its own hosts", (host.name,)))
    if claim.leftovers:
        context.note(f"{host.name}: ended {wording.counted(claim.leftovers, 'process')} that it had left behind")
    latest = from_data(View, agent.call("runs.view", job=context.job, host=host.name, run=None))
    # `status` and `logs` take the run with the highest number for the latest.
    if latest and latest.plan.run != run.run and run_number(latest.plan.run) >= run_number(run.run):
        message = f"it has a record of another run {run_number(latest.plan.run)} of {context.job}, on other hosts"
        remedy = f"delete ~/.ddpctl/jobs/{context.job} there, or list it in `hosts` and run `ddpctl start --replace`"
        raise Refused(Finding(message, remedy, (host.name,)))
    return _plan(context, host, run)


def _prepare(both: Context, live: Plan, sync: bool) -> Plan:
    guide, newcomer = both.config.hosts
    code.send(both, [newcomer], code.gather(both.config, [newcomer], syncing=sync))
    needs = {guide.name: ("torch",), newcomer.name: ("torch",)}
    sites = [*survey(both, [guide], needs, clear=False), *check_hosts(both, [newcomer], Workload(), Options())]
    between = [finding for finding in check_sites(both.config, sites, needs) if len(finding.hosts) > 1]
    both.warn(between)
    raise_on_errors(between)
    network, findings = choose_network(both, sites)
    both.warn(findings)
    raise_on_errors(findings)
    if network[guide.name].address != live.host.address:
        message = f"{both.job} was started on one machine, and listens only on {live.host.address}"
        remedy = "set `network` in [defaults], and run `ddpctl start --replace`"
        raise Refused(Finding(message, remedy, (newcomer.name,)))
    for what, where in (("rendezvous", live.run.rendezvous), ("hub", live.run.hub)):
        assert where
        answer = both.fleet.agent(newcomer).call("etcd.ask", address=where.address, port=where.port, http=False)
        if "error" in answer:
            message = f"cannot reach the job's {what} at {where}: {answer['error']}"
            raise Refused(Finding(message, "let that host's firewall accept all TCP from this one", (newcomer.name,)))
    return plan_join(both.config, Facts({site.name: site.survey for site in sites}, network), live)


def _plan(context: Context, host: Host, run: RunPlan) -> Plan | None:
    return from_data(Plan, context.fleet.agent(host).call("runs.plan", job=context.job, host=host.name, run=run.run))


def _already_in(run: RunPlan, host: Host) -> Finding:
    return Finding(f"it is already in {run.job} (run {run_number(run.run)})", "see `ddpctl status`", (host.name,))


def _not_listed(config: Config, host: Host) -> Finding:
    message = "it is not among the job's hosts, so `status` and `logs` leave it out; it still ends with the job"
    file = config.path.name if config.path else "the hosts file"
    return Finding(message, f'add "{host.ssh}" to the hosts in {file}, or to -H', (host.name,), "warning")
