"""The plan that a controller would send an SSH host, made from a pod's settings and its index."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence

from launcher.contract import variables
from launcher.contract.plan import HostPlan, Plan, Policy, ProcessPlan, RunPlan
from launcher.contract.pods import PodSettings
from launcher.contract.status import Endpoint

# The kubelet keeps the whole log. This copy counts as the pod's ephemeral storage, and only `stacks` and `exec` see it.
LOG_SIZE = 10**6


def plan_run(settings: PodSettings, job_uid: str) -> RunPlan:
    return RunPlan(
        job=settings.job,
        run=f"0001-{job_uid[:6]}",
        procs={settings.host(index): settings.procs for index in range(settings.nodes)},
        master=Endpoint(settings.master, settings.master_port),
        hub=Endpoint(settings.master, settings.hub_port),
        token=job_uid,
        policy=Policy(
            stop_grace=settings.stop_grace,
            peer_timeout=settings.peer_timeout,
            max_restarts=settings.max_restarts,
            hang_after=settings.hang_after,
            on_hang=settings.on_hang,
            log_size=LOG_SIZE,
            on_exit=settings.on_exit,
            join_timeout=settings.start_timeout,
            host_wait=settings.host_wait or settings.start_timeout,
            shared=settings.shared,
            restart_args=settings.restart_args,
        ),
        created=time.time(),
        has_api=settings.health_url is not None,
        source=settings.source,
        forms_group=settings.forms_group,
    )


def plan_pod(
    settings: PodSettings, run: RunPlan, index: int, run_dir: str, torchrun: Sequence[str], program: Sequence[str]
) -> Plan:
    """With no `torchrun` command, the supervisor starts the ranks directly."""
    processes = []
    if torchrun:
        standin = (sys.executable, "-I", "-S", f"{settings.library}/run.py", "launcher.host.programs.standin")
        argv = (sys.executable, *torchrun[1:], f"--log-dir={run_dir}/torchrun", "--no-python", *standin)
        processes.append(ProcessPlan("torchrun", argv, variables.for_torchrun(run.policy), "torchrun"))
    for local_rank, rank in enumerate(settings.ranks(index)):
        env = variables.for_rank(run, rank, local_rank, index, settings.procs, run_dir)
        processes.append(
            ProcessPlan(
                source=str(rank),
                argv=tuple(program),
                env={**env, "TORCHELASTIC_RUN_ID": run.token},  # the Job's uid, as torchrun's own --rdzv-id is
                role="worker" if torchrun else "rank",
                per_attempt={"TORCHELASTIC_RESTART_COUNT": ""},
            )
        )
    defaults = variables.defaults(settings.procs)
    if not torchrun and not os.access(os.path.expanduser("~"), os.W_OK):  # the server may have a model to download
        defaults["HF_HOME"] = os.path.join(run_dir, "huggingface")
    host = HostPlan(
        name=settings.host(index),
        address=f"{settings.host(index)}.{settings.name}",
        interface=os.environ.get("GLOO_SOCKET_IFNAME", ""),
        workdir=os.getcwd(),
        processes=tuple(processes),
        path_first=(os.path.dirname(sys.executable),),
        defaults=defaults,
        health_url=settings.health_url if index == 0 else None,
    )
    return Plan(run, host)
