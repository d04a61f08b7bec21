"""Every rank adds its number to a sum that all of them then hold."""

import socket

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(f"{socket.gethostname()}: 1 + ... + {dist.get_world_size()} = {total.item()}")
dist.destroy_process_group()
