"""Training that survives a restart, on hosts with no shared disk.

Only rank 0 writes and reads the checkpoint, and it sends the others what it read. A batch depends on nothing but its
step and rank, so a job that resumes sees the same data as one that was never disturbed.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CHECKPOINT, WEIGHTS = Path("out/checkpoint.pt"), Path("out/weights.pt")


def batch(step, rank):
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(step * 1000 + rank))
    return inputs, inputs.sin().sum(dim=1, keepdim=True)


def save(state, path):
    # A crash in the middle of a write must leave the old file whole.
    path.parent.mkdir(exist_ok=True)
    torch.save(state, path.with_suffix(".part"))
    path.with_suffix(".part").replace(path)


def resume(model, optimizer):
    """Returns the first step that is still to do."""
    found = [torch.load(CHECKPOINT) if dist.get_rank() == 0 and CHECKPOINT.exists() else None]
    dist.broadcast_object_list(found)
    if found[0] is None:
        return 0
    model.load_state_dict(found[0]["model"])
    optimizer.load_state_dict(found[0]["optimizer"])
    return found[0]["step"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--crash-at", type=int, help="the last rank fails at this step, in the first attempt only")
    options = parser.parse_args()
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    first = resume(model, optimizer)
    print(f"attempt {attempt} begins at step {first}")

    parallel = DistributedDataParallel(model)
    for step in range(first, options.steps):
        if step == options.crash_at and attempt == 0 and rank == dist.get_world_size() - 1:
            raise RuntimeError(f"crashing at step {step}, as --crash-at asked")
        inputs, targets = batch(step, rank)
        loss = nn.functional.mse_loss(parallel(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step + 1) % options.save_every == 0:
            save({"step": step + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, CHECKPOINT)
            print(f"step {step + 1}: loss {loss.item():.4f}, saved")

    if rank == 0:
        save(model.state_dict(), WEIGHTS)
        CHECKPOINT.unlink(missing_ok=True)  # the next run starts afresh
        numbers = repr([parameter.tolist() for parameter in model.parameters()])
        print(f"final weights: {hashlib.sha256(numbers.encode()).hexdigest()[:16]}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
