"""Pausable tensors and CUDA graphs.

Each call is about one device, which is the current one by default.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from .. import _errors, _results
from .._arena import Arena
from .._options import ArenaOptions, Contents, Size, TagOptions, Tags, names
from .._results import Report
from .._sizes import UNLIMITED
from .._text import text
from . import _graphs, _install, _kept, _pausing, _safetensors, _scope, _segments
from ._out_of_memory import OutOfMemory, as_torch_error

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = [
    "OutOfMemory",
    "Stats",
    "arena",
    "freeze",
    "graph",
    "keep",
    "load_file",
    "pause",
    "prepare",
    "region",
    "release",
    "resume",
    "save_ahead",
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


def region(
    tag: str = "default",
    *,
    device: torch.types.Device = None,
    all_threads: bool | None = None,
    **options: Unpack[TagOptions],
) -> _scope.Scope:
    """Puts the tensors that this thread, or this task, makes on `device` in `tag`. Regions nest.

    With `all_threads` it also holds for every thread that is in no region of its own. Unless that
    is given, as true or as false, what other threads make meanwhile and keep is warned of.
    If any options are given, they replace all of the tag's.
    """

    def find_target() -> _scope.Target:
        ordinal = _ordinal(device)
        _configure(ordinal, tag, options)
        return _scope.Target(_scope.Kind.REGION, ordinal, tag, _scope.Threads.of(all_threads))

    return _scope.Scope(find_target)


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
    ordinal = _graphs.capture_device(stream)
    _configure(ordinal, tag, options)
    target = _scope.Target(_scope.Kind.CAPTURE, ordinal, tag)
    with _graphs.capture(cuda_graph, pool, stream, capture_error_mode, target):
        yield


def load_file(
    path: str | os.PathLike[str],
    tag: str = "default",
    *,
    device: torch.types.Device = None,
    **options: Unpack[TagOptions],
) -> dict[str, torch.Tensor]:
    """Loads a safetensors checkpoint into `tag`, with its own files as the backup.

    `path` is a file, the index of a sharded checkpoint, or a directory that has one of those.
    """
    ordinal = _ordinal(device)
    shards = _safetensors.shards_of(path)
    with region(tag, device=ordinal, all_threads=False, **options):
        tensors = {
            entry.name: torch.empty(entry.shape, dtype=entry.dtype, device=f"cuda:{ordinal}")
            for shard in shards
            for entry in shard.entries
        }
    for shard in shards:
        ranges = [(tensors[e.name].data_ptr(), e.size, e.offset) for e in shard.entries]
        with as_torch_error():
            arena(ordinal).load_all(shard.path, ranges)
        shard.check_unchanged()
    return tensors


def pause(
    tags: Tags = None, *, device: torch.types.Device = None, contents: Contents | None = None
) -> Report:
    """Waits for the device, saves the live tensors, and gives the memory back.

    It empties PyTorch's cache too. No tensor of the tags may be used until they are resumed.
    `contents` stands in for each tag's own, in this call.
    """
    return release(tags, UNLIMITED, device=device, contents=contents)


def release(
    tags: Tags, size: Size, *, device: torch.types.Device = None, contents: Contents | None = None
) -> Report:
    """As `pause`, but of the memory that holds tensors it gives back only about `size`."""
    ordinal, tags = _ordinal(device), names(tags)
    _kept.unmark_dead(ordinal)
    with _pausing.around_pause(ordinal, tags):
        return arena(ordinal).release(tags, size, unused=_pausing.unused_blocks, contents=contents)


def resume(tags: Tags = None, *, device: torch.types.Device = None) -> Report:
    """After a failure the tags are still paused, and the call can be tried again."""
    ordinal, tags = _ordinal(device), names(tags)
    with _pausing.around_resume(ordinal, tags):
        return _pausing.with_room(lambda: arena(ordinal).resume(tags), [ordinal])


def swap(out: Tags, in_: Tags, *, device: torch.types.Device = None) -> Report:
    """Pauses `out` and resumes `in_` at the same time, even if they do not fit together."""
    ordinal, out, in_ = _ordinal(device), names(out), names(in_)
    _kept.unmark_dead(ordinal)
    with _pausing.around_resume(ordinal, in_), _pausing.around_pause(ordinal, out):
        swap_tags = functools.partial(arena(ordinal).swap, out, in_, unused=_pausing.unused_blocks)
        return _pausing.with_room(swap_tags, [ordinal])


def prepare(tags: Tags = None, *, device: torch.types.Device = None) -> Report:
    """Gets the backup memory for the live tensors now, so that the next pause is quick."""
    ordinal, tags = _ordinal(device), names(tags)
    _pausing.trim(ordinal, tags)
    with as_torch_error():
        return arena(ordinal).prepare(tags, unused=_pausing.unused_blocks)


def save_ahead(tags: Tags = None, *, device: torch.types.Device = None) -> Report:
    """Saves the live tensors while the device works, so that the next pause copies only changes."""
    ordinal, tags = _ordinal(device), names(tags)
    _kept.unmark_dead(ordinal)
    with as_torch_error():
        return arena(ordinal).save_ahead(tags, unused=_pausing.unused_blocks)


def freeze(tag: str, *, device: torch.types.Device = None) -> None:
    """Makes a tag read-only, so that it is saved only once. `arena().unfreeze` undoes it."""
    ordinal = _ordinal(device)
    with _pausing.around_pause(ordinal, [tag]):
        arena(ordinal).freeze(tag)


def keep(tensor: torch.Tensor) -> None:
    """Preserves a tensor's storage over pauses, although its tag discards its contents."""
    _kept.keep(_ordinal(tensor.device), tensor.untyped_storage())


def trim(tags: Tags = None, *, device: torch.types.Device = None) -> int:
    """Empties PyTorch's cache, that of the tags included. Returns the bytes that they gave back."""
    ordinal, tags = _ordinal(device), names(tags)
    before = arena(ordinal).stats(tags).resident_bytes
    _pausing.trim(ordinal, tags, _segments.unless_wasteful)
    return max(before - arena(ordinal).stats(tags).resident_bytes, 0)


def stats(tags: Tags = None, *, device: torch.types.Device = None) -> Stats:
    ordinal, tags = _ordinal(device), names(tags)
    counters = arena(ordinal).stats(tags)
    tensors = total = 0
    for segment in _segments.snapshot():
        tag = _segments.tag_of(segment) if segment["device"] == ordinal else None
        if tag is not None and (tags is None or tag in tags):
            tensors += segment["allocated_size"]
            total += segment["total_size"]
    return Stats(**vars(counters), tensor_bytes=tensors, dead_bytes=total - tensors)


def _ordinal(device: torch.types.Device) -> int:
    if isinstance(device, int):
        return device
    named = torch.device("cuda" if device is None else device)
    if named.type != "cuda":
        raise _errors.InvalidArgument(f"{named} is not a GPU")
    return int(torch.cuda.current_device() if named.index is None else named.index)


def _configure(device: int, tag: str, options: TagOptions) -> None:
    text(tag)  # Refuses what can be no tag.
    _install.install()
    owner = Arena.of_process(device)  # Not later: opening it would break a capture.
    if options:
        owner.configure(tag, **options)
