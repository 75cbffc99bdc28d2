"""The interface of torch_memory_saver, on vmm."""

from .entrypoint import TorchMemorySaver
from .utils import configure_subprocess

__all__ = ["TorchMemorySaver", "configure_subprocess", "torch_memory_saver"]

torch_memory_saver = TorchMemorySaver()
