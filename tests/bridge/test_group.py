"""What a group does when its ranks disagree, leave or fall silent, and with tensors that it must stage."""

import datetime
import threading
import traceback

import pytest

from launcher.contract import victims
from launcher.diagnose.tracebacks import last_exception
from tests.support.needs import need_module
from tests.support.waiting import wait_until

need_module("torch")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

from launcher.bridge import staging  # noqa: E402
from launcher.bridge.island import Island  # noqa: E402
from launcher.bridge.mesh import BridgeError  # noqa: E402

LARGE = 300_000


def summing(size, dtype=torch.float32, op=dist.ReduceOp.SUM):
    return lambda group: group.allreduce([torch.ones(size, dtype=dtype)], op)


def broadcasting(root):
    return lambda group: group.broadcast([torch.ones(LARGE)], root)


def exchanging(expected):
    return lambda group: group.alltoall([torch.ones(size) for size in expected], [torch.ones(2)] * 3)


@pytest.mark.parametrize(
    ("usual", "odd", "calls"),
    [
        (summing(4), lambda group: group.barrier(), ["all_reduce(float32[4], SUM)", "barrier()"]),
        (summing(4), summing(LARGE), ["float32[4]", f"float32[{LARGE}]"]),
        (summing(4), summing(4, torch.int32), ["float32[4]", "int32[4]"]),
        (summing(4), summing(4, op=dist.ReduceOp.MAX), ["SUM", "MAX"]),
        (broadcasting(2), broadcasting(0), ["from 2", "from 0"]),
        (exchanging([2, 2, 2]), exchanging([3, 2, 2]), ["sending float32[2] to 2", "expecting float32[3] from 0"]),
    ],
)
def test_every_rank_is_told_of_both_calls_when_one_calls_something_else(make_ranks, usual, odd, calls):
    ranks = make_ranks()
    groups = ranks.group()
    for error in ranks.each(lambda rank: (odd if rank == 2 else usual)(groups[rank]).wait()):
        assert isinstance(error, BridgeError) and not victims.is_victim(str(error))
        assert all(words in str(error) for words in [*calls, "rank 2 on c called", "collective 1 of the default group"])


def test_a_recv_of_another_size_fails_on_both_ranks(make_ranks):
    ranks = make_ranks("ab")
    sender, receiver = ranks.group()
    works = [sender.send([torch.ones(3)], 1, 0), receiver.recv([torch.ones(4)], 0, 0)]
    for error in ranks.each(lambda rank: works[rank].wait()):
        assert "send(float32[3], to rank 1)" in str(error) and "recv(float32[4], from rank 0)" in str(error)


def test_ranks_that_use_two_groups_in_opposite_orders_are_told_of_both_calls(make_ranks, monkeypatch):
    monkeypatch.setattr(threading, "main_thread", threading.current_thread)
    ranks = make_ranks("ab", peer_timeout=5)
    groups = [ranks.group("one")[0], ranks.group("another")[1]]
    for error in ranks.each(lambda rank: summing(rank + 1)(groups[rank]).wait()):
        assert "rank 0 on a is in all_reduce(float32[1], SUM), collective 1 of one" in str(error)
        assert "rank 1 on b is in all_reduce(float32[2], SUM), collective 1 of another" in str(error)


def test_a_rank_that_leaves_is_named_even_while_another_is_late(make_ranks):
    ranks = make_ranks()
    groups = ranks.group()
    ranks.meshes[2].close()
    for rank in (0, 1):
        with pytest.raises(BridgeError, match="rank 2 on c") as raised:
            summing(4)(groups[rank]).wait()
        assert victims.lost_a_peer(str(raised.value))


@pytest.mark.parametrize("call", [summing(4), lambda group: group.recv([torch.ones(1)], 1, 0)])
def test_the_traceback_of_a_rank_whose_peer_dies_during_a_call_is_a_victims(make_ranks, call):
    ranks = make_ranks("ab")
    work = call(ranks.group()[0])
    wait_until(lambda: ranks.meshes[0].waits, "the call's wait")
    ranks.meshes[1].close()
    with pytest.raises(BridgeError) as raised:
        work.wait()
    assert last_exception("".join(traceback.format_exception(raised.value))).is_victim


def test_a_rank_that_dies_inside_an_islands_own_reduction_is_named_on_every_other(make_ranks):
    class Dying(Island):
        def reduce(self, flat, reduction):
            if self._channel.me != 1:
                return super().reduce(flat, reduction)
            assert self._gloo  # which connects it
            self._backends.clear()
            self._channel.mesh.close()
            raise RuntimeError("dead")

    ranks = make_ranks("aab")
    groups = ranks.group(island=Dying)
    for error in ranks.each(lambda rank: summing(LARGE)(groups[rank]).wait())[::2]:
        assert "rank 1 on a left before the end of all_reduce" in str(error) and victims.is_victim(str(error))


def test_a_rank_can_exit_while_gloo_still_waits_for_a_silent_one(make_ranks):
    thaw = threading.Event()

    class Frozen(Island):
        def reduce(self, flat, reduction):
            if self._channel.me != 1:
                return super().reduce(flat, reduction)
            assert self._gloo
            self._channel.mesh.ended.set()
            thaw.wait()
            raise RuntimeError("thawed")

    groups = make_ranks("aab", peer_timeout=5).group(timeout=1800, island=Frozen)
    works = [summing(LARGE)(group) for group in groups]
    try:
        with pytest.raises(BridgeError, match=r"rank 1 on a .* silent for 5 s"):
            works[0].wait()
        freeing = threading.Thread(target=groups[0]._island._backends.clear, daemon=True)  # as Python's exit does
        freeing.start()
        wait_until(lambda: not freeing.is_alive(), "the end of the island's Gloo")
    finally:
        thaw.set()


def test_nobody_waits_for_a_rank_that_has_destroyed_its_group(make_ranks):
    ours, theirs = make_ranks("ab").group()
    theirs.shutdown()
    with pytest.raises(BridgeError, match="rank 1 on b destroyed its process group before barrier"):
        ours.barrier().wait()


def test_a_silent_rank_is_named_on_every_other(make_ranks):
    ranks = make_ranks(peer_timeout=5)
    groups = ranks.group()
    ranks.meshes[1].ended.set()  # its beats stop, and its connections stay
    for error in ranks.each(lambda rank: summing(LARGE)(groups[rank]).get_future().wait(), (0, 2)):
        assert "rank 1 on b" in str(error) and "silent for 5 s" in str(error) and victims.is_victim(str(error))


def test_a_rank_that_lives_may_be_late_until_the_groups_own_timeout(make_ranks):
    ranks = make_ranks("ab", peer_timeout=5)
    with pytest.raises(BridgeError, match="Timed out waiting 7 s for rank 1 on b in barrier"):
        ranks.group(timeout=7)[0].barrier().wait()


def test_monitored_barrier_names_every_rank_that_is_missing(make_ranks):
    with pytest.raises(BridgeError, match=r"monitoredBarrier.* rank 1 on b, rank 2 on c"):
        make_ranks().group()[0].monitored_barrier(datetime.timedelta(seconds=0.2))


def test_a_staged_bucket_travels_during_the_backward_pass_and_returns_at_its_end(make_ranks, monkeypatch):
    monkeypatch.setattr(staging, "is_usable_in_place", lambda tensor: False)
    ours, theirs = make_ranks("ab").group()
    bucket, other, weight = torch.ones(LARGE), torch.ones(LARGE), torch.ones(1, requires_grad=True)
    futures, during = [], []

    def hook(_):
        futures.append(ours.allreduce([bucket]).get_future())
        theirs.allreduce([other]).wait()
        during.extend([other.unique().item(), bucket.unique().item(), futures[0].done()])

    weight.register_hook(hook)
    (weight * 2).backward()
    assert during == [2, 1, False]
    assert futures[0].done() and futures[0].value()[0] is bucket and bucket.unique().item() == 2


def test_an_island_that_reduces_on_its_devices_is_counted_once(make_ranks, monkeypatch):
    class OnDevices(Island):
        """Gloo stands in for NCCL."""

        _device_backend = property(lambda self: self._gloo)

        def reduces_on_device(self, tensor, reduction):
            return len(self.members) > 1

    monkeypatch.setattr(staging, "is_usable_in_place", lambda tensor: False)
    ranks = make_ranks("aab")
    groups, tensors = ranks.group(island=OnDevices), [torch.full([LARGE], 3.0**rank * 3) for rank in range(3)]
    assert ranks.each(lambda rank: groups[rank].allreduce([tensors[rank]], dist.ReduceOp.AVG).wait()) == [True] * 3
    assert [tensor.unique().item() for tensor in tensors] == [13] * 3


def test_premultiplied_sums_and_parts_of_unequal_sizes_work_as_in_nccl(make_ranks):
    ranks = make_ranks("ab")
    groups = ranks.group()

    def both(rank):
        groups[rank].allreduce([total := torch.ones(2)], dist._make_nccl_premul_sum(0.25)).wait()
        parts = [torch.zeros(1), torch.zeros(LARGE)]
        groups[rank].allgather([parts], [torch.full_like(parts[rank], rank + 1)]).wait()
        return total.tolist(), [part.unique().item() for part in parts]

    assert ranks.each(both) == [([0.5, 0.5], [1, 2])] * 2
