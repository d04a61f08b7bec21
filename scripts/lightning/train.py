"""Fits a linear model with Lightning, which gives each rank a share of the data and averages the gradients."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        inputs, targets = batch
        return torch.nn.functional.mse_loss(self.linear(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


inputs = torch.randn(960, 8, generator=torch.Generator().manual_seed(0))
batches = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=16)
model = Regression()
trainer = lightning.Trainer(
    strategy="ddp", max_epochs=3, logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(model, batches)

error = (model.linear.weight - 1).abs().max().item()
place = f"rank {trainer.global_rank} of {trainer.world_size}"
print(f"{place}: {trainer.num_training_batches} batches an epoch, weights within {error:.3e} of the truth")
