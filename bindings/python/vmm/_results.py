"""What calls return."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Report:
    """What a pause, a resume, a swap or an offload did."""

    released_bytes: int
    restored_bytes: int
    kept_bytes: int
    saved_bytes: int
    loaded_bytes: int
    hoarded_bytes: int
    offloaded_bytes: int
    wait_seconds: float
    scan_seconds: float
    pin_seconds: float
    copy_seconds: float
    map_seconds: float
    total_seconds: float


@dataclass(frozen=True)
class Stats:
    """Exact counters, from the library's own books."""

    live_buffers: int
    live_bytes: int
    resident_bytes: int
    paused_bytes: int
    cached_bytes: int
    pending_bytes: int
    held_bytes: int
    reserved_bytes: int
    backup_bytes: int
    disk_bytes: int
    offloaded_bytes: int


@dataclass(frozen=True)
class ModelStats:
    """The state of a model, and what has happened to it since it was added."""

    is_awake: bool
    leases: int
    waiters: int
    hits: int
    misses: int
    wakes: int
    failed_wakes: int
    evictions: int
    timeouts: int
    loaded_bytes: int
    saved_bytes: int
    wait_seconds: float


class StreamingSpeeds(NamedTuple):
    """In bytes a second. A streamer measures those that it is given as zero."""

    link: float = 0
    unpack: float = 0
    file: float = 0


@dataclass(frozen=True)
class StreamingStats:
    """What a streamer's present plan takes, and what it expects of one pass."""

    device_bytes: int
    host_bytes: int
    least_device_bytes: int
    copied_bytes: int
    pass_seconds: float
    speeds: StreamingSpeeds


class MemoryInfo(NamedTuple):
    free: int
    total: int


class BufferInfo(NamedTuple):
    data: int
    size: int
    tag: str
