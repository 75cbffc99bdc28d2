"""GPU memory that can be paused and resumed at the same addresses. For tensors, see `vmm.torch`."""

from ._arena import Arena
from ._buffer import Buffer
from ._device import Device, built_backend, gpu_count
from ._durations import Duration
from ._errors import (
    Damaged,
    Error,
    InvalidArgument,
    InvalidState,
    OutOfMemory,
    TimedOut,
    Unavailable,
)
from ._group import ArenaGroup
from ._growable_buffer import GrowableBuffer
from ._imported_buffer import ImportedBuffer
from ._layers import LayerPart, StreamedLayer
from ._memory_map import MemoryMap
from ._options import ArenaOptions, ModelOptions, TagOptions, Tags
from ._progress import ProgressBar
from ._quota import Quota
from ._residency import Lease, Residency
from ._results import (
    BufferInfo,
    MemoryInfo,
    ModelStats,
    Report,
    Stats,
    StreamingSpeeds,
    StreamingStats,
)
from ._sizes import UNLIMITED, Size, parse_size
from ._transfer import Transfer
from ._weight_streamer import LayerUse, WeightStreamer

__all__ = [
    "UNLIMITED",
    "Arena",
    "ArenaGroup",
    "ArenaOptions",
    "Buffer",
    "BufferInfo",
    "Damaged",
    "Device",
    "Duration",
    "Error",
    "GrowableBuffer",
    "ImportedBuffer",
    "InvalidArgument",
    "InvalidState",
    "LayerPart",
    "LayerUse",
    "Lease",
    "MemoryInfo",
    "MemoryMap",
    "ModelOptions",
    "ModelStats",
    "OutOfMemory",
    "ProgressBar",
    "Quota",
    "Report",
    "Residency",
    "Size",
    "Stats",
    "StreamedLayer",
    "StreamingSpeeds",
    "StreamingStats",
    "TagOptions",
    "Tags",
    "TimedOut",
    "Transfer",
    "Unavailable",
    "WeightStreamer",
    "built_backend",
    "gpu_count",
    "parse_size",
]
