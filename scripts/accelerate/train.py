"""Fits a linear model with Accelerate, which gives each rank a share of the data and averages the gradients."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator()

inputs = torch.randn(960, 8, generator=torch.Generator().manual_seed(0))
batches = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=16)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer, batches = accelerator.prepare(model, optimizer, batches)

for epoch in range(1, 4):
    for batch, targets in batches:
        loss = torch.nn.functional.mse_loss(model(batch), targets)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
    accelerator.print(f"epoch {epoch}: loss {loss.item():.2e}")

error = (accelerator.unwrap_model(model).weight - 1).abs().max().item()
place = f"rank {accelerator.process_index} of {accelerator.num_processes}"
print(f"{place}: {len(batches)} batches an epoch, weights within {error:.3e} of the truth")
accelerator.end_training()
