"""A residual network in Flax's NNX, with batch statistics, metrics and evaluation."""

import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(0)
images, labels = rng.random((1536, 32, 32, 3), dtype="float32"), rng.integers(10, size=1536)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 96, (3, 3), rngs=rngs)
        self.convolutions = nnx.List([nnx.Conv(96, 96, (3, 3), rngs=rngs) for _ in range(3)])
        self.norms = nnx.List([nnx.BatchNorm(96, rngs=rngs) for _ in range(3)])
        self.dropout, self.head = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(96, 10, rngs=rngs)

    def __call__(self, x):
        x = self.stem(x)
        for convolve, normalize in zip(self.convolutions, self.norms, strict=True):
            x += nnx.relu(normalize(convolve(x)))
        return self.head(self.dropout(x.mean((1, 2))))


def loss_of(model, x, y):
    logits = model(x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), logits


@nnx.jit
def train_step(model, optimizer, metrics, x, y):
    (loss, logits), gradients = nnx.value_and_grad(loss_of, has_aux=True)(model, x, y)
    metrics.update(loss=loss, logits=logits, labels=y)
    optimizer.update(model, gradients)


@nnx.jit
def eval_step(model, metrics, x, y):
    loss, logits = loss_of(model, x, y)
    metrics.update(loss=loss, logits=logits, labels=y)


model = Network(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(5e-3), wrt=nnx.Param)
metrics = nnx.MultiMetric(accuracy=nnx.metrics.Accuracy(), loss=nnx.metrics.Average("loss"))
for epoch in range(4):
    model.train()
    for rows in rng.permutation(1024).reshape(-1, 128):
        train_step(model, optimizer, metrics, images[rows], labels[rows])
    model.eval()
    metrics.reset()
    for start in range(1024, 1536, 256):
        eval_step(model, metrics, images[start : start + 256], labels[start : start + 256])
    print(epoch, {name: float(value) for name, value in metrics.compute().items()})
