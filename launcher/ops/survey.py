"""Asking the hosts for the facts that a plan needs."""

import sys
from collections.abc import Sequence

from launcher.config.model import Config, Host
from launcher.contract.environments import Environment, Pythons
from launcher.contract.errors import Finding
from launcher.contract.facts import Port, Question, Survey
from launcher.contract.records import from_data
from launcher.diagnose.checks import Needs, taken_port
from launcher.ops.context import Context
from launcher.plan import roles
from launcher.plan.network import Site
from launcher.project.needs import needs_of
from launcher.remote.agent import Agent


def script_needs(config: Config, hosts: Sequence[Host]) -> Needs:
    by_program = {program: needs_of(program, config.project) for program in {host.program for host in hosts}}
    return {host.name: by_program[host.program] for host in hosts}


def with_rendezvous_needs(config: Config, hosts: Sequence[Host], needs: Needs) -> Needs:
    if config.torchrun is None:
        return needs
    etcd = roles.uses_etcd(config)
    for_workers = ("torch", "python-etcd") if etcd else ("torch",)
    return {
        host.name: tuple(dict.fromkeys([*(needs[host.name] or ()), *for_workers]))
        if host.procs != 0
        else (() if etcd else ("torch",))
        for host in hosts
    }


def survey(
    context: Context,
    hosts: Sequence[Host],
    needs: Needs,
    *,
    clear: bool,
    pythons: Pythons | None = None,
    master_everywhere: bool = False,
) -> list[Site]:
    """The agents hold each host's ports from now until the launch, or until they are told to release them."""
    config = context.config
    takers = {roles.workers(config)[0].name, roles.members(config)[0].name}

    def ask(host: Host, agent: Agent) -> Site:
        ports, pinned = roles.ports(config, host) if host.name in takers else ({}, ())
        if master_everywhere and host.procs != 0:
            ports.setdefault("master", config.job.master_port or roles.DEFAULT_MASTER_PORT)
        program, environment = host.program, (pythons or {}).get(host.name, Environment())
        question = Question(
            job=context.job,
            host=host.name,
            workdir=roles.workdir(config, host),
            env=dict(host.env),
            python=environment.python or host.python,
            preferred=(sys.executable,) if host.local else (),
            needs=needs[host.name] or (),
            script=program.script,
            command=program.command[0] if program.command and host.procs != 0 else None,
            procs=roles.stated_procs(host),
            ports=ports,
            pinned=pinned,
            clear=clear,
            pending=environment.pending,
        )
        return Site(host, from_data(Survey, agent.call("survey.take", question=question)))

    return list(context.fleet.each(ask, hosts).values())


def port_findings(sites: Sequence[Site], own_job: str | None = None) -> list[Finding]:
    """`own_job` is a live run whose ports do not count, as it would be stopped first."""
    return [
        taken_port(site.name, purpose, port)
        for site in sites
        for purpose, port in site.survey.ports.items()
        if not port.free and not (own_job and port.job == own_job)
    ]


def evict_strangers(context: Context, site: Site) -> Site:
    """For --force."""
    ports = dict(site.survey.ports)
    for purpose, port in site.survey.ports.items():
        if not port.free and not port.job and port.holder and port.holder.process:
            ports[purpose] = from_data(Port, context.fleet.agent(site.host).call("survey.evict", port=port.number))
            if ports[purpose].free:
                who = f"pid {port.holder.process.pid} ({port.holder.command})"
                context.note(f"{site.name}: ended {who}, which held port {port.number}")
    return Site(site.host, site.survey._replace(ports=ports))
