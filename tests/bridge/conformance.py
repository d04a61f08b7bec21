"""Run as each of four ranks. Does everything with Gloo, then with the bridge, and prints the parts that agreed.

It needs only torch, so that any release of torch can run it. Arguments: a folder, and perhaps the parts to run.
"""

import contextlib
import copy
import datetime
import hashlib
import itertools
import os
import random
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

RANK, WORLD, FOLDER = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), sys.argv[1]
BRIDGED = distributed_c10d._new_process_group_helper, distributed_c10d.rendezvous
BRIDGE = BRIDGED[0].__self__
STAGING = sys.modules["_ddpctl_bridge.staging"]
TRANSFERS = sys.modules["_ddpctl_bridge.transfers"]
TRANSFERS.CHUNK, TRANSFERS.WINDOW = 2**16, 3  # so that the large cases take more chunks than the window
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
DTYPES = [*FLOATS, *INTEGERS, torch.complex64]
COMBINE = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Case:
    """Every rank can make every other's input. The values are small, so that no order of reducing rounds them."""

    def __init__(self, seed, dtype, op, large):
        rng = random.Random(seed)
        self.seed, self.dtype, self.op, self.root = seed, dtype, op, rng.randrange(WORLD)
        sizes = [rng.randrange(1, 6) for _ in range(rng.randrange(1, 4))]
        self.shape = (rng.randrange(24_000, 80_000), 3) if large else (0,) if rng.random() < 0.1 else tuple(sizes)
        self.reduce_op = getattr(dist.ReduceOp, op)

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)} {self.op} root {self.root} seed {self.seed}"

    def of(self, rank, part=0):
        generator = torch.Generator().manual_seed(hash((self.seed, rank, part)) % 2**31)
        return torch.randint(0, 3, self.shape, generator=generator).to(self.dtype)

    def blank(self):
        return torch.ones(self.shape, dtype=self.dtype)

    def reduced(self, part=0):
        total = self.of(0, part)
        for rank in range(1, WORLD):
            total = COMBINE[self.op](total, self.of(rank, part))
        return total / WORLD if self.op == "AVG" else total


def all_reduce(case):
    dist.all_reduce(tensor := case.of(RANK), case.reduce_op, async_op=True).wait()
    return [tensor], [case.reduced()]


def reduce(case):
    dist.reduce(tensor := case.of(RANK), case.root, case.reduce_op)
    return ([tensor], [case.reduced()]) if case.root == RANK else ([], [])


def reduce_scatter(case):
    parts = [case.of(RANK, part) for part in range(WORLD)]
    dist.reduce_scatter(tensor := case.blank(), parts, case.reduce_op)
    return [tensor], [case.reduced(RANK)]


def reduce_scatter_tensor(case):
    whole = torch.cat([case.of(RANK, part) for part in range(WORLD)])
    dist.reduce_scatter_tensor(tensor := case.blank(), whole, case.reduce_op)
    return [tensor], [case.reduced(RANK)]


def broadcast(case):
    dist.broadcast(tensor := case.of(RANK), case.root)
    return [tensor], [case.of(case.root)]


def all_gather(case):
    dist.all_gather(parts := [case.blank() for _ in range(WORLD)], case.of(RANK))
    return parts, [case.of(rank) for rank in range(WORLD)]


def all_gather_into_tensor(case):
    dist.all_gather_into_tensor(whole := torch.cat([case.blank()] * WORLD), case.of(RANK))
    return [whole], [torch.cat([case.of(rank) for rank in range(WORLD)])]


def gather(case):
    parts = [case.blank() for _ in range(WORLD)] if case.root == RANK else []
    dist.gather(case.of(RANK), parts or None, case.root)
    return parts, [case.of(rank) for rank in range(len(parts))]


def gather_single(case):
    whole = torch.cat([case.blank()] * WORLD) if case.root == RANK else None
    dist.gather_single(case.of(RANK), whole, case.root)
    return ([whole], [torch.cat([case.of(rank) for rank in range(WORLD)])]) if case.root == RANK else ([], [])


def scatter(case):
    parts = [case.of(RANK, part) for part in range(WORLD)] if case.root == RANK else None
    dist.scatter(tensor := case.blank(), parts, case.root)
    return [tensor], [case.of(case.root, RANK)]


def all_to_all(case):
    dist.all_to_all(parts := [case.blank() for _ in range(WORLD)], [case.of(RANK, part) for part in range(WORLD)])
    return parts, [case.of(rank, RANK) for rank in range(WORLD)]


def all_to_all_single(case):
    def piece(sender, receiver):
        return case.of(sender, receiver)[(sender + 2 * receiver) % 3 :]

    sent, expected = [piece(RANK, rank) for rank in range(WORLD)], [piece(rank, RANK) for rank in range(WORLD)]
    whole = torch.ones_like(torch.cat(expected))
    dist.all_to_all_single(whole, torch.cat(sent), list(map(len, expected)), list(map(len, sent)))
    return [whole], [torch.cat(expected)]


def send_and_recv(case):
    after, before, tensor = (RANK + 1) % WORLD, (RANK - 1) % WORLD, case.blank()
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, case.of(RANK), after), dist.P2POp(dist.irecv, tensor, before)]
    ):
        work.wait()
    return [tensor], [case.of(before)]


def cases():
    seeds = itertools.count()
    for function in (all_reduce, reduce, reduce_scatter, reduce_scatter_tensor):
        for dtype, op in itertools.product(DTYPES, COMBINE):
            unsuited = dtype not in INTEGERS if op.startswith("B") else op == "AVG" and dtype in INTEGERS
            if not unsuited and (op == "SUM" or not dtype.is_complex):
                yield function, Case(seed := next(seeds), dtype, op, large=False)
                if function is all_reduce or seed % 5 == 0:
                    yield function, Case(next(seeds), dtype, op, large=True)
    moves = (broadcast, all_gather, all_gather_into_tensor, gather, scatter, all_to_all, all_to_all_single)
    newer = (gather_single,) if hasattr(dist, "gather_single") else ()
    for function, dtype in itertools.product((*moves, send_and_recv, *newer), DTYPES):
        yield function, Case(seed := next(seeds), dtype, "SUM", large=seed % 3 == 0)


def digest(tensors):
    raw = b""
    for tensor in tensors:
        if tensor.dtype == torch.bool:  # Gloo's sums leave other bytes than 1 for true
            tensor = tensor.view(torch.uint8) != 0
        raw += bytes(sys.modules["_ddpctl_bridge.channel"].memory_of(tensor.contiguous()))
    return hashlib.sha256(raw).hexdigest()


def gloos_results():
    """By seed. Gloo lacks some operations and dtypes, and an old one's reduce_scatter_tensor always sums."""
    distributed_c10d._new_process_group_helper = BRIDGE._native_group
    distributed_c10d.rendezvous = BRIDGE._native_rendezvous
    dist.init_process_group("gloo", f"file://{FOLDER}/gloo", rank=RANK, world_size=WORLD)
    results = {}
    for function, case in cases():
        lacking = case.dtype in (torch.int16, torch.complex64) or case.op == "AVG" or function is all_to_all
        if not lacking and case.shape != (0,):
            with contextlib.suppress(RuntimeError):
                got, expected = function(case)
                if all(map(torch.equal, got, expected)) or function is not reduce_scatter_tensor:
                    results[case.seed] = digest(got)
    dist.barrier()
    dist.destroy_process_group()
    distributed_c10d._new_process_group_helper, distributed_c10d.rendezvous = BRIDGED
    return results


def check_operations():
    compared = set()
    for function, case in cases():
        got, expected = function(case)
        assert len(got) == len(expected) and all(map(torch.equal, got, expected)), (function.__name__, case)
        if case.seed in GLOO:
            assert digest(got) == GLOO[case.seed], (function.__name__, case)
            compared.add(function)
    assert len(compared) >= 10 and len(GLOO) > 200, (len(compared), len(GLOO))


def everyones(value):
    dist.all_gather_object(values := [None] * WORLD, value)
    return values


def check_identical_bits():
    for dtype, size in itertools.product(FLOATS, (7, 700_001)):
        inputs = [torch.randn(size, generator=torch.Generator().manual_seed(rank)).to(dtype) for rank in range(WORLD)]
        dist.all_reduce(total := inputs[RANK].clone())
        assert len(set(everyones(digest([total])))) == 1
        exact = sum(each.double() for each in inputs)
        torch.testing.assert_close(total.double(), exact, rtol=0, atol=16 * torch.finfo(dtype).eps)


def check_objects():
    assert everyones({"rank": RANK}) == [{"rank": rank} for rank in range(WORLD)]
    dist.broadcast_object_list(words := ["é" * 100_000 * RANK], src=2)
    assert words == ["é" * 200_000]
    dist.gather_object(RANK, gathered := [None] * WORLD if RANK == 1 else None, dst=1)
    assert gathered == (list(range(WORLD)) if RANK == 1 else None)
    dist.scatter_object_list(own := [None], list("abcd"), src=3)
    assert own == ["abcd"[RANK]]


def check_messages():
    if RANK:
        for tag in (1, 2):
            work = dist.isend(torch.tensor([10 * RANK + tag]), 0, tag=tag)
        work.wait()
    else:
        for tag in (2, 1):
            sources = {dist.recv(tensor := torch.tensor([0]), tag=tag): tensor.item() for _ in range(1, WORLD)}
            assert sources == {rank: 10 * rank + tag for rank in range(1, WORLD)}
    dist.monitored_barrier()


def check_subgroups():
    for ranks, bridged in (([1, 3], True), ([0, 1], False), ([0, 1, 2], True), ([2], True)):
        group = dist.new_group(ranks, backend="gloo")
        if RANK in ranks:
            dist.all_reduce(total := torch.full([100_000], RANK + 1.0), group=group)
            dist.broadcast(last := torch.full([100_000], RANK), ranks[-1], group=group)
            assert total.unique().item() == sum(ranks) + len(ranks) and last.unique().item() == ranks[-1]
            assert (type(group).__name__ == "Group") == bridged


def check_functional():
    own, world = torch.arange(4.0) + RANK, dist.group.WORLD
    every = torch.stack([torch.arange(4.0) + rank for rank in range(WORLD)])
    for got, expected in (
        (functional.all_reduce(own, "avg", world), every.mean(0)),
        (sum(functional.all_reduce_coalesced([own, 2 * own], "sum", world)), 3 * every.sum(0)),
        (functional.all_gather_tensor(own, 0, world), every.flatten()),
        (functional.reduce_scatter_tensor(own, "max", 0, world), every.amax(0)[RANK : RANK + 1]),
        (functional.broadcast(own, 1, world), every[1]),
        (functional.all_to_all_single(own, None, None, world), every[:, RANK]),
    ):
        assert (got + 0).tolist() == expected.tolist()


def check_store():
    store = distributed_c10d._get_default_store()
    store.set(f"of {RANK}", bytes([0, 255, RANK]))
    assert store.get(f"of {(RANK + 1) % WORLD}") == bytes([0, 255, (RANK + 1) % WORLD])
    assert sorted(everyones(store.add("count", 1))) == [1, 2, 3, 4]
    assert len(set(everyones(store.compare_set("winner", "", str(RANK))))) == 1
    assert store.check(["winner"]) and not store.check(["winner", "absent"])
    assert sorted(everyones(store.delete_key("count"))) == [False, False, False, True]
    with refused(dist.DistStoreError, "absent"):
        store.wait(["absent"], datetime.timedelta(seconds=0.1))


@contextlib.contextmanager
def refused(kind, words):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"nothing was raised about {words}")


def check_refusals():
    with refused(NotImplementedError, "sparse_coo"):
        dist.all_reduce(torch.eye(2).to_sparse())
    with refused(NotImplementedError, "ReduceOp.BAND on torch.float32"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)
    with refused(ValueError, "cannot be split evenly"):
        dist.all_gather_into_tensor(torch.ones(5), torch.ones(1))
    dist.all_reduce(columns := torch.ones(3, 2).t()[:1])
    assert columns.tolist() == [[WORLD] * 3]


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(8, 300), torch.nn.Tanh(), torch.nn.Linear(300, 300), torch.nn.Linear(300, 1)
    )


def train(model, rows):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        batch = torch.randn(4 * WORLD, 8, generator=torch.Generator().manual_seed(step))[rows]
        optimizer.zero_grad()
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def trains_as_one_process(model):
    weights = [getattr(each, "full_tensor", each.detach)() for each in train(model, slice(RANK, None, WORLD))]
    torch.testing.assert_close(weights, train(new_model(), slice(None)))
    return weights


def check_ddp():
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}, {"gradient_as_bucket_view": True}):
        weights = trains_as_one_process(DistributedDataParallel(new_model(), bucket_cap_mb=0.1, **options))
        assert len(set(everyones(digest(weights)))) == 1
    assert not os.path.exists(BRIDGE._layout.notes) or "drift" not in open(BRIDGE._layout.notes).read()  # noqa: SIM115


def check_staged_ddp():
    """Every tensor is treated as one on a GPU is."""

    def chained(state, bucket):
        first = dist.all_reduce(bucket.buffer().div_(WORLD), async_op=True).get_future()
        return first.then(lambda done: dist.broadcast(done.value()[0], 0, async_op=True).get_future().wait()[0])

    usable, STAGING.is_usable_in_place = STAGING.is_usable_in_place, lambda tensor: False
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        trains_as_one_process(DistributedDataParallel(new_model(), bucket_cap_mb=0.1, **options))
    model = DistributedDataParallel(new_model(), bucket_cap_mb=0.1)
    model.register_comm_hook(None, chained)
    trains_as_one_process(model)
    STAGING.is_usable_in_place = usable


def check_fsdp_and_checkpoint():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (WORLD,))
    model = fully_shard(new_model(), mesh=mesh)
    weights = trains_as_one_process(model)
    checkpoint.save(model.state_dict(), checkpoint_id=f"{FOLDER}/checkpoint")
    checkpoint.async_save(copy.deepcopy(model.state_dict()), checkpoint_id=f"{FOLDER}/later").result()
    for name in ("checkpoint", "later"):
        checkpoint.load(state := new_model().state_dict(), checkpoint_id=f"{FOLDER}/{name}")
        assert all(map(torch.equal, state.values(), weights))


def check_second_world():
    dist.destroy_process_group()
    dist.init_process_group("nccl", "tcp://unused.invalid:1", rank=RANK, world_size=WORLD)
    assert dist.get_backend() == "nccl" and everyones(RANK) == list(range(WORLD))


CHOSEN = sys.argv[2:] or [name.removeprefix("check_") for name in list(globals()) if name.startswith("check_")]
GLOO = gloos_results() if "operations" in CHOSEN else {}
dist.init_process_group("gloo")
for name in CHOSEN:
    globals()[f"check_{name}"]()
    print("passed", name, flush=True)
dist.destroy_process_group()
