"""Data-parallel training through ColossalAI's Booster, with a timeout that a large job does not outlast."""

import argparse
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from colossalai.booster import Booster
from colossalai.booster.plugin import TorchDDPPlugin


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps

    # In place of colossalai.launch_from_torch(), which takes no timeout.
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=int(os.environ.get("COLOSSALAI_DIST_TIMEOUT", "1800"))))

    model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    booster = Booster(plugin=TorchDDPPlugin())
    model, optimizer, *_ = booster.boost(model, optimizer)

    torch.manual_seed(dist.get_rank())
    for step in range(1, steps + 1):
        batch = torch.randn(64, 512, device="cuda")
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        booster.backward(loss, optimizer)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
