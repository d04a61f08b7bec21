"""Times DDP's steps while a save is on its way to rank 1, and before and after. Rank 1 prints the rounds as JSON."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

ROUNDS, QUIET_SECONDS = int(sys.argv[1]), 10

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(4))))
data = torch.randn(4096, 128)


def steps(path=None):
    """Runs until rank 1 has the file, or until the quiet time is over."""
    dist.barrier()
    began, cpu, count, is_over = time.perf_counter(), time.thread_time(), 0, torch.zeros(1)
    while not is_over:
        model(data).sum().backward()
        count, seconds = count + 1, time.perf_counter() - began
        is_over.fill_(os.path.exists(path) if path else seconds > QUIET_SECONDS)
        dist.broadcast(is_over, 1)
    return {"seconds": seconds, "step": seconds / count, "per CPU": seconds / (time.thread_time() - cpu)}


steps()
rounds, before = [], steps()
for number in range(ROUNDS):
    save = f"ckpt/step{number}.pt"
    if rank == 0:
        os.makedirs("ckpt", exist_ok=True)
        torch.save(torch.randn(25_000_000), save)
    during, after = steps(save), steps()
    rounds.append((during, {key: (before[key] + after[key]) / 2 for key in after}))
    before = after
if rank == 1:
    print("rounds", json.dumps(rounds))
dist.destroy_process_group()
