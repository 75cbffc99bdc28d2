"""Writes 16 MiB of each type of data that a model or its trainer holds, for bench_kernels.

Usage: write_samples.py MODEL FOLDER. MODEL is a causal language model with bf16 weights, by its
name on a hub or its folder. It needs PyTorch and transformers, and runs on the CPU.
"""

import sys
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SAMPLE_BYTES = 16 << 20
STEPS = 8
TOKENS_PER_STEP = 512


def write(path: Path, tensors: Iterable[torch.Tensor]) -> None:
    """Writes the last bytes of the tensors, which are those of the model's last layers."""
    data = torch.cat([tensor.detach().flatten().view(torch.uint8) for tensor in tensors])
    data[-SAMPLE_BYTES:].numpy().tofile(path)


def to_fp8(weights: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """With one scale for the tensor."""
    return (weights / weights.abs().max() * torch.finfo(dtype).max).to(dtype)


def to_int4(weights: torch.Tensor) -> torch.Tensor:
    """With one scale for each 64 values, and two values in a byte."""
    groups = weights.reshape(-1, 64)
    scaled = groups / groups.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
    nibbles = ((scaled * 7).round() + 8).to(torch.uint8).flatten()
    return nibbles[0::2] | nibbles[1::2] << 4


def train(name: str, model: torch.nn.Module) -> torch.optim.Optimizer:
    """Takes a few steps on the text of Python's own help."""
    text = "\n".join(topics.values())[: 8 * STEPS * TOKENS_PER_STEP]
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for batch in tokens.split(TOKENS_PER_STEP, dim=1)[:STEPS]:
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    return optimizer


def main(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    write(folder / "bf16", (matrix.bfloat16() for matrix in matrices))
    write(folder / "bf16-widened", matrices)

    # Training fills the low bits of the mantissas, which would flatter the other types.
    optimizer = train(name, model)
    write(folder / "fp32", matrices)
    write(folder / "gradients", (matrix.grad for matrix in matrices))
    write(folder / "first-moment", (optimizer.state[matrix]["exp_avg"] for matrix in matrices))
    write(folder / "second-moment", (optimizer.state[matrix]["exp_avg_sq"] for matrix in matrices))
    write(folder / "fp16", (matrix.half() for matrix in matrices))
    write(folder / "fp8-e4m3", (to_fp8(matrix, torch.float8_e4m3fn) for matrix in matrices))
    write(folder / "fp8-e5m2", (to_fp8(matrix, torch.float8_e5m2) for matrix in matrices))
    write(folder / "int4", (to_int4(matrix) for matrix in matrices))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
