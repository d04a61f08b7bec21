"""The environment variables that ranks and torchrun get, whether the controller or a pod makes the plan."""

import math

from launcher.contract.plan import Policy, RunPlan

KILL_MARGIN = 15
RUN_DIR = "DDPCTL_RUN_DIR"  # for those of ddpctl's own programs that have files there


def defaults(procs: int) -> dict[str, str]:
    """What is set unless the host sets it. `procs` counts the machine's ranks, which would each take all its cores."""
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "PYTHONFAULTHANDLER": "1"}
    return {**env, "OMP_NUM_THREADS": "1"} if procs > 1 else env


def for_rank(
    run: RunPlan, rank: int, local_rank: int, group_rank: int, local_size: int, run_dir: str
) -> dict[str, str]:
    """What torchrun gives a worker."""
    world = sum(run.procs.values())
    numbers = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": group_rank,
        "NODE_RANK": group_rank,  # not torchrun's own, but what wrappers pass to its --node-rank
        "ROLE_RANK": rank,
        "WORLD_SIZE": world,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_WORLD_SIZE": len([procs for procs in run.procs.values() if procs]),
        "ROLE_WORLD_SIZE": world,
        "MASTER_PORT": run.master.port,
        "TORCHELASTIC_MAX_RESTARTS": run.policy.max_restarts,
    }
    return {
        **{name: str(number) for name, number in numbers.items()},
        "MASTER_ADDR": run.master.address,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": run.run,
        "TORCHELASTIC_ERROR_FILE": f"{run_dir}/error-{rank}.json",
    }


def for_bare_launcher(run: RunPlan, group_rank: int) -> dict[str, str]:
    """What joins the hosts of a torchrun that the user's own command starts with no options for that."""
    return {
        "PET_NNODES": str(len([procs for procs in run.procs.values() if procs])),
        "PET_NODE_RANK": str(group_rank),
        "PET_MASTER_ADDR": run.master.address,
        "PET_MASTER_PORT": str(run.master.port),
    }


def for_torchrun(policy: Policy) -> dict[str, str]:
    """These are variables and not options, so that a torch that is too old for one ignores it."""
    return {
        # A store that the agents share with the ranks keeps the last group's keys, and a newcomer never learns of it.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        # The supervisor ends the ranks itself, so all that torchrun would add to a SIGTERM is a traceback.
        "PET_SIGNALS_TO_HANDLE": "SIGINT",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(policy.stop_grace) + KILL_MARGIN),
        "OMP_NUM_THREADS": "1",  # only spares the log a banner: ranks get their own environment
        "PYTHONSAFEPATH": "1",  # the project's modules must not stand in for torchrun's
    }
