"""The rank of `ddpctl test`."""

import json
import os
import time
from datetime import timedelta

RESULT = "all-reduce "
_FLOATS = 2**21


def all_reduce(backend: str) -> None:
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, timeout=timedelta(seconds=120))
    size = dist.get_world_size()
    dist.all_reduce(torch.ones(1, device=device))  # the first one also makes the connections
    values = torch.full((_FLOATS,), dist.get_rank() + 1.0, device=device)
    began = time.perf_counter()
    dist.all_reduce(values)
    right = bool((values == size * (size + 1) / 2).all())
    seconds = time.perf_counter() - began
    dist.destroy_process_group()
    if not right:
        raise ValueError("the all-reduce gave a wrong sum")
    print(RESULT + json.dumps({"backend": backend, "ranks": size, "bytes": _FLOATS * 4, "seconds": seconds}))
