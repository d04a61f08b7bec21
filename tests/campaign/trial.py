"""One trial: launch the job, wait for the moment, strike, and check what ddpctl made of it."""

import json
import re
import time

from tests.campaign import invariants
from tests.campaign.scenarios import BEFORE_RANKS, RANK_FAULTS
from tests.campaign.stage import Stage
from tests.support.waiting import wait_until

_STARTING = re.compile(r"starting \w+ \(run (\d+)\)")
MOMENT_SECONDS = {"sync": 0.4, "launch": 0.15, "start-up": 0.4, "running": 1.0, "restart": 2.5, "stop": 0.5}
# What `run` exits with, and what the cause must say.
CAUSES = {
    "raise": (1, "ValueError: planted in rank {rank} with ***"),
    "linger": (1, "ValueError: planted in rank {rank} with ***"),
    "exit": (7, "exited with code 7"),
    "leave": (1, "it left early"),
    "segfault": (139, "killed by SIGSEGV"),
    "kill": (137, "killed by SIGKILL"),
    "hang": (1, "no rank wrote anything"),
}


class Trial:
    def __init__(self, rig, scenario):
        self.scenario = s = scenario
        self.attempt = int(s.moment == "restart")  # the one that the job is in when the fault has struck
        self.spare = s.recovers and s.fault in RANK_FAULTS and s.moment != "stop"
        # Only a trial that waits for the timeout has a short one, which a starved machine might trip by itself.
        waits = s.fault in ("long-cut", "reboot") or (s.moment == "launch" and s.fault.endswith("killed"))
        self.peer_timeout = 4 if waits else 8 if s.fault == "short-cut" else 60
        # The bridge's streams recover at TCP's pace, which can take as long again as the cut did.
        limit = self.peer_timeout * (3 if s.bridge and s.fault == "short-cut" else 1)
        settings = 'collectives = "bridge"\n' * s.bridge
        settings += f"peer_timeout = {limit}\nstop_grace = 2\nmax_restarts = {self.attempt + self.spare}\n"
        settings += f'hang_after = 4\non_hang = "{"restart" if self.spare else "stop"}"\n' * (s.fault == "hang")
        settings += '[logs]\nmax_size = "40kB"\n' * (s.fault == "log-cap")
        job = {
            "gloo": s.gloo,
            "lines_per_step": 60 if s.fault in ("log-cap", "disk-full") else 2,
            "slow_exit": 1 if s.moment == "stop" else 0,
        }
        self.stage = Stage(rig, f"trial{s.seed}", s.procs, settings, job, 700_000 * (s.moment == "sync"))
        self.run = self.stop = None

    def play(self):
        s, stage = self.scenario, self.stage
        self._reach_the_moment()
        if s.fault in RANK_FAULTS:
            self._rank_fails()
        else:
            getattr(self, f"_{s.fault.replace('-', '_')}")()
        if s.moment == "sync":
            stage.throttle_controller(False)
        invariants.check_nothing_is_left(stage)
        invariants.check_attempts_never_overlapped(stage)
        invariants.check_the_secret_is_kept(stage)

    def _reach_the_moment(self):
        s, stage = self.scenario, self.stage
        if s.fault == "disk-full":
            stage.give_a_small_disk(s.host)
        if s.moment == "sync":
            stage.throttle_controller(True)
        if s.moment != "start-up":
            stage.cue("go")
        if s.fault in RANK_FAULTS and s.moment in ("restart", "stop"):
            early = s.delay < 0.5 and "start-up" in RANK_FAULTS[s.fault]
            self._order(s.fault, "terminated" if s.moment == "stop" else "started" if early else "running")
        self.run = stage.ddpctl("run")
        if s.moment == "sync" and s.fault == "two-controllers":
            return  # the rival starts at once
        if s.moment == "sync":
            wait_until(stage.path_on(s.host, f"ddpctl/{stage.name}/.ddpctl").exists, "the sync", interval=0.01)
        elif s.moment == "launch":
            journals = f"node{s.host}/runs/*/events.jsonl"
            wait_until(lambda: any(p.stat().st_size for p in stage.state_on(s.host).glob(journals)), interval=0.01)
        else:
            stage.await_ranks("started" if s.moment == "start-up" else "running")
        if s.moment == "restart":
            stage.cue(f"order.0.{s.seed % stage.world}", {"kind": "raise", "stage": "running"})
            wait_until(lambda: len(stage.living()) < stage.world or any(stage.cues.glob("*.1.*.lock")), "the halt")
        elif s.moment == "stop":
            self.stop = stage.ddpctl("stop")
            stage.await_ranks("terminated", count=1)  # the others may die of its end before their own SIGTERM
        time.sleep(s.delay * MOMENT_SECONDS[s.moment])

    # The faults

    def _rank_fails(self):
        s = self.scenario
        if s.moment == "stop":
            return self._expect_stopped()
        if s.moment != "restart":
            self._order(s.fault, "started" if s.moment == "start-up" else "running")
        self.stage.cue("go")
        if not self.spare:
            return self._expect_culprit(s.fault)
        self.attempt += 1
        self._expect_to_go_on()

    def _supervisor_killed(self):
        for process in self.stage.supervisors(self.scenario.host):
            process.kill()
        self._expect_lost()

    _hub_killed = _supervisor_killed

    def _reboot(self):
        lab, host = self.stage.lab, self.scenario.host
        lab.cut(host)  # first, because a machine that loses power closes no connection
        lab.reboot(host)
        time.sleep(self.scenario.length * 2)
        lab.heal(host)
        self._expect_lost()

    def _long_cut(self):
        s, stage = self.scenario, self.stage
        stage.lab.cut(s.host)
        stage.cue("go")
        if s.moment in BEFORE_RANKS or s.length < 0.3:
            self.run.wait()
        wait_until(lambda: not stage.supervisors(), "both sides to end the job", 90, 0.3)
        assert not stage.living(), f"the cut left {stage.living()} alive"
        stage.lab.heal(s.host)
        self._expect_lost()

    def _short_cut(self):
        # A cut during the launch also delays the launch itself, which the hub waits for.
        longest = 3 if self.scenario.moment in BEFORE_RANKS else self.peer_timeout - 1
        self._cut(self.scenario.host, self.scenario.length * longest)

    def _controller_cut(self):
        self._cut(0, self.scenario.length * 14)

    def _cut(self, member, seconds):
        self.stage.lab.cut(member)
        self.stage.cue("go")
        time.sleep(seconds)
        self.stage.lab.heal(member)
        if self.scenario.moment in BEFORE_RANKS and seconds > 3:  # a launch gives up on hosts that are silent
            wait_until(lambda: self.run.code is not None or self.run.stdout, "the launch to end either way", 120)
            if self.run.code is not None:
                assert self.run.code == 3 and "node" in self.run.stderr, self.run.stderr
                return self._expect_a_fresh_run_to_work("--replace")
        self._expect_to_go_on()

    def _controller_killed(self):
        stage = self.stage
        for command in (self.run, self.stop):
            if command:
                command.kill()
        self.run = self.stop = None
        if self.scenario.moment in BEFORE_RANKS:
            # The job is now whole, or nowhere, or waits in vain for the hosts that were not launched.
            return self._expect_a_fresh_run_to_work("--replace")
        stage.cue("go")
        self._expect_to_go_on()

    def _disk_full(self):
        s, stage = self.scenario, self.stage
        stage.fill_disk(s.host)
        stage.cue("go")
        if s.moment in BEFORE_RANKS:
            wait_until(lambda: self.run.code is not None or any(stage.cues.glob("*.running")), "the launch")
            if self.run.code is not None:
                assert "disk is full" in self.run.stderr, self.run.stderr
                stage.free_disk(s.host)
                return self._expect_refused()
        if s.moment != "stop":
            self._let_ranks_write(300)
            if s.recovers:
                stage.free_disk(s.host)
                self._let_ranks_write(120)
        dropped = self._expect_to_go_on()
        assert dropped or s.moment == "stop", "the disk was full, and yet no line was dropped"

    def _log_cap(self):
        self._let_ranks_write(600)
        assert self._expect_to_go_on(), "the logs outgrew their cap, and yet no line was dropped"
        for number, procs in enumerate(self.scenario.procs, 1):
            sizes = [path.stat().st_size for path in self.stage.state_on(number).glob("*/runs/*/logs/[0-9]*")]
            assert sum(sizes) <= procs * 41_000, sizes

    def _two_controllers(self):
        s, stage = self.scenario, self.stage
        if s.moment == "stop" or (s.recovers and s.moment not in BEFORE_RANKS):
            first = self.run
            stage.cue("go")
            self._expect_a_fresh_run_to_work("--replace")
            assert first.wait() == 1 and "was stopped" in first.stderr, first.stderr
            return
        both = [self.run, stage.ddpctl("run")]
        (loser,) = wait_until(lambda: [command for command in both if command.code is not None], "one to give way")
        assert loser.code == 3 and ("already running" in loser.stderr or "another ddpctl" in loser.stderr), loser.stderr
        self.run = both[loser is both[0]]
        stage.cue("go")
        self._expect_to_go_on()

    # What is to come of them

    def _expect_to_go_on(self):
        s, stage = self.scenario, self.stage
        if s.moment == "stop":
            return self._expect_stopped()
        stage.await_ranks("running", self.attempt)
        if not s.ends_well and s.fault not in RANK_FAULTS:
            self._order("raise", "running")
            return self._expect_culprit("raise")
        stage.cue(f"finish.{self.attempt}")
        status, dropped = self._outcome(0, exact=self.attempt == 0 and not self.scenario.gloo)
        assert (status["state"], status["attempt"]) == ("succeeded", self.attempt), status
        return dropped

    def _expect_culprit(self, kind):
        s = self.scenario
        code, summary = CAUSES[kind]
        status, dropped = self._outcome(code)
        cause, host = status["cause"], s.host_of(s.rank)
        assert (status["state"], status["attempt"]) == ("failed", self.attempt), status
        assert (cause["host"], cause["rank"]) == (host, s.rank), cause
        assert summary.format(rank=s.rank) in cause["summary"], cause
        assert not self.run or f"rank {s.rank} on {host} " in self.run.stderr, self.run.stderr
        return dropped

    def _expect_stopped(self, cut_short=()):
        s = self.scenario
        if self.stop and self.stop.wait() != 0:
            assert s.fault in ("long-cut", "reboot", "short-cut", "controller-cut"), self.stop.stderr
            named = "node" if s.fault == "controller-cut" else f"node{s.host}"
            assert self.stop.code == 3 and named in self.stop.stderr, self.stop.stderr
        elif self.stop:
            assert not self.stage.living(), f"stop left {self.stage.living()} alive"
        status, dropped = self._outcome(1, cut_short=cut_short)
        assert (status["state"], status["cause"]) == ("stopped", None), status
        return dropped

    def _expect_lost(self):
        s, stage = self.scenario, self.stage
        host = f"node{s.host}"
        stage.cue("go")
        unheard = [rank for rank in range(stage.world) if s.host_of(rank) == host and s.fault != "long-cut"]
        if s.moment == "stop":
            self._expect_stopped(unheard)
        elif self.run.wait() == 3 and s.moment in BEFORE_RANKS:
            self._expect_refused()
        else:
            status, _ = self._outcome(1, cut_short=unheard, leftovers=True)
            assert status["state"] == "failed", status
            assert (status["cause"]["kind"], status["cause"]["host"]) == ("lost", host), status["cause"]
            assert f"{host} was lost" in self.run.stderr, self.run.stderr
            self._expect_a_fresh_run_to_work()

    def _expect_refused(self):
        assert self.run.code == 3 and f"node{self.scenario.host}" in self.run.stderr, self.run.stderr
        self._expect_a_fresh_run_to_work("--replace")

    def _expect_a_fresh_run_to_work(self, *flags):
        stage = self.stage
        for path in stage.cues.glob("order.*"):
            path.unlink()

        def launched():
            self.run = stage.ddpctl("run", *flags)
            wait_until(lambda: self.run.code is not None or _STARTING.search(self.run.stderr), "the launch", 120)
            return "another ddpctl" not in self.run.stderr  # a claim outlives a controller that was cut off

        wait_until(launched, "a claim to lapse", 90, interval=3)
        started = _STARTING.search(self.run.stderr)
        assert started, self.run.stderr
        stage.cue("finish.0")
        assert self.run.wait() == 0, self.run.stderr
        written = stage.written(f"{int(started[1]):04}-*")
        assert len(written) == stage.world, written
        invariants.check_log(self.run.stdout, written, exact=True)

    def _outcome(self, code, *, exact=False, cut_short=(), leftovers=False):
        """Wait for the run's end, and check its logs, both as streamed and as kept."""
        s, stage = self.scenario, self.stage
        if self.run:
            assert self.run.wait() == code, f"run exited with {self.run.code}, not {code}"
            gave_up = "could not be fetched" in self.run.stderr
            assert not gave_up or s.fault in ("long-cut", "reboot") or s.moment == "stop", self.run.stderr
            assert leftovers or gave_up or cut_short or not stage.living(), f"run left {stage.living()} alive"
        wait_until(lambda: not stage.supervisors(), "the supervisors to end", 90, 0.1)
        report = stage.ddpctl("report")
        assert report.wait() == 0, report.stderr
        status, log = json.loads(report.stdout).values()
        written = stage.written(status["run"])
        options = {"may_drop": s.fault in ("disk-full", "log-cap"), "exact": exact}
        dropped = invariants.check_log(log, written, cut_short=cut_short, **options)
        if self.run:
            unfetched = range(stage.world) if gave_up else cut_short
            invariants.check_log(self.run.stdout, written, cut_short=unfetched, **options)
        return status, dropped

    def _order(self, kind, stage):
        self.stage.cue(f"order.{self.attempt}.{self.scenario.rank}", {"kind": kind, "stage": stage})

    def _let_ranks_write(self, lines):
        stage = self.stage
        stage.await_ranks("running", self.attempt)
        target = max(count for (attempt, _), count in stage.written("*").items() if attempt == self.attempt) + lines
        wait_until(lambda: min(n for (a, _), n in stage.written("*").items() if a == self.attempt) >= target, "lines")
