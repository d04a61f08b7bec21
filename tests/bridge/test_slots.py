import contextlib
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.bridge import slots, wire
from launcher.bridge.streams import Streams
from launcher.host.supervisor.bridge.pumps import BLOCK
from tests.support.bridge import Gates

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has slots")


@contextlib.contextmanager
def stream(folder, hosts, hidden=""):
    """Gives a function that sends a frame from the last rank but one to the last, and returns it as it arrived."""
    *_, (sender, first), (receiver, second) = enumerate(Gates(folder, hosts, hidden).layouts())
    tls = wire.tls_context(first.certificate, server=False)
    ends = Streams(first, tls, sender, receiver), Streams(second, tls, receiver, sender)
    frames = ends[1].frames()

    def carry(text, data):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(ends[0].send, "key", text, data)
            return next(frames)

    with contextlib.closing(ends[0]), contextlib.closing(ends[1]):
        yield carry


@pytest.mark.parametrize(
    ("hosts", "hidden", "sees_gate", "has_slots"),
    [("ab", "", True, True), ("aa", "", True, True), ("ab", "", False, False), ("abc", "bc", True, False)],
    ids=["two hosts", "one host", "in a container", "through a relay"],
)
def test_frames_of_any_size_stay_whole_for_as_long_as_they_are_kept(
    tmp_path, monkeypatch, hosts, hidden, sees_gate, has_slots
):
    if not sees_gate:
        monkeypatch.setattr(slots.os, "readlink", lambda path: "/dev/null")
    rng, kept, kinds = random.Random(1), [], set()
    sizes = [0, 1, slots.SMALLEST - 1, slots.SMALLEST, BLOCK, slots.SLOT, slots.SLOT + 1]
    with stream(tmp_path, hosts, hidden) as carry:
        for _ in range(100):
            text, data = "x" * rng.choice([0, 9, 9, BLOCK]), rng.randbytes(rng.choice(sizes))
            kept.append((carry(text, data), ("key", text, data)))
            kinds.add(type(kept[-1][0].data))
            if rng.random() < 0.3:
                frame, sent = kept.pop(rng.randrange(len(kept)))
                assert frame == sent
    assert all(frame == sent for frame, sent in kept)
    assert kinds == ({bytes, memoryview} if has_slots else {bytes})


@pytest.mark.slow
def test_a_slot_is_used_again_once_its_tensor_is_gone_and_not_before(tmp_path):
    import torch

    from launcher.bridge.channel import tensor_of

    with stream(tmp_path, "ab") as carry:
        carry("", b"")  # the receiver has now accepted its slots
        first = tensor_of(carry("", b"\1" * slots.SLOT).data, torch.uint8)
        for _ in range(3 * slots.COUNT):
            assert isinstance(carry("", b"\2" * slots.SLOT).data, memoryview)
        assert first.unique().tolist() == [1]


def test_a_forked_child_frees_no_slot(monkeypatch):
    with slots.offer() as (gate, path, name):
        rank = slots.accept(path, name)
        lent = [rank.lend(gate.take(slots.SLOT), slots.SLOT) for _ in range(slots.COUNT)]
        with monkeypatch.context() as child:
            child.setattr(os, "getpid", lambda: 1)
            lent.pop()
        assert not gate.take(slots.SLOT)
        lent.pop(0)
        assert gate.take(slots.SLOT) == 1
