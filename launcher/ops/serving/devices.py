"""Measuring the hosts' devices, so that the layers can be placed by speed."""

from collections.abc import Mapping, Sequence

from launcher.config.model import Host
from launcher.contract.facts import Survey
from launcher.contract.variables import defaults
from launcher.contract.wording import some
from launcher.host.agent.calls import devices
from launcher.models.placement import Speeds, engine_of
from launcher.ops.context import Context
from launcher.plan.variables import for_host
from launcher.remote.agent import Agent


def measure_devices(
    context: Context, hosts: Sequence[Host], surveys: Mapping[str, Survey], procs: Mapping[str, int]
) -> Speeds | None:
    """Returns None unless every host can be measured."""

    def measure(host: Host, agent: Agent) -> list[float] | None:
        survey = surveys[host.name]
        if survey.pending or survey.python is None:
            return None
        neighbours = sum(
            procs[one.name] for one in hosts if surveys[one.name].identity.machine == survey.identity.machine
        )
        env = {**defaults(neighbours), "CUDA_DEVICE_ORDER": "PCI_BUS_ID", **for_host(host, survey, None)}
        setup = repr((survey.identity.machine, survey.python.packages, [gpu.uuid for gpu in survey.gpus]))
        engine = engine_of(host, survey.identity)
        return agent.call(devices.measure, survey.python.path, env, engine, procs[host.name], setup)

    found = context.fleet.each(measure, hosts)
    if unknown := [name for name, own in found.items() if own is None]:
        context.note(f"the speed of {some(unknown)} is not known, so the layers are placed by free memory")
        return None
    return {name: own for name, own in found.items() if own}
