"""A program for turns.py. It knows nothing of vmm.

python turns_program.py torch|jax WIDTH

Each line of its input is a JSON array: the name of a method, and its arguments. It answers with
the method's result.
"""

import json
import os
import sys
import time
from typing import Any

BATCH = 1024


class Trainer:
    def step(self) -> float:
        """Returns the loss, and so waits for the GPU."""
        raise NotImplementedError

    def train(self, steps: int | None, seconds: float | None) -> dict[str, list[Any]]:
        """Until either is reached. Returns when each step ended, and its exact loss."""
        start, ends, losses = time.monotonic(), [], []
        while len(ends) != steps and (seconds is None or time.monotonic() < start + seconds):
            losses.append(self.step().hex())
            ends.append(time.monotonic())
        return {"ends": ends, "losses": losses}


class TorchTrainer(Trainer):
    """A residual network of square fp32 layers, with AdamW. A step changes nearly every byte."""

    def __init__(self, width: int) -> None:
        import torch

        self.torch, self.width = torch, width
        torch.backends.cuda.matmul.allow_tf32 = True
        self.build(0)  # It makes the context and loads the kernels.
        self.free()

    def build(self, size: int) -> int:
        """Builds a model of about `size` bytes, and begins to train it. Returns its real size."""
        torch, width = self.torch, self.width
        before = torch.cuda.memory_reserved()
        torch.manual_seed(0)
        # Weights, gradients and two moments, and two activations. A step needs a few more of those.
        activation = 4 * BATCH * width
        layers = max(1, round((size - 6 * activation) / (16 * width * width + 2 * activation)))
        self.weights = [torch.empty(width, width, device="cuda") for _ in range(layers)]
        for weight in self.weights:
            weight.normal_(0, (width * layers) ** -0.5).requires_grad_()
        self.optimizer = torch.optim.AdamW(self.weights, lr=1e-5, fused=True)
        self.step()
        self.step()  # Only the second has the moments and the activations at the same time.
        return torch.cuda.memory_reserved() - before

    def step(self) -> float:
        x = batch = self.torch.randn(BATCH, self.width, device="cuda")
        for weight in self.weights:
            x = x + (x @ weight).tanh()
        loss = (x - batch.flip(1)).square().mean()
        self.optimizer.zero_grad(set_to_none=False)
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def free(self) -> None:
        del self.weights, self.optimizer
        self.torch.cuda.empty_cache()

    def allocate_beside_cache(self, cached: int, wanted: int) -> float:
        """The seconds to get `wanted` bytes, while PyTorch's cache has a smaller block."""
        torch = self.torch
        torch.empty(cached, dtype=torch.uint8, device="cuda")
        start = time.monotonic()
        torch.empty(wanted, dtype=torch.uint8, device="cuda")
        return time.monotonic() - start


class JaxTrainer(Trainer):
    """The same network with plain gradient descent, in the pool that JAX takes when it starts."""

    def __init__(self, width: int) -> None:
        # Tuning could choose other kernels in each process, and so give other losses.
        os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
        import jax

        self.jax, self.width, self.count = jax, width, 0

    def build(self, size: int, device_bytes: int) -> int:
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(size / device_bytes)
        jax, width = self.jax, self.width
        layers = max(1, size // (32 * width * width))

        def loss_of(weights: list[Any], count: int) -> Any:
            x = batch = jax.random.normal(jax.random.key(count), (BATCH, width))
            for weight in weights:
                x = x + jax.numpy.tanh(x @ weight)
            return ((x - batch[:, ::-1]) ** 2).mean()

        def update(weights: list[Any], count: int) -> tuple[Any, list[Any]]:
            loss, gradients = jax.value_and_grad(loss_of)(weights, count)
            return loss, [w - 0.01 * g for w, g in zip(weights, gradients, strict=True)]

        self.update = jax.jit(update, donate_argnums=0)
        self.weights = [
            jax.random.normal(jax.random.key(-1 - layer), (width, width)) * (width * layers) ** -0.5
            for layer in range(layers)
        ]
        self.step()
        return size

    def step(self) -> float:
        self.count += 1
        loss, self.weights = self.update(self.weights, self.count)
        return float(loss)


def main() -> None:
    trainer = {"torch": TorchTrainer, "jax": JaxTrainer}[sys.argv[1]](int(sys.argv[2]))
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(trainer, method)(*arguments)), flush=True)


if __name__ == "__main__":
    main()
