"""Which storages a graph may have captured. A pause must not move those."""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

_COMPILER = "torch._inductor.cudagraph_trees"

_pools_of_compiler: set[object] = set()
_storages_of_graphs: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def watch(list_storages: Callable[[], Iterable[torch.UntypedStorage]]) -> None:
    """From now on, each capture is taken to use all that the function lists when it begins."""
    begin = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(begin)
    def capture_begin(graph: Any, pool: Any = None, *arguments: Any, **keywords: Any) -> Any:
        # torch.compile checks the addresses before each replay, and captures again if need be.
        if any(
            frame.f_globals.get("__name__") == _COMPILER
            for frame, _ in traceback.walk_stack(sys._getframe())
        ):
            _pools_of_compiler.add(pool)
        else:
            _storages_of_graphs[graph] = weakref.WeakSet(list_storages())
        return begin(graph, pool, *arguments, **keywords)

    torch.cuda.CUDAGraph.capture_begin = capture_begin


def may_be_captured(storage: torch.UntypedStorage) -> bool:
    return any(storage in storages for storages in list(_storages_of_graphs.values()))


def is_pool_of_compiler(pool: object, device: int) -> bool:
    """Of captures that were not watched, it knows only those that this thread has compiled."""
    of_this_thread = getattr(sys.modules.get(_COMPILER), "local", None)
    container = getattr(of_this_thread, "tree_manager_containers", {}).get(device)
    manager = container and container.tree_manager
    return pool in _pools_of_compiler or bool(manager and pool == manager.cuda_graphs_thread_pool)
