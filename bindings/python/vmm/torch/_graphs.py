"""Captures: where a graph's memory goes, and what PyTorch makes for all graphs."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._arena import Arena
from .._errors import InvalidState
from . import _allocator
from ._scope import Kind, Scope, Target

default_pool_is_pausable = False
"""The drop-in sets it when all of a process's memory is in a tag."""

_workspaces_of_graphs: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def capture(graph: Any, pool: Any, stream: Any, mode: str, target: Target) -> Iterator[None]:
    """`torch.cuda.graph` into `pool` itself, whose new segments go to the target's tag."""
    pool = pool or torch.cuda.graph_pool_handle()
    with (
        open_pool(pool, target),
        torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode=mode),
        Scope(lambda: target),
    ):
        yield
    _workspaces_of_graphs[graph] = _allocator.share_untagged_workspaces()


def open_pool(pool: Any, target: Target) -> Scope:
    """Makes the pool, unless it exists, in such a way that its segments can go to a tag."""
    arena = Arena.of_process(target.device)
    if arena.is_paused(target.tag) or arena.is_frozen(target.tag):
        raise InvalidState(f'tag "{target.tag}" is paused or frozen')
    _allocator.empty_cache()  # A pool whose graphs are all gone must go before it can be made anew.
    pool_id = pool.id if isinstance(pool, torch.cuda.MemPool) else tuple(pool)
    return Scope(lambda: Target(Kind.NONE, target.device, graph_pool=pool_id))


def capture_device(stream: Any) -> int:
    return int(torch.cuda.current_device() if stream is None else stream.device.index)


def keep_generator_states_outside_tags() -> None:
    """A random generator's first graph makes tensors that every later capture writes to."""
    for name in ("capture_begin", "register_generator_state"):
        setattr(torch.cuda.CUDAGraph, name, _outside_tags(getattr(torch.cuda.CUDAGraph, name)))


def _outside_tags(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def wrapper(*arguments: object, **keywords: object) -> object:
        kind = Kind.PLAIN if default_pool_is_pausable else Kind.NONE
        with Scope(lambda: Target(kind, torch.cuda.current_device())):
            return method(*arguments, **keywords)

    return wrapper
