"""The facts that a plan is made from."""

import os
import threading
from typing import Optional

from launcher.contract.facts import Activation, Gpu, Port, Python, Question, Survey
from launcher.contract.queue import GpuProcess
from launcher.host.agent import pythons, tools
from launcher.host.agent.ports import Ports
from launcher.host.agent.session import Session
from launcher.host.runs.occupancy import claims_folder, gpu_processes, occupancy
from launcher.host.system import activation
from launcher.host.system.environment import compose
from launcher.host.system.gpus import gpus_and_error
from launcher.host.system.places import running_program

FIRST_RING_PORT = 30100


def take(session: Session, asked: Question) -> Survey:
    """Surveys the host. The agent then holds the job's ports, and answers on them, until the launch."""
    system, workdir = session.system, session.folder(asked.workdir)
    on_gpus: list[GpuProcess] = []
    asking = threading.Thread(target=lambda: on_gpus.extend(gpu_processes()), daemon=True)  # nvidia-smi is slow
    asking.start()
    activated = activation.run_line(system, asked.activate, workdir)
    env = compose(asked.env, base=activated.variables)
    asked = asked._replace(python=asked.python or activated.python)
    prefix = tools.job_prefix(system, asked.prefix, workdir, env)
    errors: dict[str, str] = {}
    if prefix:
        python, searched, tool = _programs_behind(prefix, asked, workdir, env, errors)
    else:
        python, searched, tool = _programs(session, asked, workdir, env, errors)
    # What a container holds cannot be seen from here.
    is_outside = bool(prefix) and os.path.isabs(asked.script or "")
    found = not asked.script or is_outside or os.path.exists(os.path.join(workdir, os.path.expanduser(asked.script)))
    cards, gpu_error = gpus_and_error()
    cards = cards if asked.chooses_gpus else _visible(cards, env.get("CUDA_VISIBLE_DEVICES"))

    ports = _fresh_ports(session)
    held = {
        purpose: ports.take(number, pinned=purpose in asked.pinned, clear=asked.clear)
        for purpose, number in sorted((asked.ports or {}).items(), key=lambda item: item[0] not in asked.pinned)
    }
    ring = FIRST_RING_PORT
    for index in range(max(len(cards), 1) if asked.procs is None else asked.procs):
        held[f"ring{index}"] = ports.take(ring, pinned=False, clear=False)
        ring = held[f"ring{index}"].number + 1
    folder = claims_folder(session.state, asked.host, local=asked.local, has_gpus=bool(cards))
    asking.join()
    return Survey(
        identity=session.identity(),
        workdir=workdir,
        job_dir=session.job(asked.job, asked.host).path,
        interfaces=tuple(system.interfaces()),
        memory=system.memory(),
        gpus=tuple(cards),
        python=python,
        tool=tool,
        script_found=found and (tool is None or asked.pending or bool(prefix) or tools.is_runnable(tool)),
        probe_port=ports.any(),
        probe_token=ports.answerer.token,
        ports=held,
        occupancy=occupancy(system, folder, tuple(on_gpus)),
        searched=tuple(searched),
        pending=asked.pending,
        agent_program=running_program(),
        gpu_error=gpu_error,
        metal_limit=system.metal_limit() if asked.serving else None,
        amd_gpus=system.amd_gpus() if asked.serving else (),
        activation=Activation(asked.activate, activation.conda_of(python.path) if python and not prefix else None),
        prefix=prefix,
        passed_over=next((f"{path} {errors[path]}" for path in searched if path in errors), None),
        python_error=None if python else next(iter(errors.values()), None),
        checkpoints=_checkpoints(session, asked, workdir),
    )


def _checkpoints(session: Session, asked: Question, workdir: str) -> Optional[dict[str, str]]:
    if not asked.checkpoints or not session.job(asked.job, asked.host).runs():
        return None
    from launcher.host.transfer.checkpoints import checkpoints_in

    return checkpoints_in(workdir)


def evict(session: Session, port: int) -> Port:
    return _held(session)[-1].evict(port)


def _held(session: Session) -> list[Ports]:
    return session.keep("surveys", list)


def _fresh_ports(session: Session) -> Ports:
    session.holding("ports").close()
    ports = Ports(session)
    session.holding("ports").callback(ports.answerer.close)
    _held(session)[:] = [ports]
    return ports


def _programs(
    session: Session, asked: Question, workdir: str, env: dict[str, str], errors: dict[str, str]
) -> tuple[Optional[Python], list[str], Optional[str]]:
    """Finds the job's Python, all that were tried, and the first word of its command."""
    system = session.system
    cache = pythons.Cache(
        os.path.join(session.job(asked.job, asked.host).path, "pythons.json"), system.machine_id(), errors
    )
    python, searched = tools.job_python(
        system, workdir, env, asked.python, asked.preferred, asked.needs, cache.describe
    )
    cache.save()
    if asked.pending and python is None and asked.python:
        python = Python(searched[0], "", {})
    path = python.path if python else None
    tool = tools.job_tool(system, asked.command, workdir, env, path) if asked.command else None
    if asked.pending and asked.command and tool is None:
        tool = os.path.join(os.path.dirname(path or ""), asked.command)
    return python, searched, tool


def _programs_behind(
    prefix: tuple[str, ...], asked: Question, workdir: str, env: dict[str, str], errors: dict[str, str]
) -> tuple[Optional[Python], list[str], Optional[str]]:
    """Asks for the Python that the prefix leads to. Other programs are left for the prefix to find."""
    word = os.path.expanduser(asked.python or "python3")
    python = pythons.describe_behind(prefix, word, workdir, env, asked.needs, errors)
    is_python = asked.command in ("python", "python3")
    return python, [word], python.path if python and is_python else asked.command


def _visible(cards: list[Gpu], variable: Optional[str]) -> list[Gpu]:
    """Keeps the GPUs that CUDA_VISIBLE_DEVICES names. Like CUDA, it stops at the first name that matches none."""
    if variable is None:
        return cards
    if variable.startswith("MIG-"):  # nvidia-smi lists only whole GPUs
        return cards[: len(variable.split(","))]
    visible = []
    for name in map(str.strip, variable.split(",")):
        card = next((gpu for gpu in cards if name == str(gpu.number) or (name and gpu.uuid.startswith(name))), None)
        if card is None:
            break
        visible.append(card)
    return visible
