"""The interface of torch_memory_saver, on vmm."""

from . import _requirement as _requirement  # First, since the rest imports vmm.
from .entrypoint import TorchMemorySaver, _watch_whole_process
from .utils import configure_subprocess

__all__ = ["TorchMemorySaver", "configure_subprocess", "torch_memory_saver"]

torch_memory_saver = TorchMemorySaver()
_watch_whole_process()
