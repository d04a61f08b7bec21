"""Trials of a job with a shared path: a fault strikes during a save, a copy or a restart, and the host comes back."""

import json
import random
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.campaign import invariants, saving_job
from tests.campaign.stage import Stage
from tests.support.waiting import wait_until

FAULTS = ("rank-killed", "supervisor-killed", "reboot", "replaced", "long-cut")
MOMENTS = {"save": 1.5, "copy": 3.0, "restart": 3.0}  # and about how many seconds each lasts
STYLES = ("file", "numbered-file", "shards", "numbered-shards")
# The three counts have no common factor, so this is every combination, and a few seeds in a row already differ in all.
CASES = [(FAULTS[n % 5], list(MOMENTS)[n % 3], STYLES[n % 4]) for n in range(60)]
SETTINGS = 'shared = ["ckpt/"]\non_lost_host = "wait"\nmax_restarts = 9\nstop_grace = 2\npeer_timeout = {}\n'


@dataclass(frozen=True)
class Scenario:
    seed: int
    fault: str
    moment: str
    style: str
    host: int
    delay: float  # as a share of the moment's length
    attached: bool  # else the controller is gone at the fault, and `wait` comes later
    crashing: int  # the host whose rank causes the restart, if that is the moment
    gloo = False

    def __str__(self):
        return f"seed {self.seed}: {self.fault} at {self.moment}, node{self.host}, {self.style}"


def scenario(seed):
    """Consecutive seeds go through every case."""
    rng = random.Random(seed)
    host, delay, attached = rng.choice([1, 1, 2, 3]), rng.random(), rng.random() < 0.5
    return Scenario(seed, *CASES[seed % len(CASES)], host, delay, attached, rng.choice([1, 2, 3]))


class Trial:
    def __init__(self, rig, scenario):
        self.scenario = s = scenario
        # Longer than a trial waits, so that it fails if a copy is stuck until that timeout.
        settings, job = SETTINGS.format(4 if s.fault == "long-cut" else 600), Path(saving_job.__file__)
        self.stage = Stage(rig, f"saving{s.seed}", (1, 1, 1), settings, {"style": s.style}, job=job)

    def play(self):
        s, stage = self.scenario, self.stage
        controller = stage.ddpctl("run")
        wait_until(lambda: len(self._resumed().get(0, ())) == 3, "the ranks", 120, 0.2)
        stage.cue("save.1", 0)
        wait_until(lambda: len(self._holders(1)) == 3, "the first checkpoint to be copied", 120, 0.3)
        if not s.attached:
            controller.kill()
        self._limit_links("add", "tbf rate 24mbit burst 32k latency 500ms")  # so that a copy lasts long enough
        self._reach_the_moment()
        # A host that did not write it, and keeps its disk.
        newest = 2 if self._holders(2) - {1, s.host if s.fault == "replaced" else None} else 1
        begun = max(self._resumed())
        getattr(self, f"_{s.fault.replace('-', '_')}")()
        self._limit_links("del", "")
        controller = controller if s.attached else stage.ddpctl("wait")
        wait_until(lambda: controller.code is not None or self._has_restarted_since(begun), "the restart", 120, 0.2)
        stage.cue("finish")

        assert controller.wait() == 0, controller.stderr
        resumed = self._resumed()
        assert max(resumed) > 0, resumed
        for attempt in resumed.keys() - {0}:
            allowed = {newest if attempt > begun else 1, 2}
            assert len(set(resumed[attempt])) == 1 and resumed[attempt][0] in allowed, (newest, resumed)
        assert self._holders(resumed[max(resumed)][0]) == {1, 2, 3}
        invariants.check_nothing_is_left(stage)
        invariants.check_the_secret_is_kept(stage)
        for host in (1, 2, 3):
            shutil.rmtree(self._workdir(host))
            shutil.rmtree(stage.state_on(host))

    def _reach_the_moment(self):
        s, stage = self.scenario, self.stage
        stage.cue("save.2", MOMENTS["save"] if s.moment == "save" else 0)
        mark, count = ("2.0.half", 1) if s.moment == "save" else ("2.*.saved", 3)
        wait_until(lambda: len(list(stage.cues.glob(mark))) == count, "the save")
        if s.moment == "restart":
            self._kill(s.crashing, "job.py")
        time.sleep(s.delay * MOMENTS[s.moment])

    def _rank_killed(self):
        wait_until(lambda: self._kill(self.scenario.host, "job.py") or self.scenario.moment == "restart", "a rank")

    def _supervisor_killed(self):
        self._kill(self.scenario.host, "launcher.host.supervisor.main")

    def _reboot(self, script="true"):
        lab, host = self.stage.lab, self.scenario.host
        lab.cut(host)
        lab.reboot(host)
        self.stage.cluster.on(host, script)
        lab.heal(host)

    def _replaced(self):
        self._reboot("rm -rf .ddpctl ddpctl")

    def _long_cut(self):
        stage, host = self.stage, self.scenario.host
        stage.lab.cut(host)
        time.sleep(9)  # longer than peer_timeout and its slack
        wait_until(
            lambda: not any(self._processes(each, "job.py") for each in (1, 2, 3)), "both sides to halt", 90, 0.5
        )
        stage.lab.heal(host)

    def _has_restarted_since(self, begun):
        # A rank that is killed between two attempts may be gone already, which costs no further restart.
        first = 1 if (self.scenario.fault, self.scenario.moment) == ("rank-killed", "restart") else begun + 1
        return any(attempt >= first and len(steps) == 3 for attempt, steps in self._resumed().items())

    def _processes(self, host, word):
        return [process for process in self.stage.cluster.processes(host) if word in process.command]

    def _kill(self, host, word):
        found = self._processes(host, word)
        for process in found:
            process.kill()
        return found

    def _limit_links(self, action, how):
        for host in (1, 2, 3):
            argv = self.stage.lab.command_on(host, "tc", "qdisc", action, "dev", "eth0", "root", *how.split())
            subprocess.run(argv, check=True)

    def _holders(self, step):
        return {host for host in (1, 2, 3) if saving_job.is_whole(self._workdir(host), self.scenario.style, step)}

    def _workdir(self, host):
        return self.stage.lab.home(host) / "ddpctl" / self.stage.name

    def _resumed(self):
        """What each rank found, by attempt."""
        found = {}
        for path in self.stage.cues.glob("*.resumed"):
            found.setdefault(int(path.name.partition(".")[0]), []).append(json.loads(path.read_text()))
        return found
