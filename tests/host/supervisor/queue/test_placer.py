import pytest

from launcher.contract.queue import Candidate, Request, Ticket
from launcher.host.supervisor.queue.messages import Offer
from launcher.host.supervisor.queue.placer import JOIN_WAIT, NO_WAIT_LIMIT, SPLIT_WAIT, Placer, fewest_hosts
from launcher.host.supervisor.queue.placing import fill


def placer_for(gpus, wait=True, **free):
    placer = Placer(Request(Ticket(1, 0, "r"), gpus, wait, {name: Candidate(name, 2, 2) for name in free}), 60, 0)
    for name, count in free.items():
        placer.hear(name, Offer(count), 0)
    placer.advance(0)
    return placer


@pytest.mark.parametrize(
    ("wanted", "shares"),
    [(1, {"a": 1}), (2, {"c": 2}), (3, {"b": 3}), (5, {"a": 1, "b": 4}), (6, {"b": 4, "c": 2}), (8, None)],
)
def test_a_run_takes_the_fewest_hosts_and_leaves_the_largest_gaps(wanted, shares):
    assert fewest_hosts({"a": 1, "b": 4, "c": 2, "d": 0}, wanted) == shares


def test_a_run_is_split_only_if_no_single_host_comes_free_within_a_moment():
    split, whole = placer_for(2, a=1, b=1, c=0), placer_for(2, a=1, b=1, c=0)
    assert split.call("a").booking is None

    whole.hear("c", Offer(2), SPLIT_WAIT)
    for placer in (split, whole):
        placer.advance(SPLIT_WAIT)

    assert (split.call("a").booking.shares, whole.call("c").booking.shares) == ({"a": 1, "b": 1}, {"c": 2})


def test_a_refusal_takes_the_booking_back_from_the_other_hosts():
    placer = placer_for(4, a=2, b=2)
    placer.hear("a", Offer(0, 0, "held"), 0)
    placer.hear("b", Offer(0, 0, "refused"), 0)
    placer.advance(0)
    assert placer.call("a").booking is None and placer.call("a").queued


def test_without_wait_a_run_that_lost_the_race_gives_up():
    placer = placer_for(1, wait=False, a=0)
    placer.advance(JOIN_WAIT + NO_WAIT_LIMIT + 1)
    assert placer.call("a").verdict.reason == "queue"


@pytest.mark.parametrize(("gpus", "lost"), [(2, None), (3, "b")])
def test_a_silent_host_ends_a_queued_run_only_if_the_rest_are_too_small(gpus, lost):
    placer = placer_for(gpus, a=0, b=0)
    placer.hear("a", Offer(), 61)
    placer.advance(61)
    assert (placer.verdict and placer.verdict.host) == lost


def test_a_value_is_not_filled_in_again():
    assert fill("{a}-{b}-{c}", {"a": "{b}", "b": r"\1"}) == r"{b}-\1-{c}"
