"""Telling people that a job has ended: the `on_exit` command, with the run's status on its stdin."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile

from launcher.contract import wording
from launcher.contract.history import History, Verdict
from launcher.contract.plan import ON_EXIT_TIMEOUT, Plan, RunPlan
from launcher.contract.records import to_data
from launcher.contract.sources import rank_of
from launcher.contract.status import Cause, HostStatus, RankStatus, RunStatus, TrialStatus
from launcher.host.runs import outputs
from launcher.host.runs.cleanup import STALE_GRACE, end_all
from launcher.host.runs.journal import read_history
from launcher.host.supervisor.recorder import Recorder
from launcher.host.system.base import TAG
from launcher.host.system.environment import compose

MAX_OUTPUT = 2**16


def teller(run: RunPlan, verdict: Verdict) -> str:
    """Names the host that runs the command: the first, or the second if the first was lost."""
    lost = verdict.host if verdict.reason == "lost" else None
    return next((host for host in run.procs if host != lost), run.hub_host)


def run_on_exit(
    plan: Plan, verdict: Verdict, recorder: Recorder, secrets: dict[str, str], trials: tuple[TrialStatus, ...] = ()
) -> None:
    """Runs the command if that falls to this host. Its output and its failure go to the log, and change no result."""
    if plan.host.name != teller(plan.run, verdict):
        return
    run, host, argv = recorder.run, plan.host, plan.run.policy.on_exit
    status = _status(plan.run, verdict, read_history(run), recorder.clock.now())._replace(trials=trials)
    own = next((process.env for process in host.processes if process.role in ("rank", "worker")), {})
    tag = run.tag + "on_exit"
    env = compose({**own, **secrets, TAG: tag, "DDPCTL_OUT": outputs.folder_of(plan)}, host.path_first, host.defaults)
    program = os.path.join(host.workdir, argv[0]) if os.path.dirname(argv[0]) else argv[0]
    try:
        # A file and not a pipe, which something that the command leaves behind could keep open.
        with tempfile.TemporaryFile(dir=run.path) as output:
            try:
                text = json.dumps(to_data(status)).encode() + b"\n"
                options = {"cwd": host.workdir, "env": env, "stdout": output, "stderr": output}
                code = subprocess.run([program, *argv[1:]], input=text, timeout=ON_EXIT_TIMEOUT, **options).returncode  # type: ignore[call-overload]
                problem = f"exited with code {code}" if code else ""
            except subprocess.TimeoutExpired:
                problem = f"was ended after {wording.duration(ON_EXIT_TIMEOUT)}"
            end_all(run.system, lambda: run.system.tagged(tag), STALE_GRACE)
            output.seek(0)
            for line in recorder.hide(output.read(2 * MAX_OUTPUT).decode("utf-8", "replace"))[:MAX_OUTPUT].splitlines():
                recorder.say(f"on_exit: {line}")
    except OSError as error:
        problem = f"could not start: {argv[0]}: {error.strerror}"
    if problem:
        recorder.say(f"on_exit {problem}")


def _status(run: RunPlan, verdict: Verdict, history: History, now: float) -> RunStatus:
    """Describes the run as far as one host knows it."""
    cause = _cause(verdict) if verdict.state == "failed" else None
    lost = verdict.host if verdict.reason == "lost" else None

    def rank_status(rank: int, host: str) -> RankStatus:
        if cause and cause.rank == rank:
            return RankStatus(rank, host, "failed", exit_code=cause.exit_code)
        if verdict.state == "succeeded":
            return RankStatus(rank, host, "succeeded", exit_code=0)
        return RankStatus(rank, host, "lost" if host == lost else "stopped")

    ranks = {} if run.queue else run.ranks()
    started = history.started or run.created
    return RunStatus(
        job=run.job,
        state=verdict.state,
        attempt=max(0, history.attempt),
        master=None if run.queue else run.master,
        hosts=tuple(HostStatus(host, "lost" if host == lost else verdict.state) for host in run.procs),
        ranks=tuple(rank_status(rank, host) for host, own in ranks.items() for rank in own),
        cause=cause,
        run=run.run,
        started=started,
        duration=max(0.0, now - started),
        command=run.source.command,
        commit=run.source.commit,
        dirty=run.source.dirty,
    )


def _cause(verdict: Verdict) -> Cause:
    failure = verdict.failure
    if verdict.reason == "lost":
        text = f"{verdict.host} was lost: {verdict.detail}"
        return Cause(verdict.host, None, text, kind="lost", headline=text)
    if verdict.reason == "hang":
        text = f"no rank wrote anything for {verdict.detail}"
        return Cause(None, None, text, kind="hang", headline=text)
    if failure is None:
        return Cause(None, None, verdict.detail, headline=verdict.detail)
    headline = f"{wording.process(failure.source)} on {failure.host} exited with code {failure.code}"
    rank = rank_of(failure.source)
    return Cause(failure.host, rank, failure.error or headline, headline=headline, exit_code=failure.code)
