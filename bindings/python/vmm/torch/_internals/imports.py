"""Whether PyTorch has mapped the memory of other processes."""

import torch
from torch.multiprocessing import reductions


def importer() -> str | None:
    """Says what has, if anything has."""
    if _uses_nccl_between_ranks():
        return "NCCL may have imported memory: destroy the process group first"
    # A received storage has the handle of its block and an offset in its key.
    received = (
        reference
        for key, reference in list(reductions.shared_cache.items())
        if isinstance(key, tuple) and any(isinstance(part, bytes) for part in key)
    )
    if not all(reference.expired() for reference in received):
        return "it has tensors of another process: delete those first"
    return None


def uses_nccl() -> bool:
    distributed = torch.distributed
    is_initialized = distributed.is_available() and distributed.is_initialized()
    return bool(is_initialized and "nccl" in distributed.get_backend_config())


def _uses_nccl_between_ranks() -> bool:
    return uses_nccl() and torch.distributed.get_world_size() > 1
