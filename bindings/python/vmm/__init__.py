"""GPU memory that can be paused and resumed at the same addresses. For tensors, see `vmm.torch`."""

from ._arena import Arena
from ._buffer import Buffer
from ._device import Device, built_backend, gpu_count
from ._errors import Damaged, Error, InvalidArgument, InvalidState, OutOfMemory, Unavailable
from ._memory_map import MemoryMap
from ._options import ArenaOptions, Size, TagOptions, Tags
from ._progress import ProgressBar
from ._quota import Quota
from ._results import BufferInfo, MemoryInfo, Report, Stats
from ._sizes import UNLIMITED, parse_size
from ._transfer import Transfer

__all__ = [
    "UNLIMITED",
    "Arena",
    "ArenaOptions",
    "Buffer",
    "BufferInfo",
    "Damaged",
    "Device",
    "Error",
    "InvalidArgument",
    "InvalidState",
    "MemoryInfo",
    "MemoryMap",
    "OutOfMemory",
    "ProgressBar",
    "Quota",
    "Report",
    "Size",
    "Stats",
    "TagOptions",
    "Tags",
    "Transfer",
    "Unavailable",
    "built_backend",
    "gpu_count",
    "parse_size",
]
