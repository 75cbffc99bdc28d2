"""The `with` blocks that say where tensors go."""

from __future__ import annotations

import contextlib
import enum
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

import torch

from ..._arena import Arena
from ..._sizes import format_size
from . import _allocator, segments

task_scopes: ContextVar[tuple[int, ...]] = ContextVar("vmm.torch.task_scopes", default=())
"""The serial numbers of the scopes that a task has entered, or has inherited from its parent."""


class Kind(enum.IntEnum):
    """In the order of `Scope::Kind` in scope.hpp, which says what each means."""

    REGION = 0
    CAPTURE = 1
    PLAIN = 2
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
    cover_all_devices: bool


class Target(NamedTuple):
    kind: Kind
    device: int
    tag: str = ""
    threads: Threads = Threads.OWN
    graph_pool: segments.PoolId | None = None
    settings: ThreadSettings | None = None
    keeps_contents: bool = False
    """Its tensors keep their contents although the tag discards them."""


class Scope(_allocator.Scope, contextlib.ContextDecorator):
    """Asks `find_target` each time it is entered. By then the wrappers must be installed."""

    def __init__(self, find_target: Callable[[], Target]) -> None:
        self._find_target = find_target

    def _recreate_cm(self) -> Scope:
        return Scope(self._find_target)

    def _describe(self) -> tuple[int, bool, bool, Target]:
        self._target = target = self._find_target()
        serial = _allocator.new_serial()
        follows_task = target.threads != Threads.ALL and _is_in_task()
        if follows_task:
            inherited = filter(_allocator.is_open, task_scopes.get())
            task_scopes.set((*inherited, serial))
        return serial, follows_task, is_capturing(target.device), target

    def _closed(self, possible_escapes: list[int]) -> None:
        target = self._target
        if sizes := _sizes_outside(target, possible_escapes):
            warnings.warn(_escape_message(target, sum(sizes)), RuntimeWarning, stacklevel=2)


def scope_of(target: Target) -> Scope:
    return Scope(lambda: target)


def is_capturing(device: int) -> bool:
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


def _is_in_task() -> bool:
    """Every event loop sets this hook while it runs: asyncio's, uvloop's and Trio's."""
    return sys.get_asyncgen_hooks().firstiter is not None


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
        for segment in segments.snapshot()
        for address, size, is_live in segments.blocks_of(segment)
        if address in outside and (is_live or target.kind == Kind.CAPTURE)
    ]


def _escape_message(target: Target, size: int) -> str:
    fact = f'{format_size(size)} made meanwhile is outside tag "{target.tag}"'
    if target.kind == Kind.CAPTURE:
        return f"{fact}: the graph uses a MemPool, or shares a pool with graphs outside the tag"
    return (
        f"{fact}, and will not pause with it. If other threads made it, as in a backward pass, "
        "give the region all_threads=True, or all_threads=False to leave them out. "
        "A region covers one device, and no MemPool or plain graph inside it"
    )
