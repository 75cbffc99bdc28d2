"""Puts the memory of a graph's pool in a tag."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..._arena import Arena
from ..._errors import InvalidState
from . import _allocator
from .scope import Kind, Scope, Target, scope_of

_workspaces_of_graphs: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def capture(graph: Any, pool: Any, stream: Any, mode: str, target: Target) -> Iterator[None]:
    """`torch.cuda.graph` into `pool` itself, whose new segments go to the target's tag."""
    pool = pool or torch.cuda.graph_pool_handle()
    with (
        open_pool(pool, target),
        torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode=mode),
        scope_of(target),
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
    return scope_of(Target(Kind.NONE, target.device, graph_pool=pool_id))
