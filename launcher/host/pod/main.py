"""A pod's first process: `python runtime.zip pod STATE [TORCHRUN...] -- PROGRAM...`."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys

from launcher.contract import pods, wording
from launcher.contract.pods import Outcome, PodReport, PodSettings
from launcher.contract.records import from_data
from launcher.host import system as systems
from launcher.host.pod.output import PodLog
from launcher.host.pod.plan import plan_pod, plan_run
from launcher.host.pod.prepare import prepare
from launcher.host.pod.report import report_of
from launcher.host.runs.journal import read_history
from launcher.host.runs.rundir import JobDir, RunDir, take_lock
from launcher.host.supervisor.main import Supervisor

TERMINATION_LOG = "/dev/termination-log"
EXIT_CODES = {"succeeded": 0, "failed": pods.ALL_ENDING, "hang": pods.ALL_ENDING, "terminated": 128 + signal.SIGTERM}


def main() -> None:
    _, state, *words = sys.argv[1:]
    settings = from_data(PodSettings, json.loads(os.environ[pods.SETTINGS_VARIABLE]))
    index = int(os.environ["NODE_RANK"])
    log = PodLog(settings, index)
    report = _supervise(settings, index, state, words, log)
    if reason := _why_it_gave_up(settings, report.outcome):
        log.note(reason)
    with contextlib.suppress(OSError), open(os.open(TERMINATION_LOG, os.O_WRONLY | os.O_TRUNC), "wb") as file:
        file.write(report.encode())
    os._exit(EXIT_CODES.get(report.outcome.kind, pods.END_THE_REST))  # threads may be blocked on a survivor's pipes


def _supervise(settings: PodSettings, index: int, state: str, words: list[str], log: PodLog) -> PodReport:
    if problem := prepare(settings):
        return PodReport(Outcome("setup", (index,), problem))
    try:
        run = _create_run(settings, index, state, words)
        supervisor = Supervisor(run, {name: os.environ.get(name, "") for name in settings.secrets}, log)
    except OSError as error:
        what = f"{error.filename} cannot be written" if error.filename else f"port {settings.hub_port} cannot be opened"
        return PodReport(Outcome("setup", (index,), f"{what}: {error.strerror}"))
    verdict = supervisor.run()
    terminated = supervisor.signalled and verdict.state != "succeeded"
    return report_of(settings, index, read_history(run), verdict, terminated=terminated)


def _create_run(settings: PodSettings, index: int, state: str, words: list[str]) -> RunDir:
    system = systems.current()
    shared = plan_run(settings, os.environ["DDPCTL_JOB_UID"])
    run = JobDir.of(system, state, settings.job, settings.host(index)).run(shared.run)
    split = words.index("--")
    run.create(plan_pod(settings, shared, index, run.path, words[:split], words[split + 1 :]))
    take_lock(system, run.lock, 5)
    system.become_supervisor()
    return run


def _why_it_gave_up(settings: PodSettings, outcome: Outcome) -> str | None:
    if outcome.kind == "absent":
        names = wording.some([settings.host(index) for index in outcome.pods])
        return f"gave up: {names} did not arrive in {wording.duration(settings.start_timeout)}"
    if outcome.kind == "lost":
        return f"gave up: {settings.host(outcome.pods[0])} was lost: {outcome.detail}"
    return f"gave up: {outcome.detail}" if outcome.kind in ("setup", "files", "dns", "port") else None
