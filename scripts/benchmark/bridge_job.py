"""Times the bridge and native Gloo by turns, in the same processes. Rank 0 prints the medians as JSON."""

import json
import os
import resource
import statistics
import sys
import time

import torch
import torch.distributed as dist

ROUNDS, TINY_CALLS = int(sys.argv[1]), 200

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
large, tiny = torch.ones(25 * 10**6), torch.ones(1)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
dist.all_reduce(large)
extra_bytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024

os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
store = dist.PrefixStore("native", dist.distributed_c10d._get_default_store())
gloo = dist.ProcessGroup(store, rank, world)
gloo._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
gloo._register_backend(
    torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, rank, world)
)
gloo._set_group_name("native")
known = dist.distributed_c10d._world
known.pg_map[gloo], known.pg_group_ranks[gloo] = ("gloo", store), known.pg_group_ranks[dist.group.WORLD]


def works_on(group):
    layers = [torch.nn.Linear(1024, 1024) for _ in range(8)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

    def step():
        optimizer.zero_grad()
        model(torch.ones(32, 1024)).mean().backward()
        optimizer.step()

    step()  # DDP sorts its buckets anew after the first
    return {
        "large": (1, lambda: dist.all_reduce(large, group=group)),
        "step": (3, step),
        "tiny": (TINY_CALLS, lambda: dist.all_reduce(tiny, dist.ReduceOp.MAX, group)),
    }


works, seconds = {"bridge": works_on(dist.group.WORLD), "gloo": works_on(gloo)}, {}
for number in range(ROUNDS):
    for name in works["bridge"]:
        for carrier in sorted(works, reverse=number % 2 == 1):
            calls, work = works[carrier][name]
            dist.barrier()
            for _ in range(calls):
                began = time.perf_counter()
                work()
                seconds.setdefault(f"{carrier} {name}", []).append(time.perf_counter() - began)
if rank == 0:
    print("medians", json.dumps({"memory": extra_bytes, **{k: statistics.median(v) for k, v in seconds.items()}}))
dist.barrier()
