"""The `with` blocks that say where tensors go."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._arena import Arena
from .._errors import InvalidState
from .._sizes import format_size
from . import _allocator, _install, _segments


class Kind(enum.IntEnum):
    """In the order of `Scope::Kind` in scope.hpp, which says what each means."""

    REGION = 0
    CAPTURE = 1
    ORDINARY = 2
    NONE = 3


class Threads(enum.IntEnum):
    OWN_AND_REPORT_OTHERS = 0
    OWN = 1
    ALL = 2

    @classmethod
    def of(cls, all_threads: bool | None) -> Threads:
        return (
            cls.OWN_AND_REPORT_OTHERS
            if all_threads is None
            else cls.ALL
            if all_threads
            else cls.OWN
        )


class ThreadSettings(NamedTuple):
    """The drop-in's settings, and the addresses of the C functions in scope.hpp that use them."""

    exchange: int
    tag: int
    values: bytes


class Target(NamedTuple):
    kind: Kind
    device: int
    tag: str = ""
    threads: Threads = Threads.OWN
    graph_pool: _segments.PoolId | None = None
    settings: ThreadSettings | None = None


class Scope(_allocator.Scope, contextlib.ContextDecorator):
    """Asks `find_target` each time it is entered."""

    def __init__(self, find_target: Callable[[], Target]) -> None:
        self._find_target = find_target

    def _recreate_cm(self) -> Scope:
        return Scope(self._find_target)

    def _describe(self) -> tuple[int, bool, bool, Target]:
        _install.install()
        torch.cuda.init()
        self._target = target = self._find_target()
        serial = _allocator.new_serial()
        follows_task = target.threads != Threads.ALL and _is_in_task()
        if follows_task:
            inherited = filter(_allocator.is_open, _install.task_scopes.get())
            _install.task_scopes.set((*inherited, serial))
        return serial, follows_task, is_capturing(target.device), target

    def _closed(self, possible_escapes: list[int]) -> None:
        target = self._target
        if target.kind == Kind.ORDINARY and not is_capturing(target.device):
            _allocator.empty_cache()
        elif sizes := _sizes_outside(target, possible_escapes):
            warnings.warn(_escape_message(target, sum(sizes)), RuntimeWarning, stacklevel=2)


_workspaces_of_graphs: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def capture(
    graph: Any, pool: Any, stream: Any, mode: str, inside: Target, outside: ThreadSettings | None
) -> Iterator[None]:
    """`torch.cuda.graph` into `pool` itself, whose new segments go to the tag of `inside`."""
    arena = Arena.of_process(inside.device)
    if arena.is_paused(inside.tag) or arena.is_frozen(inside.tag):
        raise InvalidState(f'tag "{inside.tag}" is paused or frozen')
    _install.install()
    _allocator.empty_cache()  # A pool whose graphs are all gone must go before it can be made anew.
    pool = pool or torch.cuda.graph_pool_handle()
    pool_id = pool.id if isinstance(pool, torch.cuda.MemPool) else tuple(pool)
    # What PyTorch makes for itself when a capture begins, such as the random generator's state,
    # serves later graphs too. So it belongs to no tag.
    around = Target(Kind.NONE, inside.device, graph_pool=pool_id, settings=outside)
    with (
        Scope(lambda: around),
        torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode=mode),
        Scope(lambda: inside),
    ):
        yield
    _workspaces_of_graphs[graph] = _allocator.share_untagged_workspaces()


def capture_device(stream: Any) -> int:
    return int(torch.cuda.current_device() if stream is None else stream.device.index)


def is_capturing(device: int) -> bool:
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


def _is_in_task() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:  # No loop is running.
        return False


def _sizes_outside(target: Target, addresses: list[int]) -> list[int]:
    """Of the blocks at these addresses that are still in use, and are not in the target's tag."""
    if not addresses:
        return []
    arena = Arena.of_process(target.device)
    outside = {
        address
        for address in set(addresses).difference(_allocator.workspaces())
        if (found := arena.find(address)) is None or found.tag != target.tag
    }
    if not outside:
        return []
    return [
        size
        for segment in _segments.snapshot()
        for address, size, is_live in _segments.blocks_of(segment)
        if address in outside and (is_live or target.kind == Kind.CAPTURE)
    ]


def _escape_message(target: Target, size: int) -> str:
    fact = f'{format_size(size)} made meanwhile is outside tag "{target.tag}"'
    if target.kind == Kind.CAPTURE:
        return f"{fact}: the graph shares a pool with graphs of another tag, or of none"
    return (
        f"{fact}, and will not pause with it. If other threads made it, as in a backward pass, "
        "give the region all_threads=True, or all_threads=False to leave them out. "
        "A MemPool or a plain graph inside a region keeps its own memory"
    )
