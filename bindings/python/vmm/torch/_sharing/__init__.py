"""Tensors that another process uses with no copy."""

from .shared_tensors import SharedTensors, share

__all__ = ["SharedTensors", "share"]
