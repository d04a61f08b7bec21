"""A real all-reduce on every rank. Each prints one line: `collective`, then its result as JSON."""

from __future__ import annotations

import datetime
import json
import os
import sys
import time

MARK = "collective "
ELEMENTS = 2**21  # of float32: 8 MiB


def main() -> None:
    import torch
    import torch.distributed as dist

    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", timeout=timeout)
    rank, world, local_rank = dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_RANK"])
    may_use_gpu = "--cpu" not in sys.argv and dist.is_nccl_available()
    with_gpu = torch.tensor([int(may_use_gpu and local_rank < torch.cuda.device_count())])
    dist.all_reduce(with_gpu)
    groups = {"gloo": (None, "cpu")}
    if with_gpu.item() == world:
        torch.cuda.set_device(local_rank)
        groups["nccl"] = (dist.new_group(backend="nccl", timeout=timeout), "cuda")

    pattern = (torch.arange(ELEMENTS) % 251).float()
    for backend, (group, device) in groups.items():
        values = (pattern + rank).to(device)
        dist.all_reduce(torch.zeros(1, device=device), group=group)
        began = time.perf_counter()
        dist.all_reduce(values, group=group)
        total = values.cpu()
        seconds = time.perf_counter() - began
        right = torch.equal(total, pattern * world + world * (world - 1) // 2)
        print(MARK + json.dumps({"backend": backend, "right": right, "bytes": 4 * ELEMENTS, "seconds": seconds}))
    dist.barrier()
    dist.destroy_process_group()
