"""What is done to PyTorch's allocator around a pause or a resume, for both front ends."""

import contextlib
import gc
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

import torch

from .. import _errors
from .._arena import Arena
from . import _allocator, _install, _scope, _segments
from ._out_of_memory import as_torch_error

T = TypeVar("T")
Names = Collection[str] | None


def trim(device: int, tags: Names, policy: _segments.Policy = _segments.if_cheap) -> None:
    """Gives back the tags' workspaces and empty segments, and PyTorch's own cache."""
    if _scope.is_capturing(device):
        raise _errors.InvalidState("memory cannot be given back while a graph is being captured")
    if not _install.try_install():
        torch.cuda.empty_cache()
        return
    _withdraw_workspaces(device, tags)
    _allocator.free_placeholders()
    _segments.retire(policy, device, tags)
    _allocator.empty_cache()


@contextlib.contextmanager
def around_pause(device: int, tags: Names) -> Iterator[None]:
    """Also for a freeze: afterwards the tags cannot be written to."""
    trim(device, tags)
    try:
        with as_torch_error():
            yield
    finally:
        if _install.try_install():  # Another thread may have made one since.
            _withdraw_workspaces(device, tags)


def unused_blocks() -> list[tuple[int, int]]:
    return _segments.unused_blocks() if _install.try_install() else []


@contextlib.contextmanager
def around_resume(device: int, tags: Names) -> Iterator[None]:
    """Spares the resume the segments whose tensors have died since the pause."""
    if not _install.try_install():
        yield
        return
    if not _scope.is_capturing(device):
        had_placeholders = _allocator.free_placeholders()
        if _segments.retire(_segments.if_cheap, device, tags) or had_placeholders:
            _allocator.empty_cache()
    yield
    _allocator.free_placeholders()


def empty_cache_if_short(device: int, tags: Names) -> None:
    """For a wake in the background, which cannot ask PyTorch for the room itself."""
    arena = Arena.of_process(device)
    if arena.stats(tags).paused_bytes > arena.device.memory_info().free:
        torch.cuda.empty_cache()


def with_room(call: Callable[[], T], devices: Iterable[int]) -> T:
    """If `call` runs out of device memory, frees what PyTorch can spare and tries again."""

    def empty_caches(size: int) -> None:
        gc.collect()
        torch.cuda.ipc_collect()  # Blocks that other processes had, and have let go of.
        torch.cuda.empty_cache()

    def retire_pools(size: int) -> None:
        for device in devices if _install.try_install() else ():
            if _segments.retire_to_fit(device, size):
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
