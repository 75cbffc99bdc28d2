"""Pausable tensors and CUDA graphs.

Each call is about one device, which is the current one by default.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from .. import _errors, _native, _results
from .._arena import Arena
from .._options import ArenaOptions, TagOptions, Tags, names
from .._results import Report
from . import _pools
from ._out_of_memory import OutOfMemory, as_torch_error, with_room

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = [
    "OutOfMemory",
    "Stats",
    "arena",
    "freeze",
    "graph",
    "keep",
    "pause",
    "prepare",
    "region",
    "resume",
    "stats",
    "swap",
    "trim",
]


@dataclasses.dataclass(frozen=True)
class Stats(_results.Stats):
    """To the arena, each of PyTorch's segments is a live buffer. These say what is in them."""

    tensor_bytes: int
    dead_bytes: int
    """Blocks that PyTorch caches. `trim` returns the segments that hold nothing else."""


def arena(device: torch.types.Device = None, **options: Unpack[ArenaOptions]) -> Arena:
    """The arena behind a device's regions. Give options before the first region."""
    return Arena.of_process(_ordinal(device), **options)


@contextlib.contextmanager
def region(
    tag: str = "default", *, device: torch.types.Device = None, **options: Unpack[TagOptions]
) -> Iterator[None]:
    """Puts the tensors that this thread makes on `device` in `tag`. Regions nest.

    If any options are given, they replace all of the tag's.
    """
    ordinal = _ordinal(device)
    _configure(ordinal, tag, options)
    _pools.make_blas_workspaces(ordinal)
    with _tagged(ordinal, tag), _pools.region(ordinal, tag, _allocator()):
        yield


@contextlib.contextmanager
def graph(
    cuda_graph: torch.cuda.CUDAGraph,
    tag: str = "default",
    *,
    pool: tuple[int, int] | None = None,
    stream: torch.cuda.Stream | None = None,
    capture_error_mode: str = "global",
    **options: Unpack[TagOptions],
) -> Iterator[None]:
    """`torch.cuda.graph`, with the graph's memory in `tag`. It can be replayed while resident."""
    ordinal = _pools.capture_device(stream)
    _configure(ordinal, tag, options)
    capture = _pools.capture(cuda_graph, tag, _allocator(), pool, stream, capture_error_mode)
    # A backward pass allocates for the graph on other threads.
    _native.lib().vmm_set_process_tag(_native.text(tag))
    try:
        with _tagged(ordinal, tag), capture:
            yield
    finally:
        _native.lib().vmm_set_process_tag(None)


def pause(tags: Tags = None, *, device: torch.types.Device = None) -> Report:
    """Waits for the device, saves the live tensors, and gives the memory back.

    It empties PyTorch's cache too. No tensor of the tags may be used until they are resumed.
    """
    tags = names(tags)
    _pools.retire(_ordinal(device), tags)
    with as_torch_error():
        return arena(device).pause(tags)


def resume(tags: Tags = None, *, device: torch.types.Device = None) -> Report:
    """After a failure the tags are still paused, and the call can be tried again."""
    tags = names(tags)
    return with_room(lambda: arena(device).resume(tags))


def swap(out: Tags, in_: Tags, *, device: torch.types.Device = None) -> Report:
    """Pauses `out` and resumes `in_` at the same time, even if they do not fit together."""
    out = names(out)
    _pools.retire(_ordinal(device), out)
    with as_torch_error():
        return arena(device).swap(out, in_)


def prepare(tags: Tags = None, *, device: torch.types.Device = None) -> Report:
    """Gets the backup memory for the live tensors now, so that the next pause is quick."""
    tags = names(tags)
    _pools.retire(_ordinal(device), tags)
    with as_torch_error():
        return arena(device).prepare(tags)


def freeze(tag: str, *, device: torch.types.Device = None) -> None:
    """Makes a tag read-only, so that it is saved only once. `arena().unfreeze` undoes it."""
    _pools.retire(_ordinal(device), [tag])
    arena(device).freeze(tag)


def keep(tensor: torch.Tensor) -> None:
    """Preserves a tensor's storage over pauses, although its tag discards its contents."""
    storage = tensor.untyped_storage()
    arena(tensor.device).mark(storage.data_ptr(), storage.nbytes(), "keep")


def trim(tags: Tags = None, *, device: torch.types.Device = None) -> int:
    """Empties PyTorch's cache, that of the tags included. Returns the bytes that they gave back."""
    tags = names(tags)
    before = arena(device).stats(tags).resident_bytes
    _pools.retire(_ordinal(device), tags)
    return max(before - arena(device).stats(tags).resident_bytes, 0)


def stats(tags: Tags = None, *, device: torch.types.Device = None) -> Stats:
    tags = names(tags)
    owner = arena(device)
    tensors = total = 0
    for segment in _pools.segments(owner.device.ordinal):
        found = owner.find(segment["address"])
        if found and (tags is None or found.tag in tags):
            tensors += segment["allocated_size"]
            total += segment["total_size"]
    return Stats(**vars(owner.stats(tags)), tensor_bytes=tensors, dead_bytes=total - tensors)


def _ordinal(device: torch.types.Device) -> int:
    if isinstance(device, int):
        return device
    named = torch.device("cuda" if device is None else device)
    if named.type != "cuda":
        raise _errors.InvalidArgument(f"{named} is not a GPU")
    return int(torch.cuda.current_device() if named.index is None else named.index)


@functools.cache
def _allocator() -> Any:
    path = str(_native.PATH)
    return torch.cuda.memory.CUDAPluggableAllocator(path, "vmm_torch_malloc", "vmm_torch_free")


def _configure(device: int, tag: str, options: TagOptions) -> None:
    owner = Arena.of_process(device)  # Not later: opening it would break a capture.
    if options:
        owner.configure(tag, **options)


@contextlib.contextmanager
def _tagged(device: int, tag: str) -> Iterator[None]:
    library = _native.lib()
    outer = library.vmm_thread_tag(device)
    library.vmm_set_thread_tag(device, _native.text(tag))
    try:
        yield
    finally:
        library.vmm_set_thread_tag(device, outer)
