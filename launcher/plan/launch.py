"""A hosts file and surveyed facts become one plan for each host."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath, PureWindowsPath

from launcher.config.model import Config, Host
from launcher.contract.facts import Survey
from launcher.contract.plan import ApiPlan, HostPlan, Plan, Policy, ProcessPlan, RunPlan
from launcher.contract.status import Endpoint
from launcher.contract.variables import RUN_DIR, defaults, for_bare_launcher, for_rank
from launcher.plan import roles, torchrun, variables
from launcher.plan.network import Network
from launcher.plan.queue import plain_units


@dataclass(frozen=True)
class Facts:
    surveys: Mapping[str, Survey]
    network: Network
    # For a job that is one of ddpctl's own programs: each host's module and arguments.
    shipped: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    etcd: str | None = None
    files: Mapping[str, str] = field(default_factory=dict)  # that those programs read from the run directory


def procs_of(host: Host, survey: Survey) -> int:
    stated = roles.stated_procs(host)
    return max(len(survey.gpus), 1) if stated is None else stated


def path_first(survey: Survey) -> tuple[str, ...]:
    """List the folders that lead a rank's PATH, so that it finds the tools of its own venv."""
    kind = PureWindowsPath if survey.identity.family == "windows" else PurePosixPath
    # A shell's folder would hide the tools that the user's own PATH puts first.
    is_systems = re.fullmatch(r"(/usr)?/bin/[^/]+", survey.tool or "")
    paths = [survey.python and survey.python.path, None if is_systems else survey.tool]
    return tuple(dict.fromkeys(str(kind(path).parent) for path in paths if path))


def plan_run(config: Config, facts: Facts, run: str, token: str, now: float) -> RunPlan:
    members, first = roles.members(config), roles.workers(config)[0].name
    job, settings, hub = config.job, config.torchrun, members[0].name
    min_hosts = settings.min_hosts if settings else None
    restarts = job.max_restarts or (torchrun.ELASTIC_RESTARTS if min_hosts else 0)
    rendezvous = None
    if settings and settings.endpoint:
        rendezvous = torchrun.parse_endpoint(settings.endpoint)
    elif "rendezvous" in facts.surveys[hub].ports:
        rendezvous = Endpoint(facts.network[hub].address, facts.surveys[hub].ports["rendezvous"].number)
    return RunPlan(
        job=job.name,
        run=run,
        procs={host.name: procs_of(host, facts.surveys[host.name]) for host in members},
        master=Endpoint(facts.network[first].address, facts.surveys[first].ports["master"].number),
        hub=Endpoint(facts.network[hub].address, facts.surveys[hub].probe_port),
        token=token,
        policy=Policy(
            stop_grace=job.stop_grace,
            peer_timeout=job.peer_timeout,
            max_restarts=restarts,
            hang_after=job.hang_after,
            on_hang=job.on_hang,
            min_hosts=min_hosts,
            log_size=config.logs.max_size,
            keep_runs=config.logs.keep_runs,
            host_wait=job.host_wait if job.on_lost_host == "wait" else None,
            shared=job.shared,
            restart_args=job.restart_args,
            on_exit=job.on_exit,
        ),
        created=now,
        has_api=config.api is not None,
        api=plan_api(config),
        forms_group=not config.serve,
        rendezvous=rendezvous,
    )


def plan_hosts(config: Config, facts: Facts, run: RunPlan) -> dict[str, Plan]:
    """Make a plan for each host that was surveyed. For a `join` that is not every host of the run."""
    elastic = run.policy.min_hosts is not None
    files = {} if elastic else variables.mlx_files(roles.workers(config), facts.surveys, run, facts.network)
    ranks = run.ranks()
    groups = {name: index for index, name in enumerate(name for name, procs in run.procs.items() if procs)}
    return {
        host.name: Plan(run, _plan_host(config, facts, run, host, ranks[host.name], groups.get(host.name, 0), files))
        for host in roles.members(config)
        if host.name in facts.surveys
    }


def _plan_host(
    config: Config, facts: Facts, run: RunPlan, host: Host, ranks: range, group: int, files: dict[str, str]
) -> HostPlan:
    survey, link = facts.surveys[host.name], facts.network[host.name]
    run_dir = f"{survey.job_dir}/runs/{run.run}"
    env = variables.for_host(host, survey, link)
    if config.serve:  # the layers were shared out by nvidia-smi's numbers
        env.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    neighbours = [name for name, other in facts.surveys.items() if other.identity.machine == survey.identity.machine]
    processes = []
    # On a host with ranks, torchrun's own agent provides a c10d store.
    needs_rendezvous_service = "rendezvous" in survey.ports and (facts.etcd is not None or not ranks)
    if config.torchrun and run.rendezvous and needs_rendezvous_service:
        processes.append(torchrun.service(run.rendezvous.port, survey, link, facts.etcd, run_dir))
    if config.torchrun and ranks:
        processes.append(torchrun.agent(config.torchrun, run, host.name, survey, link, env, run_dir))
    jaccl = ""
    if variables.RDMA_FILE in files:
        jaccl = f"{run.master.address}:{facts.surveys[roles.workers(config)[0].name].ports['ring0'].number}"
    for local_rank, rank in enumerate(ranks):
        own = for_rank(run, rank, local_rank, group, len(ranks), run_dir)
        if host.program.launcher == "bare" and len(ranks) == 1 and not config.torchrun:
            own.update(for_bare_launcher(run, group))
        if config.serve:
            own |= variables.for_stage(host.name, link, survey.ports[f"ring{local_rank}"].number)
        if facts.files:
            own[RUN_DIR] = run_dir
        processes.append(
            ProcessPlan(
                source=str(rank),
                argv=_command(host, survey, facts.shipped.get(host.name)),
                env={**variables.for_mlx(rank, files, run_dir, jaccl), **own, **env},
                role="worker" if config.torchrun else "rank",
                per_attempt={"TORCHELASTIC_RESTART_COUNT": ""},
            )
        )
    return HostPlan(
        name=host.name,
        address=link.address,
        interface=link.interface,
        workdir=survey.workdir,
        processes=tuple(process._replace(argv=(*survey.prefix, *process.argv)) for process in processes),
        path_first=path_first(survey),
        defaults=defaults(sum(run.procs[name] for name in neighbours)),
        unset=variables.left_unset(host),
        files={**files, **facts.files},
        ports=tuple(port.number for port in survey.ports.values()),
        machine=survey.identity.machine,
        activation=survey.activation,
        prefixed=bool(survey.prefix),
        units=plain_units(host, survey) if ranks else None,
        import_path=survey.python.import_path if survey.python else (),
        health_url=f"http://{api_address(config)}{config.api.health}" if config.api and "api" in survey.ports else None,
    )


def plan_api(config: Config) -> ApiPlan | None:
    served = (config.serve.model, config.serve.on_llama_cpp) if config.serve else ()
    return ApiPlan(api_address(config), config.api.health, *served) if config.api else None


def api_address(config: Config) -> Endpoint:
    """The job's API as rank 0's own host reaches it."""
    assert config.api
    listen = config.serve.listen if config.serve else "127.0.0.1"
    return Endpoint({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen, listen), config.api.port)


def _command(host: Host, survey: Survey, shipped: tuple[str, ...] | None) -> tuple[str, ...]:
    program = host.program
    if shipped:
        return torchrun.shipped(survey, *shipped)
    if program.command:
        assert survey.tool
        words = (_at_home(word, survey) if word == program.file else word for word in program.command[1:])
        return (survey.tool, *words, *program.args)
    assert survey.python
    if program.module:
        return (survey.python.path, "-m", program.module, *program.args)
    assert program.script
    script = _at_home(program.script, survey)
    return (survey.python.path, f"./{script}" if script.startswith("-") else script, *program.args)


def _at_home(path: str, survey: Survey) -> str:
    return survey.identity.home + path[1:] if path.startswith("~/") else path
