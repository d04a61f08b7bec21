"""Training that survives a change of hosts, with no shared disk.

Whenever the group changes, every rank starts afresh, and any host may then hold rank 0. So each host keeps a
checkpoint, and all ranks go on from the newest one that any of them has.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def resume(model, checkpoint):
    """Returns the last step that was saved."""
    own = torch.load(checkpoint) if checkpoint.exists() else {"step": 0, "model": model.state_dict()}
    steps = [torch.tensor(0) for _ in range(dist.get_world_size())]
    dist.all_gather(steps, torch.tensor(own["step"]))
    newest = int(torch.stack(steps).argmax())
    for tensor in own["model"].values():
        dist.broadcast(tensor, newest)
    model.load_state_dict(own["model"])
    return int(steps[newest])


def save(model, step, checkpoint):
    # A rank may be ended at any moment, so the checkpoint is replaced whole.
    draft = checkpoint.with_suffix(f".{os.getpid()}")
    torch.save({"step": step, "model": model.state_dict()}, draft)
    draft.replace(checkpoint)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    steps = parser.parse_args().steps

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    checkpoint = Path("checkpoints") / f"{os.environ['TORCHELASTIC_RUN_ID']}.pt"
    checkpoint.parent.mkdir(exist_ok=True)
    model = torch.nn.Linear(8, 1)
    done = resume(model, checkpoint)
    print(f"rank {rank} of {world} goes on from step {done}")

    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
    for step in range(done + 1, steps + 1):
        inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(step * world + rank))
        loss = torch.nn.functional.mse_loss(parallel(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.1)  # leaves you time to pull a cable
        if step % 10 == 0 and os.environ["LOCAL_RANK"] == "0":
            save(model, step, checkpoint)
        if step % 10 == 0 and rank == 0:
            print(f"step {step} on {world} ranks: loss {loss.item():.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
