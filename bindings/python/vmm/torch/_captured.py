"""Which storages a graph may have captured. A pause must not move those."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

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
        if not is_pool_of_compiler(pool, torch.cuda.current_device()):
            _storages_of_graphs[graph] = weakref.WeakSet(list_storages())
        return begin(graph, pool, *arguments, **keywords)

    torch.cuda.CUDAGraph.capture_begin = capture_begin


def may_be_captured(storage: torch.UntypedStorage) -> bool:
    return any(storage in storages for storages in list(_storages_of_graphs.values()))


def is_pool_of_compiler(pool: object, device: int) -> bool:
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    manager = trees and trees.get_manager(device, create_if_none_exists=False)
    return manager is not None and pool == manager.cuda_graphs_thread_pool
