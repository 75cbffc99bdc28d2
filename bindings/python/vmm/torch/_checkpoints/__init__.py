"""Loads safetensors checkpoints as transformers, diffusers and PyTorch do.

It knows nothing of tags, which it meets at `Destination`.
"""

import os
import threading

import torch

from ._checkpoint import Checkpoint
from ._destination import Destination, load_entries
from ._loading import Loading, Placement, fill
from ._plan import Plan, Target
from ._pytorch import LoadResult
from ._safetensors import Entry

__all__ = [
    "Destination",
    "Entry",
    "LoadResult",
    "Placement",
    "Target",
    "fill",
    "load_file",
    "load_model",
]

_planning = threading.RLock()
"""The libraries' hooks change PyTorch's global settings for a moment, so two must not overlap."""


def load_file(
    path: str | os.PathLike[str], destination: Destination, *, variant: str | None = None
) -> dict[str, torch.Tensor]:
    """Every tensor of a checkpoint, with the name and the type that it has there."""
    checkpoint = Checkpoint(path, variant)
    tensors: dict[str, torch.Tensor] = {}
    try:
        with destination.allocating():
            for name, entry in checkpoint.entries.items():
                tensors[name] = torch.empty(
                    entry.shape, dtype=entry.dtype, device=destination.device
                )
        load_entries(zip(checkpoint.entries.values(), tensors.values(), strict=True), destination)
        checkpoint.check_unchanged()
    except BaseException:
        tensors.clear()  # The exception would keep them alive.
        raise
    return tensors


def load_model(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    destination: Destination,
    *,
    variant: str | None = None,
    strict: bool = True,
    dtype: torch.dtype | None = None,
    placement: Placement | None = None,
) -> LoadResult:
    """Gives the model the checkpoint's values, on the destination's device, or changes nothing."""
    # The caller may still be in the block in which the model was built.
    with torch.device("cpu"), torch.inference_mode(False), torch.no_grad():
        with _planning:
            plan = Plan(model, path, variant, strict, dtype)
        Loading(plan, destination, placement).run()
    return plan.result
