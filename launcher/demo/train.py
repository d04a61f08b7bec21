"""An ordinary DDP script that knows nothing of ddpctl: it learns which of two rings a point lies on."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

POINTS = 1680  # splits evenly among 1 to 8 ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save", help="where rank 0 writes the final weights")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    points = torch.randn(POINTS, 2)
    labels = (points.norm(dim=1) > 1.2).long()
    points, labels = points[rank::world], labels[rank::world]
    print(f"rank {rank} of {world} has {len(points)} points")

    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    for step in range(1, options.steps + 1):
        optimizer.zero_grad()
        scores = model(points)
        loss = nn.functional.cross_entropy(scores, labels)
        loss.backward()
        optimizer.step()
        if step % 25 == 0:
            accuracy = (scores.argmax(dim=1) == labels).float().mean().item()
            print(f"step {step:3}  loss {loss.item():.4f}  accuracy {accuracy:.1%}")

    if rank == 0 and options.save:
        torch.save(model.module.state_dict(), options.save)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
