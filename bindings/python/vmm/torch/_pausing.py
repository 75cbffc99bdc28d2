"""What is done to PyTorch's allocator around a pause or a resume, for every front end."""

import contextlib
import gc
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

import torch

from .. import _captures, _errors
from .._arena import Arena
from ._internals import _allocator, allocator, imports, scope, segments, waits
from ._out_of_memory import as_torch_error

T = TypeVar("T")
Names = Collection[str] | None


def trim(device: int, tags: Names, policy: segments.Policy = segments.if_cheap) -> None:
    """Gives back the tags' workspaces and empty segments, and PyTorch's own cache."""
    if scope.is_capturing(device):
        raise _errors.InvalidState("memory cannot be given back while a graph is being captured")
    with _captures.excluded(device):
        if not allocator.try_install():
            torch.cuda.empty_cache()
            return
        _withdraw_workspaces(device, tags)
        _allocator.free_placeholders()
        segments.retire(policy, device, tags)
        _allocator.empty_cache()


def empty_cache(device: int) -> None:
    """Once other threads' captures have ended. During this thread's own it does nothing."""
    if not scope.is_capturing(device):
        with _captures.excluded(device), torch.cuda.device(device):
            torch.cuda.empty_cache()


@contextlib.contextmanager
def around_pause(device: int, tags: Names) -> Iterator[None]:
    """Also for a freeze: afterwards the tags cannot be written to."""
    trim(device, tags)
    try:
        with as_torch_error():
            yield
    finally:
        if allocator.try_install():  # Another thread may have made one since.
            _withdraw_workspaces(device, tags)


def sleep_deeply() -> None:
    """After a pause, which stands if this fails."""
    try:
        if (importer := imports.importer()) is not None:
            raise _errors.Unavailable(
                f"the driver could not restore this process, since {importer}"
            )
        waits.begin_deep_sleep()
    except _errors.Unavailable as error:
        error.args = (f"the tags are paused, but the context stays: {error}",)
        raise


def unused_blocks() -> list[tuple[int, int]]:
    return segments.unused_blocks() if allocator.try_install() else []


@contextlib.contextmanager
def around_resume(device: int, tags: Names) -> Iterator[None]:
    """Spares the resume the segments whose tensors have died since the pause."""
    if not allocator.try_install():
        yield
        return
    if not scope.is_capturing(device):
        had_placeholders = _allocator.free_placeholders()
        if segments.retire(segments.if_cheap, device, tags) or had_placeholders:
            with _captures.excluded(device):
                _allocator.empty_cache()
    yield
    _allocator.free_placeholders()


def empty_cache_if_short(device: int, tags: Names) -> None:
    """For a wake in the background, which cannot ask PyTorch for the room itself."""
    arena = Arena.of_process(device)
    if arena.stats(tags).paused_bytes > arena.device.memory_info().free:
        empty_cache(device)


def with_room(call: Callable[[], T], devices: Iterable[int]) -> T:
    """If `call` runs out of device memory, frees what PyTorch can spare and tries again."""

    def empty_caches(size: int) -> None:
        gc.collect()
        torch.cuda.ipc_collect()  # Blocks that other processes had, and have let go of.
        for device in devices:
            empty_cache(device)

    def retire_pools(size: int) -> None:
        for device in devices if allocator.try_install() else ():
            if not scope.is_capturing(device) and segments.retire_to_fit(device, size):
                with _captures.excluded(device):
                    _allocator.empty_cache()

    with as_torch_error():
        for make_room in (empty_caches, retire_pools):
            try:
                return call()
            except _errors.OutOfMemory as error:
                if error.resource not in ("device", "quota"):
                    raise
                size = error.requested
            make_room(size)
        return call()


def _withdraw_workspaces(device: int, tags: Names) -> None:
    for tag in [None] if tags is None else tags:
        _allocator.withdraw_workspaces(device, tag)
