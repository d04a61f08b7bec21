"""Asking the hosts for the facts that a plan needs."""

import sys
from collections.abc import Mapping, Sequence

from launcher.config.model import Config, Host
from launcher.contract.environments import Environment, Pythons
from launcher.contract.facts import Question
from launcher.diagnose.checks import Needs
from launcher.host.agent.calls import survey as host_survey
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


def survey(context: Context, hosts: Sequence[Host], needs: Needs, pythons: Pythons | None = None) -> list[Site]:
    """Collect each host's facts. Its agent then holds the job's ports until the launch, or until it releases them."""
    return _ask(context, hosts, questions(context, hosts, needs, pythons))


def clear_ports_and_survey(context: Context, hosts: Sequence[Host], needs: Needs, pythons: Pythons) -> list[Site]:
    """End what dead runs left on the job's ports, and survey the hosts in the same round trip."""
    asked = questions(context, hosts, needs, pythons)
    return _ask(context, hosts, {name: question._replace(clear=True) for name, question in asked.items()})


def take_survey(host: Host, agent: Agent, question: Question) -> Site:
    return Site(host, agent.call(host_survey.take, question))


def _ask(context: Context, hosts: Sequence[Host], asked: Mapping[str, Question]) -> list[Site]:
    return list(context.fleet.each(lambda host, agent: take_survey(host, agent, asked[host.name]), hosts).values())


def questions(context: Context, hosts: Sequence[Host], needs: Needs, pythons: Pythons | None) -> dict[str, Question]:
    config = context.config
    with_ports = {roles.workers(config)[0].name, roles.members(config)[0].name}

    def question(host: Host) -> Question:
        has_ports = host.name in with_ports or config.job.bridge_port
        ports, pinned = roles.ports(config, host) if has_ports else ({}, ())
        program, environment = host.program, (pythons or {}).get(host.name, Environment())
        return Question(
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
            local=host.local,
            pending=environment.pending,
            serving=config.serve is not None,
            activate=host.activate,
            prefix=host.prefix,
            chooses_gpus=roles.stated_gpus(host) is not None,
            checkpoints=len(hosts) > 1 and host.procs != 0 and not config.serve,
        )

    return {host.name: question(host) for host in hosts}


def evict_strangers(context: Context, site: Site) -> Site:
    """End the processes that hold the site's pinned ports and belong to no job, as --force asks."""
    ports = dict(site.survey.ports)
    for purpose, port in site.survey.ports.items():
        if not port.free and not port.job and port.holder and port.holder.process:
            ports[purpose] = context.fleet.agent(site.host).call(host_survey.evict, port.number)
            if ports[purpose].free:
                who = f"pid {port.holder.process.pid} ({port.holder.command})"
                context.note(f"{site.name}: ended {who}, which held port {port.number}")
    return Site(site.host, site.survey._replace(ports=ports))
