import pytest

from launcher.contract.groups import Collective, GroupCall
from launcher.host.supervisor.hub.groups import find_leaver, find_trouble


def call(source, rank=None, world=2, address="10.0.0.1", port=29501, **more):
    rank = source if rank is None else rank
    at_master = (address, port) == ("10.0.0.1", 29501)
    known = {"source": str(source), "host": f"node{source}", "machine": f"m{source}", "at_master": at_master}
    as_launched = at_master and (rank, world) == (source, 2)
    return GroupCall(1, rank, world, address, port, place="t.py:3", as_launched=as_launched, **{**known, **more})


def trouble(*calls, formed=False):
    return find_trouble(calls, 2, formed=formed)


@pytest.mark.parametrize(
    ("calls", "summary"),
    [
        ([call(0, address="localhost"), call(1, address="localhost")], "node1 looks for rank 0 at localhost"),
        ([call(n // 2, n, 4, "127.0.0.1", is_child=True) for n in range(4)], "node1 looks for rank 0 at 127.0.0.1"),
        ([call(0, port=1), call(1, port=2)], "different ports"),
        ([call(0), call(1, rank=0)], "call themselves rank 0"),
        ([call(0), call(1, world=3)], "disagree on the world size"),
        ([call(0, world=8), call(1, world=8)], "waits for 8 ranks, but the job has 2"),
        ([call(n, 0, 1, joined=True) for n in (0, 1)], "2 processes are each rank 0"),
        ([call(n // 2, n % 2, 2, "localhost", joined=True) for n in range(4)], "2 processes are each rank 0"),
    ],
)
def test_a_group_that_is_certainly_wrong_is_named_with_its_line(calls, summary):
    found = trouble(*calls)
    assert found.certain and summary in found.summary and all(place.endswith("t.py:3") for place in found.places)


@pytest.mark.parametrize(
    "calls",
    [
        [call(0), call(1)],
        [call(0, port=5)],  # the other is still loading its data
        [call(n, port=5, joined=True) for n in (0, 1)],
        [call(n // 2, n, 4, joined=True, is_child=True) for n in range(4)],
        [call(0, 0, 1, "localhost", joined=True)],
        [*(call(n, joined=True) for n in (0, 1)), *(call(n, 0, 1, "localhost", joined=True) for n in (0, 1))],
    ],
)
def test_a_job_that_can_work_is_left_alone(calls):
    assert trouble(*calls) is None


@pytest.mark.parametrize(
    "calls",
    [
        [call(n, address="10.9.9.9") for n in (0, 1)],
        [call(n, address="localhost", machine="one") for n in (0, 1)],
        [call(n, n * 2, 4, is_child=True) for n in (0, 1)],
        [call(n, 0, 1, "127.0.0.1", joined=True, by_library=True) for n in (0, 1)],
    ],
)
def test_what_may_be_meant_is_only_reported(calls):
    assert trouble(*calls).certain is False


@pytest.mark.parametrize(
    ("other", "summary"),
    [
        (Collective("0", 7, "barrier", 0), "the ranks called all_reduce and barrier at the same step"),
        (Collective("0", 7, "all_reduce", 9), "the ranks called all_reduce with different sizes"),
        (Collective("0", 7, "all_reduce", 6), None),
        (Collective("0", 8, "barrier", 0), None),
        (Collective("1", 7, "barrier", 0), None),
    ],
)
def test_collectives_differ_only_at_the_same_step_of_the_same_group(other, summary):
    first = call(0, joined=True, waiting=(Collective("0", 7, "all_reduce", 6),))
    found = trouble(first, call(1, joined=True, waiting=(other,)), formed=True)
    assert (found and found.summary) == summary


def stuck(rank, group="0", number=5, size=3):
    waiting = (Collective(group, number, "all_reduce", size),)
    return call(rank, joined=True, waiting=waiting, waiting_at="t.py:9")._replace(as_launched=True)


def test_a_rank_that_left_is_named_once_all_others_wait_in_one_collective():
    found = find_leaver([stuck(0), stuck(2)], {1: "node1"}, 3)
    assert (found.rank, found.host, found.certain) == (1, "node1", True)
    assert "exited with code 0" in found.headline and found.places[0].endswith("all_reduce of 3 elements at t.py:9")
    assert not find_leaver([stuck(0, size=10**9), stuck(2, size=10**9)], {1: "node1"}, 3).certain


@pytest.mark.parametrize(
    ("calls", "left"),
    [
        ([stuck(0), stuck(1), stuck(2)], {}),
        ([stuck(0)], {1: "node1"}),
        ([stuck(0), stuck(1)], {1: "node1"}),
        ([stuck(0, "1"), stuck(2, "1")], {1: "node1"}),
        ([stuck(0), stuck(2, number=4)], {1: "node1"}),
        ([], dict.fromkeys(range(3), "node")),
    ],
    ids=["none left", "one still works", "its last report is old", "a subgroup", "one is behind", "all are done"],
)
def test_a_rank_that_has_merely_finished_first_is_not_blamed(calls, left):
    assert find_leaver(calls, left, 3) is None
