"""Fits a linear model. Each rank has data of its own, and gradients are averaged at every step."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers

group = mx.distributed.init()

mx.random.seed(0)  # so that all ranks have the same task and the same first weights
truth = mx.random.normal((8, 1))
model = nn.Linear(8, 1)
optimizer = optimizers.SGD(learning_rate=0.1)

inputs = mx.random.normal((256, 8), key=mx.random.key(group.rank() + 1))
targets = inputs @ truth
loss_and_gradients = nn.value_and_grad(model, lambda: nn.losses.mse_loss(model(inputs), targets))

for step in range(1, 61):
    loss, gradients = loss_and_gradients()
    optimizer.update(model, nn.average_gradients(gradients))
    mx.eval(model.parameters())
    if step % 20 == 0 and group.rank() == 0:
        print(f"step {step}: loss {loss.item():.6f}")

error = mx.abs(model.weight.T - truth).max().item()
print(f"rank {group.rank()} of {group.size()}: weights are within {error:.6f} of the truth")
