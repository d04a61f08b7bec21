"""Choosing a job's workload: the user's own program, the built-in server, or llama.cpp."""

from collections.abc import Sequence

from launcher.config.model import Config, Host
from launcher.contract.environments import Environment, Pythons
from launcher.ops.context import Context
from launcher.ops.launch.workload import UserProgram, Workload


def workload_for(config: Config) -> Workload:
    if config.serve and config.serve.on_llama_cpp:
        from launcher.ops.gguf.workload import LlamaServing

        return LlamaServing(config.serve)
    if config.serve:
        from launcher.ops.serving.workload import Serving

        return Serving(config.serve)
    return UserProgram()


def built_pythons(context: Context, hosts: Sequence[Host]) -> Pythons:
    """Find the job's environments as they stand, for `survey`. Nothing is installed, and `setup` does not run.

    Where `requirements` has changed since the last launch, this is the venv of that launch.
    """
    workload = workload_for(context.config)
    found = workload.find_pythons(context, hosts, workload.needs(context, hosts))
    return {name: Environment(each.earlier) if each.earlier else each for name, each in found.items()}
