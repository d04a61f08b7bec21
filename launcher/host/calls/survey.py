"""The facts that a plan is made from."""

from __future__ import annotations

import os
from typing import Any

from launcher.contract.facts import Port, Python, Question, Survey
from launcher.contract.records import from_data
from launcher.host import tools
from launcher.host.environment import compose
from launcher.host.gpus import gpus
from launcher.host.ports import Ports
from launcher.host.session import Session

FIRST_RING_PORT = 30100


def take(session: Session, question: dict[str, Any]) -> Survey:
    """Also holds the job's ports, and answers on them, until the launch."""
    asked = from_data(Question, question)
    system, workdir, env = session.system, session.folder(asked.workdir), compose(asked.env)
    python, searched, tool = _programs(session, asked, workdir, env)
    found = os.path.exists(os.path.join(workdir, os.path.expanduser(asked.script))) if asked.script else True
    cards = gpus()

    ports = _fresh_ports(session)
    held = {
        purpose: ports.take(number, pinned=purpose in asked.pinned, clear=asked.clear)
        for purpose, number in sorted((asked.ports or {}).items(), key=lambda item: item[0] not in asked.pinned)
    }
    ring = FIRST_RING_PORT
    for index in range(max(len(cards), 1) if asked.procs is None else asked.procs):
        held[f"ring{index}"] = ports.take(ring, pinned=False, clear=False)
        ring = held[f"ring{index}"].number + 1
    return Survey(
        identity=session.identity(),
        workdir=workdir,
        job_dir=session.job(asked.job, asked.host).path,
        interfaces=tuple(system.interfaces()),
        memory=system.memory(),
        gpus=tuple(cards),
        python=python,
        tool=tool,
        script_found=found and (tool is None or asked.pending or tools.is_runnable(tool)),
        probe_port=ports.any(),
        probe_token=ports.answerer.token,
        ports=held,
        searched=tuple(searched),
        pending=asked.pending,
    )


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
    session: Session, asked: Question, workdir: str, env: dict[str, str]
) -> tuple[Python | None, list[str], str | None]:
    """The job's Python, all that were tried, and the first word of its command."""
    python, searched = tools.job_python(session.system, workdir, env, asked.python, asked.preferred, asked.needs)
    if asked.pending and python is None and asked.python:
        python = Python(searched[0], "", {})
    path = python.path if python else None
    tool = tools.job_tool(session.system, asked.command, workdir, env, path) if asked.command else None
    if asked.pending and asked.command and tool is None:
        tool = os.path.join(os.path.dirname(path or ""), asked.command)
    return python, searched, tool
