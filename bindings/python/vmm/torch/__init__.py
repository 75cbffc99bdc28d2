"""Pausable tensors and CUDA graphs.

Each call is about one device, which is the current one by default.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

import torch

from .. import _arena, _results
from .._arena import Arena
from .._options import ArenaOptions, Contents, Size, TagOptions, Tags, names
from .._results import Report
from .._sizes import UNLIMITED
from .._transfer import Transfer
from . import (
    _adoption,
    _checkpoints,
    _contents,
    _entry,
    _loading,
    _offloading,
    _pausing,
    _ranks,
    _sharing,
    _streaming,
    _waking,
)
from ._adoption import audit as _audit
from ._adoption import moving as _moving
from ._adoption.audit import Audit, AuditRow
from ._checkpoints import LoadResult
from ._growable import GrowableTensor
from ._guards import tags as _guarded_tags
from ._internals import graph_pools as _graph_pools
from ._internals import scope as _scope
from ._internals import segments as _segments
from ._loading import CheckpointOptions
from ._module_choice import ModuleChoice, Modules
from ._out_of_memory import OutOfMemory, as_torch_error
from ._residency import Lease, Residency
from ._sharing import SharedTensors
from ._streaming import StreamedWeights

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = [
    "Audit",
    "AuditRow",
    "GrowableTensor",
    "Lease",
    "LoadResult",
    "OutOfMemory",
    "Residency",
    "SharedTensors",
    "Stats",
    "StreamedWeights",
    "adopt",
    "arena",
    "audit",
    "freeze",
    "graph",
    "graph_pool",
    "keep",
    "load_file",
    "load_model",
    "offload",
    "offload_weights",
    "pause",
    "prepare",
    "region",
    "release",
    "resume",
    "resume_async",
    "save_ahead",
    "share",
    "stats",
    "stream_weights",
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
    return Arena.of_process(_entry.enter(device), **options)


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
    Options change those of the tag that they name. What it holds already is never made discardable.
    """

    def find_target() -> _scope.Target:
        target = _entry.enter_tag(device, tag, options)
        return target._replace(threads=_scope.Threads.of(all_threads))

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
    target = _entry.enter_tag(stream and stream.device, tag, options, _scope.Kind.CAPTURE)
    with _graph_pools.capture(cuda_graph, pool, stream, capture_error_mode, target):
        yield


@contextlib.contextmanager
def graph_pool(
    tag: str = "default", pool: tuple[int, int] | None = None, *, device: torch.types.Device = None
) -> Iterator[tuple[int, int]]:
    """For code that captures by itself: what it captures into the yielded pool is in `tag`.

    It is a region too. Give the same pool again for graphs that are to share it.
    """
    target = _entry.enter_tag(device, tag, {}, _scope.Kind.CAPTURE)
    pool = pool or torch.cuda.graph_pool_handle()
    with _graph_pools.open_pool(pool, target), _scope.scope_of(target):
        yield pool


def adopt(owner: object, tag: str = "default", **options: Unpack[TagOptions]) -> int:
    """Moves the tensors of a module, an optimizer or another object into `tag`, on every device.

    They keep their identities and their sharing, but get new addresses. So a tensor that a graph,
    another library or another process may still use stays where it is, with a warning. Tensors that
    the owner gets later are moved by the next pause. Nothing may use the owner during the call.
    It returns the bytes that it has moved.
    """
    return _adoption.adopt(owner, tag, options)


def audit(*owners: object, tags: Tags = None, device: torch.types.Device = None) -> Audit:
    """What a pause of `tags` would leave on the GPU, and why. `owners` give tensors their names."""
    return _audit.audit(list(owners), _entry.enter(device), names(tags))


def share(
    tensors: torch.nn.Module | Mapping[str, torch.Tensor], *, writable: bool = False
) -> SharedTensors:
    """Lets other processes map these tensors, or a module's `state_dict`, with no copy.

    Their tags must be shareable. Those that lie beside other tensors are moved away from them. It
    waits for the device, and keeps no tensor alive.
    """
    return _sharing.share(tensors, "read_write" if writable else "read")


def load_file(
    path: str | os.PathLike[str],
    tag: str = "default",
    *,
    device: torch.types.Device = None,
    variant: str | None = None,
    immutable: bool = False,
    **options: Unpack[TagOptions],
) -> dict[str, torch.Tensor]:
    """Loads a safetensors checkpoint into `tag`, with its own files as the backup.

    `path` is a file, the index of a sharded checkpoint, or a directory that has one of those.
    `immutable` promises that nobody writes to the files, which spares a backup where they cannot be
    protected.
    """
    destination = _loading.TagDestination(device, tag, options, immutable=immutable)
    tensors = _checkpoints.load_file(path, destination, variant=variant)
    destination.guard(tensors.values())
    return tensors


def load_model(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    tag: str = "default",
    *,
    device: torch.types.Device = None,
    variant: str | None = None,
    strict: bool = True,
    dtype: torch.dtype | None = None,
    immutable: bool = False,
    **options: Unpack[TagOptions],
) -> LoadResult:
    """Loads a checkpoint into a model as the model's own library would, and adopts the model.

    By default it goes to the GPU that it is on, or else to the current one.
    """
    with _loading.loading_into(model, device, "load_model") as place:
        destination = _loading.TagDestination(place, tag, options, immutable=immutable)
        result = _checkpoints.load_model(
            model, path, destination, variant=variant, strict=strict, dtype=dtype
        )
    with torch.cuda.device(destination.device):
        adopt(model, tag, **options)
    return result


def stream_weights(
    model: torch.nn.Module,
    budget: Size,
    tag: str = "weights",
    *,
    layers: Modules | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: torch.types.Device = None,
    immutable: bool = False,
    **options: Unpack[CheckpointOptions],
) -> StreamedWeights:
    """Puts a model on the GPU with at most `budget` bytes for its weights, all in `tag`.

    The model is on the CPU or on a GPU, or is loaded from `checkpoint` as by `load_model`. Each of
    the `layers` gets its weights when it is called. By default they are the items of the model's
    outermost lists and sequences of modules. For a model that is streamed already it only changes
    the budget, so the result need not be kept.
    """
    with _loading.loading_into(model, device, "stream_weights") as place:
        source = _loading.source_for(model, checkpoint, options, immutable=immutable)
        choice = ModuleChoice.layers_of(model, layers)
        streamed = StreamedWeights._of(model, tag, place)
        if streamed is not None and (layers is None or streamed._has_layers(choice)):
            streamed.set_budget(budget)
            return streamed
        setup = _streaming.Setup(model, choice, budget, tag, place)
        setup.take_from(source)
    return setup.finish()


def offload_weights(
    model: torch.nn.Module,
    modules: Modules,
    tag: str = "offloaded",
    *,
    resident_tag: str = "weights",
    checkpoint: str | os.PathLike[str] | None = None,
    device: torch.types.Device = None,
    immutable: bool = False,
    **options: Unpack[CheckpointOptions],
) -> None:
    """Puts a model on the GPU with `modules` offloaded in `tag`, and the rest in `resident_tag`.

    The model is on the CPU or on a GPU, or is loaded from `checkpoint` as by `load_model`. The GPU
    needs room for the rest, and for one of the modules.
    """
    with _loading.loading_into(model, device, "offload_weights") as place:
        source = _loading.source_for(model, checkpoint, options, immutable=immutable)
        setup = _offloading.Setup(model, modules, tag, resident_tag, place)
        setup.take_from(source)
    setup.finish()


def offload(tags: Tags, size: Size = UNLIMITED, *, device: torch.types.Device = None) -> Report:
    """Moves about `size` more bytes of the tags to host memory, at the same addresses.

    Tensors and graphs go on working, at the speed of the link. `resume` brings the memory back.
    """
    ordinal, listed = _entry.enter(device), names(tags)
    _prepare_for_pause(ordinal, listed)
    return _offloading.offload(ordinal, listed, size)


def pause(
    tags: Tags = None,
    *,
    device: torch.types.Device = None,
    contents: Contents | None = None,
    group: torch.distributed.ProcessGroup | None = None,
    deep: bool = False,
) -> Report:
    """Waits for the device, saves the live tensors, and gives the memory back.

    It empties PyTorch's cache too. No tensor of the tags may be used until they are resumed.
    `contents` stands in for each tag's own, in this call. Every rank of a `group` must make the
    call, and it succeeds on all or none. With `deep` the process's contexts go too, until the next
    call of this module.
    """
    report = release(tags, UNLIMITED, device=device, contents=contents, group=group)
    if deep:
        _pausing.sleep_deeply()
    return report


def release(
    tags: Tags,
    size: Size,
    *,
    device: torch.types.Device = None,
    contents: Contents | None = None,
    group: torch.distributed.ProcessGroup | None = None,
) -> Report:
    """As `pause`, but of the memory that holds tensors it gives back only about `size`."""

    def release_here(confirm: _ranks.Confirm) -> Report:
        ordinal = _entry.enter(device)
        _prepare_for_pause(ordinal, listed)
        with _pausing.around_pause(ordinal, listed):
            return arena(ordinal).release(
                listed, size, find_unused=_pausing.unused_blocks, contents=contents, confirm=confirm
            )

    listed = names(tags)
    return _ranks.on_all_or_none(group, release_here)


def resume(
    tags: Tags = None,
    *,
    device: torch.types.Device = None,
    group: torch.distributed.ProcessGroup | None = None,
    keep_offloaded: bool = False,
) -> Report:
    """After a failure the tags are still paused, on every rank, and the call can be tried again.

    It brings their offloaded memory back to the GPU too, unless `keep_offloaded` is given.
    """

    def resume_here(confirm: _ranks.Confirm) -> Report:
        ordinal = _entry.enter(device)
        resume_tags = functools.partial(
            arena(ordinal).resume, listed, confirm=confirm, keep_offloaded=keep_offloaded
        )
        with _pausing.around_resume(ordinal, listed):
            _moving.bring_back_from_host()
            report = _pausing.with_room(resume_tags, [ordinal])
        for guard in _guarded_tags.existing_guards(ordinal, listed):
            guard.catch_up()
        return report

    listed = names(tags)
    return _ranks.on_all_or_none(group, resume_here)


def resume_async(tags: Tags = None, *, device: torch.types.Device = None) -> Transfer:
    """Starts a resume. Meanwhile each tensor, layer and graph waits for its bytes, or raises."""
    ordinal, tags = _entry.enter(device), names(tags)
    with _pausing.around_resume(ordinal, tags):
        _moving.bring_back_from_host()
        _pausing.empty_cache_if_short(ordinal, tags)
    with as_torch_error():
        return arena(ordinal).resume_async(tags)


def swap(out: Tags, in_: Tags, *, device: torch.types.Device = None) -> Report:
    """Pauses `out` and resumes `in_` at the same time, even if they do not fit together."""
    ordinal, out, in_ = _entry.enter(device), names(out), names(in_)
    _prepare_for_pause(ordinal, out, apart_from=in_ or ())
    with _pausing.around_resume(ordinal, in_), _pausing.around_pause(ordinal, out):
        swap_tags = functools.partial(
            arena(ordinal).swap, out, in_, find_unused=_pausing.unused_blocks
        )
        return _pausing.with_room(swap_tags, [ordinal])


def prepare(tags: Tags = None, *, device: torch.types.Device = None) -> Report:
    """Gets the backup memory for the live tensors now, so that the next pause is quick."""
    ordinal, tags = _entry.enter(device), names(tags)
    _pausing.trim(ordinal, tags)
    with as_torch_error():
        return arena(ordinal).prepare(tags, find_unused=_pausing.unused_blocks)


def save_ahead(tags: Tags = None, *, device: torch.types.Device = None) -> Report:
    """Saves the live tensors while the device works, so that the next pause copies only changes."""
    ordinal, tags = _entry.enter(device), names(tags)
    _contents.unmark_dead(ordinal)
    with as_torch_error():
        return arena(ordinal).save_ahead(tags, find_unused=_pausing.unused_blocks)


def freeze(tag: str, *, device: torch.types.Device = None) -> None:
    """Makes a tag read-only, so that it is saved only once. `arena().unfreeze` undoes it."""
    ordinal = _entry.enter(device)
    with _pausing.around_pause(ordinal, [tag]):
        arena(ordinal).freeze(tag)


def keep(tensor: torch.Tensor) -> None:
    """Preserves a tensor's storage over pauses, although its tag discards its contents."""
    ordinal, storage = _entry.enter(tensor.device), tensor.untyped_storage()
    _contents.keep(ordinal, storage)
    if (guard := _guarded_tags.guard_around(storage)) is not None:
        guard.add([storage])


def trim(tags: Tags = None, *, device: torch.types.Device = None) -> int:
    """Empties PyTorch's cache, that of the tags included. Returns the bytes that they gave back."""
    ordinal, tags = _entry.enter(device), names(tags)
    before = arena(ordinal).stats(tags).resident_bytes
    _pausing.trim(ordinal, tags, _segments.unless_wasteful)
    return max(before - arena(ordinal).stats(tags).resident_bytes, 0)


def stats(tags: Tags = None, *, device: torch.types.Device = None) -> Stats:
    ordinal, tags = _entry.enter(device), names(tags)
    counters = arena(ordinal).stats(tags)
    tensors = total = 0
    for segment in _segments.snapshot():
        tag = _segments.tag_of(segment) if segment["device"] == ordinal else None
        if tag is not None and (tags is None or tag in tags):
            tensors += segment["allocated_size"]
            total += segment["total_size"]
    return Stats(**vars(counters), tensor_bytes=tensors, dead_bytes=total - tensors)


def _prepare_for_pause(
    device: int, tags: list[str] | None, apart_from: Collection[str] = ()
) -> None:
    """A residency moves the tensors of its models itself, while it has a lease."""
    _guarded_tags.follow_arena(device)
    _contents.unmark_dead(device)
    for guard in _adoption.guards_to_prepare(device, tags):
        if guard.model is None and guard.tag not in apart_from:
            _adoption.take_in_later_tensors(guard)


_entry.watch_pytorch()
_arena.around_process_wakes = _waking.start_transfer
