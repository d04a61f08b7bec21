"""Playing trials, on several labs at once, since a trial mostly waits."""

import itertools
import queue
import threading
import time
import traceback
from typing import NamedTuple

from tests.campaign.scenarios import Scenario
from tests.campaign.stage import Rig
from tests.campaign.trial import Trial


class Result(NamedTuple):
    scenario: Scenario
    seconds: float
    problem: str | None


def play_all(scenarios, labs, folder, kind=Trial):
    """Yields each trial's result as it comes."""
    waiting, results, numbers = queue.SimpleQueue(), queue.SimpleQueue(), itertools.count()
    for scenario in [*scenarios, *[None] * labs]:
        waiting.put(scenario)

    def work():
        rig = None
        while scenario := waiting.get():
            began, trial, problem = time.monotonic(), None, None
            try:
                rig = rig or Rig(folder / f"lab{next(numbers)}")
                trial = kind(rig, scenario)
                trial.play()
            except Exception:
                problem = traceback.format_exc() + (_evidence(trial.stage) if trial else "")
                rig = rig and rig.close()  # the next trial must not inherit a cut or a stray process
            results.put(Result(scenario, time.monotonic() - began, problem))
        if rig:
            rig.close()

    threads = [threading.Thread(target=work, daemon=True) for _ in range(labs)]
    for thread in threads:
        thread.start()
    for _ in scenarios:
        yield results.get()
    for thread in threads:
        thread.join()


def _evidence(stage):
    parts = []
    for number, command in enumerate(stage.commands):
        said = [line for line in command.stdout.splitlines() if "xxxx" not in line]
        parts += [f"--- command {number}, exit code {command.code}", *said[-30:], command.stderr]
    for host in (1, 2, 3):
        for journal in stage.lab.home(host).glob(f".ddpctl/jobs/{stage.name}/*/runs/*/events.jsonl"):
            parts += [
                f"--- node{host}, run {journal.parent.name}",
                *(x[:400] for x in journal.read_text().splitlines()),
            ]
        for record in stage.lab.home(host).glob(f"ddpctl/{stage.name}/.ddpctl/shared/*/files.json"):
            parts += [f"--- node{host}, its shared files", record.read_text()]
    return "\n".join(parts)
