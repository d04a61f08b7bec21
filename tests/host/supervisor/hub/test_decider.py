"""The hub's logic, on written histories and a fake clock."""

import random

import pytest

from launcher.contract.history import Failure
from launcher.contract.orders import Report
from launcher.contract.plan import Policy, RunPlan
from launcher.contract.status import Endpoint
from launcher.host.supervisor.hub.decider import Decider


class Hub:
    """Every host repeats its last report each half second, unless it is `cut`."""

    def __init__(self, procs=None, **policy):
        self.procs = procs or {"a": 1, "b": 1, "c": 1}
        self.plan = RunPlan("job", "0001-a", self.procs, Endpoint("a", 1), Endpoint("a", 2), "", Policy(**policy), 0.0)
        self.now, self.reports, self.cut = 1000.0, {}, set()
        self.decider = Decider(self.plan, self.now)

    def say(self, hosts, **fields):
        for host in hosts:
            self.reports[host] = self.reports.get(host, Report())._replace(**fields)
        return self.wait(0)

    def wait(self, seconds):
        end = self.now + seconds
        while True:
            for host in self.reports.keys() - self.cut:
                self.decider.hear(host, self.reports[host], self.now)
            self.decider.advance(self.now)
            if self.now >= end:
                return self
            self.now = min(end, self.now + 0.5)

    def running(self, attempt=0):
        self.say(self.procs)
        self.reports = dict.fromkeys(self.procs, Report(attempt, "running", quiet=0.0))
        return self.wait(0)

    def fail(self, host, *, victim=False, ago=0.0):
        rank = str(list(self.procs).index(host))
        return self.say(host, failure=Failure(host, rank, self.now - ago, 1, victim))

    def kill(self, host):
        self.cut.add(host)
        self.decider.closed(host, self.now)
        return self

    def replace(self, host):
        """A new supervisor takes the host's place."""
        assert self.decider.admit(host, self.now)
        self.cut.discard(host)
        self.reports[host] = Report()
        return self.wait(0)

    def replace_the_hub(self):
        self.decider = Decider(self.plan, self.now)
        return self.replace("a")

    @property
    def actions(self):
        return [self.decider.order(host).action for host in self.procs]

    @property
    def order(self):
        return self.decider.order("a")

    @property
    def verdict(self):
        return self.decider.verdict


def test_nothing_starts_until_every_host_has_joined_and_then_the_first_host_leads():
    hub = Hub().say("ab")
    assert hub.actions == ["wait"] * 3
    assert hub.say("c").actions == ["run", "wait", "wait"]
    assert hub.say("a", attempt=0, phase="spawning").actions == ["run", "wait", "wait"]
    assert hub.say("a", phase="running").actions == ["run"] * 3


def test_a_host_that_never_joins_is_lost():
    hub = Hub(peer_timeout=20).say("ab").wait(6)
    assert "still waiting for c to join" in hub.order.notes[0]
    verdict = hub.wait(18).verdict
    assert (verdict.reason, verdict.host) == ("lost", "c")
    assert "did not join" in verdict.detail


def test_a_rank_that_exits_with_0_does_not_stop_the_others():
    hub = Hub().running().say("ab", phase="done", quiet=None).wait(100)
    assert hub.actions == ["run"] * 3
    assert hub.say("c", phase="done").verdict.state == "succeeded"


def test_a_failure_halts_all_at_once_and_the_verdict_waits_until_all_are_gone():
    hub = Hub().running().fail("b")
    assert hub.actions == ["halt"] * 3
    assert hub.say("ab", phase="gone").wait(30).verdict is None
    assert hub.say("c", phase="gone").verdict.failure.host == "b"


def test_a_victim_gives_the_culprit_a_moment_to_show_itself():
    hub = Hub().running().fail("a", victim=True).wait(0.5)
    assert hub.actions == ["run"] * 3
    assert hub.fail("c").say("abc", phase="gone").verdict.failure.host == "c"


def test_a_victim_alone_still_halts_the_job_within_two_seconds():
    assert Hub().running().fail("a", victim=True).wait(2).actions == ["halt"] * 3


def test_the_earlier_failure_is_blamed_even_if_it_is_reported_later():
    hub = Hub().running().fail("a").wait(1).fail("b", ago=5)
    assert hub.say("abc", phase="gone").verdict.failure.host == "b"


def test_restarts_back_off_and_run_out():
    hub, pauses = Hub(max_restarts=7).running(), []
    for attempt in range(7):
        assert hub.fail("b").order.restart
        began = hub.say("abc", phase="gone").now
        assert hub.order.notes == (f"rank 1 on b failed: restart {attempt + 1} of 7",)
        while hub.order.action == "wait":
            hub.wait(0.5)
        pauses.append(hub.now - began)
        assert hub.running(attempt + 1).order.attempt == attempt + 1
    assert pauses == [1, 2, 4, 8, 16, 30, 30]
    assert not hub.fail("b").order.restart
    assert hub.say("abc", phase="gone").verdict.state == "failed"


def test_no_restart_begins_while_a_cut_off_host_may_still_run_the_last_attempt():
    hub = Hub(max_restarts=1).running()
    hub.cut.add("c")
    assert hub.fail("b").say("ab", phase="gone").wait(50).order[:2] == ("halt", 0)
    hub.cut.clear()
    assert hub.say("c", phase="gone").wait(1).order[:2] == ("run", 1)


def test_a_process_that_outlives_sigkill_forbids_a_restart():
    hub = Hub(max_restarts=3).running().fail("b").say("c", survivors=True)
    assert hub.say("abc", phase="gone").verdict.state == "failed"


def test_a_silent_host_is_reported_soon_and_a_short_cut_kills_nothing():
    hub = Hub().running()
    hub.cut.add("b")
    assert "b has gone silent" in hub.wait(6).order.notes[0]
    hub.wait(54).cut.clear()
    assert hub.wait(1).order.notes == ("b answers again",)
    assert (hub.wait(100).actions, hub.order.notes) == (["run"] * 3, ())


def test_a_long_cut_is_a_loss_which_no_restart_follows():
    hub = Hub(max_restarts=5).running()
    hub.cut.add("b")
    assert hub.wait(64).verdict[:3] == ("failed", "lost", "b")


def test_a_closed_connection_is_a_loss_unless_its_host_dials_again():
    hub = Hub().running().kill("b").wait(0.5)
    hub.cut.clear()
    assert hub.wait(10).verdict is None
    assert hub.kill("b").wait(1.5).verdict[:3] == ("failed", "lost", "b")


def test_a_host_may_go_away_once_its_ranks_have_ended_well():
    hub = Hub().running().say("c", phase="done").kill("c").wait(100)
    assert hub.say("ab", phase="done").verdict.state == "succeeded"


def test_a_stop_outweighs_its_own_victims_and_a_pending_restart_but_not_a_final_failure():
    assert Hub().running().fail("a", victim=True).wait(2).say("b", stop=True).verdict.state == "stopped"
    assert Hub(max_restarts=1).running().fail("a").say("b", stop=True).verdict.state == "stopped"
    assert Hub().running().fail("a").say("b", stop=True).verdict.state == "failed"


def test_a_hang_needs_every_rank_silent_and_is_reported_once_until_a_rank_speaks():
    hub = Hub(hang_after=10).running().say("ab", quiet=99.0)
    assert not hub.order.hung
    assert hub.say("c", quiet=10.0).wait(100).order[:5] == ("run", 0, False, 1, True)
    assert not hub.say("c", quiet=0.0).order.hung
    assert hub.say("c", quiet=10.0).order.dump == 2


@pytest.mark.parametrize(("on_hang", "restart"), [("stop", False), ("restart", True)])
def test_on_hang_applies_after_the_stacks_are_taken(on_hang, restart):
    hub = Hub(hang_after=10, on_hang=on_hang, max_restarts=1).running().say("abc", quiet=10.0).wait(2)
    assert hub.order.action == "run"
    assert hub.say("abc", dumped=1).order[:3] == ("halt", 0, restart)


def test_a_job_whose_api_is_healthy_is_idle():
    hub = Hub(hang_after=10, on_hang="stop").running().say("a", api_healthy=True).say("abc", quiet=999.0)
    assert hub.wait(100).order[:5] == ("run", 0, False, 0, False)


def test_a_stalled_start_up_names_the_missing_ranks():
    hub = Hub().running().say("a", reached=(0,)).say("b", waiting=(1,)).say("c", waiting=(2,))
    assert hub.wait(10).order.notes == ()
    assert "ranks 1-2 to reach rank 0" in hub.wait(11).order.notes[0]
    assert hub.say("bc", waiting=()).order.notes == ()


def test_an_elastic_run_goes_on_without_a_host_while_enough_are_left():
    hub = Hub(min_hosts=2).running().kill("c").wait(2)
    assert (hub.actions, hub.order.hosts) == (["run", "run", "finish"], 2)
    assert hub.kill("b").wait(2).verdict[:3] == ("failed", "lost", "b")


def test_an_elastic_run_that_has_finished_does_not_wait_for_a_host_that_is_still_arriving():
    hub = Hub({"desk": 0, "a": 1, "b": 1, "c": 1}, min_hosts=1).running().say(["desk"], phase="done")
    assert hub.say("abc", arriving=True).verdict is None
    assert hub.say("ab", arriving=False).say("a", phase="done").verdict is None
    assert hub.say("b", phase="done").verdict.state == "succeeded"


def test_a_run_of_a_fixed_size_waits_for_every_host():
    assert Hub().running().say("c", arriving=True).say("ab", phase="done").verdict is None


@pytest.mark.parametrize("seed", range(30))
def test_two_attempts_are_never_alive_at_once_whatever_is_delayed(seed):
    rng = random.Random(seed)
    hub = Hub(max_restarts=4, peer_timeout=1000).say("abc")
    while hub.verdict is None:
        hub.cut = {host for host in "abc" if rng.random() < 0.4}
        host = rng.choice("abc")
        report, order = hub.reports[host], hub.decider.order(host)
        if order.action == "run" and report.attempt < order.attempt:
            hub.reports[host] = Report(order.attempt, "running")
        elif order.action == "halt" and rng.random() < 0.3:
            hub.say(host, attempt=order.attempt, phase="gone")
        elif report.phase == "running" and rng.random() < 0.1:
            hub.fail(host, victim=rng.random() < 0.5)
        assert len({report.attempt for report in hub.reports.values() if report.phase == "running"}) <= 1
        hub.wait(rng.random())
    assert hub.order.attempt == 4


WAITING = {"host_wait": 300.0, "join_timeout": 300.0}


def test_hosts_that_start_at_different_times_get_the_join_timeout_and_all_the_absent_are_named():
    hub = Hub(peer_timeout=5, **WAITING).say("a").wait(300)
    assert hub.verdict is None and "the run fails after 5m00s" in hub.order.notes[0]
    assert hub.wait(35).verdict.absent == ("b", "c")


def test_a_second_supervisor_is_turned_away_unless_the_policy_waits_for_hosts():
    hub = Hub(max_restarts=1).running()
    assert not hub.decider.admit("b", hub.now) and hub.wait(5).actions == ["run"] * 3


def test_a_lost_host_costs_one_restart_which_waits_for_its_replacement():
    hub = Hub(max_restarts=1, **WAITING).running().kill("b").wait(2)
    assert hub.order[:3] == ("halt", 0, True)
    assert hub.say("ac", phase="gone").order.notes == ("b was lost: restart 1 of 1",)
    assert hub.wait(200).actions == ["wait"] * 3 and "waiting for b to come back" in hub.order.notes[0]
    assert hub.replace("b").order[:2] == ("run", 1)
    assert hub.running(1).say("abc", phase="done").verdict.state == "succeeded"


def test_a_replacement_that_comes_before_the_loss_is_noticed_halts_the_attempt_too():
    hub = Hub(max_restarts=1, **WAITING).running().replace("b")
    assert hub.actions == ["halt"] * 3
    assert hub.say("abc", attempt=0, phase="gone").wait(1).order[:2] == ("run", 1)


def test_a_host_that_was_only_cut_off_must_end_its_old_ranks_before_the_restart():
    hub = Hub(max_restarts=1, **WAITING).running()
    hub.cut.add("b")
    hub.wait(64).say("ac", phase="gone").wait(10).cut.clear()
    assert hub.wait(10).decider.order("b")[:2] == ("halt", 0) and hub.order.action == "wait"
    assert hub.say("b", phase="gone").order[:2] == ("run", 1)


def test_a_host_that_gave_the_hub_up_just_before_the_link_healed_causes_a_restart():
    hub = Hub(max_restarts=1, **WAITING).running().say("b", phase="gone")
    assert hub.order[:3] == ("halt", 0, True)


def test_a_host_that_stays_away_ends_the_run_after_host_wait():
    hub = Hub(max_restarts=1, **WAITING).running().kill("b").wait(2).say("ac", phase="gone")
    assert hub.wait(295).verdict is None
    verdict = hub.wait(40).verdict
    assert verdict[:3] == ("failed", "lost", "b") and "did not come back within 5m00s" in verdict.detail


def test_a_loss_with_no_restart_left_is_not_waited_for():
    assert Hub(**WAITING).running().kill("b").wait(2).verdict[:3] == ("failed", "lost", "b")
    assert Hub(**WAITING).running().replace("b").verdict[:3] == ("failed", "lost", "b")


def test_a_new_hub_halts_the_attempt_that_it_finds_and_counts_on_from_it():
    hub = Hub(max_restarts=3, **WAITING).running().fail("b").say("abc", phase="gone").wait(2).running(1)
    hub.replace_the_hub()
    assert [hub.decider.order(host)[:2] for host in "bc"] == [("halt", 1)] * 2 and hub.order.action == "wait"
    assert hub.say("bc", phase="gone").order[:2] == ("run", 2)


def test_a_new_hub_grants_no_restart_beyond_the_limit():
    hub = Hub(max_restarts=1, **WAITING).running().fail("b").say("abc", phase="gone").wait(2).running(1)
    assert hub.replace_the_hub().verdict[:3] == ("failed", "lost", "a")


@pytest.mark.parametrize("seed", range(200))
def test_hosts_and_hubs_may_be_replaced_at_any_time_and_the_job_still_ends_with_one_attempt_alive(seed):
    rng = random.Random(seed)
    hub = Hub(max_restarts=50, peer_timeout=4, **WAITING).say("abc")
    for step in range(5000):
        stormy, host = step < 150, rng.choice("abc")
        report, order = hub.reports[host], hub.decider.order(host)
        if rng.random() < 0.1:
            hub.cut = {other for other in "bc" if stormy and rng.random() < 0.3}
        if stormy and rng.random() < 0.04:
            hub.replace_the_hub() if host == "a" else hub.replace(host)
        elif host in hub.cut:
            pass
        elif order.action == "run" and report.attempt < order.attempt:
            assert not report.has_attempt
            hub.reports[host] = Report(order.attempt, "running")
        elif order.action == "halt":
            hub.reports[host] = Report(max(order.attempt, report.attempt), "gone")
        elif report.phase == "running" and not stormy:
            hub.reports[host] = report._replace(phase="done")
        assert len({report.attempt for report in hub.reports.values() if report.has_attempt}) <= 1
        if hub.wait(rng.random()).verdict:
            break
    assert hub.verdict.state == "succeeded"
