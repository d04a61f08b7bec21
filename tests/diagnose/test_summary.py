"""On written journals."""

import pytest

from launcher.cli.outcome import outcome
from launcher.contract.errors import Finding, Unreachable
from launcher.contract.facts import Process
from launcher.contract.history import (
    VANISHED,
    Attempted,
    Condition,
    Ended,
    Exited,
    Failure,
    Halting,
    Reached,
    Spawned,
    Verdict,
    View,
    fold,
)
from launcher.contract.plan import Policy, RunPlan
from launcher.contract.status import Endpoint
from launcher.diagnose.summary import is_up, summarise

PLAN = RunPlan("job", "0001-a", {"a": 1, "b": 1, "c": 1}, Endpoint("a", 1), Endpoint("a", 2), "", Policy(), 90.0)
GONE = Unreachable(Finding("it stopped answering"))
BAD = 'Traceback (most recent call last):\n  File "train.py", line 88, in step\nValueError: batch has 0 rows\n'
HURT = BAD.replace("ValueError: batch has 0 rows", "RuntimeError: Connection closed by peer")


def view(rank, *entries, alive=None, plan=PLAN, now=101.0):
    history = fold([Attempted(100.0, 0), Spawned(100.0, str(rank), Process(40 + rank, "")), *entries])
    return View(plan, history, not history.ended if alive is None else alive, now)


def stopped(rank, verdict, **options):
    return view(rank, Exited(120.0, str(rank), 143, "SIGTERM", True), Ended(121.0, verdict), **options)


def lost(host, detail="it was silent"):
    return Verdict("failed", "lost", host, detail, 110.0)


def status(a, b, c):
    return summarise("job", {"a": a, "b": b, "c": c})


def test_a_job_that_never_ran_has_the_state_none():
    assert status(None, None, None).state == "none"


def test_a_job_is_up_when_all_have_reached_rank_0_or_have_lived_ten_seconds():
    reached = [view(rank, Reached(100.5, str(rank))) for rank in range(3)]
    assert is_up(status(*reached))
    assert not is_up(status(*reached[:2], view(2)))
    assert not is_up(status(*reached[:2], GONE))
    assert is_up(status(*(view(rank, now=110.0) for rank in range(3))))


def test_a_job_with_an_api_is_up_only_when_that_is_healthy():
    views = [view(rank, plan=PLAN._replace(has_api=True), now=200.0) for rank in range(3)]
    assert not is_up(status(*views))
    assert is_up(status(view(0, Condition(150.0, api_healthy=True), plan=views[0].plan), *views[1:]))


@pytest.mark.parametrize(("reason", "state"), [("restart", "restarting"), ("failed", "stopping")])
def test_one_halting_host_sets_the_state_of_the_run(reason, state):
    assert status(view(0), view(1, Halting(105.0, reason)), view(2)).state == state


def test_an_unreachable_host_does_not_make_a_running_job_fail():
    found = status(view(0), GONE, view(2))
    assert (found.state, found.hosts[1].state, found.ranks[1].state) == ("running", "unreachable", "unreachable")


def test_a_failure_ends_with_its_cause_and_its_victims_fold_into_one_line():
    end = Ended(352.0, Verdict("failed", "rank"))
    found = status(*(view(r, Exited(350.0 + r, str(r), 1, stderr=BAD if r == 2 else HURT), end) for r in range(3)))
    assert [text for text, _ in outcome(found)] == [
        "job failed after 4m12s: rank 2 on c exited with code 1",
        '  File "train.py", line 88, in step',
        "  ValueError: batch has 0 rows",
        "ranks 0-1 then lost their connection to it. Full log: ddpctl logs --rank 2",
    ]


def test_a_culprit_whose_host_cannot_be_reached_is_still_named():
    verdict = Verdict("failed", "rank", failure=Failure("b", "1", 110.0, 9, False))
    found = status(stopped(0, verdict), GONE, stopped(2, verdict))
    assert (found.cause.host, found.cause.rank, found.exit_code) == ("b", 1, 9)


@pytest.mark.parametrize(
    ("views", "host", "detail"),
    [
        ((stopped(0, lost("b", VANISHED)), view(1, alive=False), stopped(2, lost("b"))), "b", "killed"),
        ((view(0, alive=False), stopped(1, lost("a", VANISHED)), stopped(2, lost("a"))), "a", "killed"),
        ((stopped(0, lost("b")), stopped(1, lost("a")), stopped(2, lost("b"))), "b", "silent"),
        ((stopped(0, lost("b", VANISHED)), stopped(1, lost("a")), stopped(2, lost("b"))), "b", "silent"),
        ((stopped(0, lost("b")), stopped(1, lost("a")), stopped(2, lost("a"))), "a", "silent"),
        ((GONE, stopped(1, lost("a")), stopped(2, lost("a"))), "a", "silent"),
        ((stopped(0, lost("c", VANISHED)), GONE, stopped(2, lost("c", "got SIGTERM"))), "c", "SIGTERM"),
    ],
)
def test_the_lost_host_is_named_whichever_side_of_it_the_hub_was_on(views, host, detail):
    found = status(*views)
    assert (found.state, found.cause.kind, found.cause.host) == ("failed", "lost", host)
    assert detail in found.cause.summary


@pytest.mark.parametrize(("restarts", "time", "kind"), [(0, 105.0, "rank"), (0, 115.0, "lost"), (1, 105.0, "lost")])
def test_a_rank_outweighs_a_lost_host_only_if_its_failure_had_already_doomed_the_run(restarts, time, kind):
    plan = PLAN._replace(policy=Policy(max_restarts=restarts))
    failed = view(0, Exited(time, "0", 1, stderr=BAD), Ended(121.0, lost("b")), plan=plan)
    assert status(failed, GONE, stopped(2, lost("b"), plan=plan)).cause.kind == kind


def test_a_stop_on_one_side_of_a_cut_is_a_stop():
    assert status(stopped(0, lost("b")), stopped(1, Verdict("stopped")), stopped(2, lost("b"))).state == "stopped"
