"""A host's plan for a run that is already under way. The run may have been started with a script and arguments from
the command line, and the hosts file may have changed since, so the run's own plans take precedence."""

from dataclasses import replace
from pathlib import PurePosixPath

from launcher.config.model import Config, Host, Program
from launcher.contract.plan import Plan
from launcher.plan import torchrun
from launcher.plan.launch import Facts, plan_hosts, procs_of


def pair(config: Config, peer: Host, live: Plan, newcomer: Host, earlier: Plan | None) -> Config:
    """Describe a cluster of two: a live `peer`, which runs `live`, and the newcomer, which may have run `earlier`."""
    if earlier:
        newcomer = replace(_running(newcomer, earlier), procs=earlier.run.procs[newcomer.name])
    elif newcomer.program == peer.program or not newcomer.program.given:
        newcomer = _running(newcomer, live)
    # The path that has to be proved is the one that the job took.
    address = None if live.host.address == "127.0.0.1" else live.host.address
    python = torchrun.process_of(live.host, "torchrun").argv[0]
    return replace(
        config,
        hosts=(replace(peer, program=program_of(live), address=address, python=python), newcomer),
        job=replace(config.job, master_port=None),
        api=None,
        torchrun=torchrun.settings_for_a_newcomer(live),
    )


def _running(host: Host, plan: Plan) -> Host:
    program = program_of(plan)
    if program.command and host.program.command and PurePosixPath(host.program.command[0]).name == program.command[0]:
        # A tool that the file gives by its path need not be on PATH.
        program = replace(program, command=(host.program.command[0], *program.command[1:]))
    return replace(host, program=program)


def program_of(plan: Plan) -> Program:
    """Recover the program that a host's ranks run, without the paths that are valid only on that host."""
    python = torchrun.process_of(plan.host, "torchrun").argv[0]
    first, *rest = torchrun.process_of(plan.host, "worker").argv
    if first != python:
        tool, workdir = (PurePosixPath(path.replace("\\", "/")) for path in (first, plan.host.workdir))
        word = f"./{tool.relative_to(workdir)}" if tool.is_relative_to(workdir) else tool.name
        return Program(command=(word, *rest))
    if rest[:1] == ["-m"]:
        return Program(module=rest[1], args=tuple(rest[2:]))
    if rest and not rest[0].startswith("-"):
        return Program(script=rest[0], args=tuple(rest[1:]))
    return Program(command=("python", *rest))


def plan_join(config: Config, facts: Facts, live: Plan) -> Plan:
    """Make the newcomer's plan. `config` is the result of `pair`."""
    newcomer = config.hosts[1]
    procs = {**live.run.procs, newcomer.name: procs_of(newcomer, facts.surveys[newcomer.name])}
    return plan_hosts(config, facts, live.run._replace(procs=procs))[newcomer.name]
