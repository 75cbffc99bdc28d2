"""Finds the process's tensors among the objects that the garbage collector knows."""

import gc
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from . import captures, exports, tensors

_FROZEN_AT_START = 1000  # CPython 3.12 starts with some hundreds.


def tensors_and_storages(objects: Iterable[object]) -> tuple[list[Any], list[Any]]:
    """The tensors on GPUs with their gradients, and the storages on GPUs."""
    found = _instances(list(objects), torch.Tensor, torch.UntypedStorage)
    with tensors.without_subclass_overrides():
        on_gpus = [each for each in found if isinstance(each, torch.Tensor) and each.is_cuda]
        on_gpus += [t.grad for t in on_gpus if t.is_leaf and t.grad is not None]
    storages = [each for each in found if isinstance(each, torch.UntypedStorage) and each.is_cuda]
    return on_gpus, storages


def has_frozen_objects() -> bool:
    return gc.get_freeze_count() > _FROZEN_AT_START


def objects_including_frozen() -> Iterable[object]:
    """`gc.freeze` hides objects from `gc.get_objects`, so this follows references. It is slow."""
    frames = [frame for top in sys._current_frames().values() for frame in _frames_from(top)]
    newest = [*gc.get_objects(), sys.modules, *(dict(frame.f_locals) for frame in frames)]
    found: dict[int, object] = {}
    while newest:
        fresh = {id(each): each for each in filter(gc.is_tracked, newest) if id(each) not in found}
        found |= fresh
        newest = gc.get_referents(*fresh.values())
    return found.values()


def add_earlier_users() -> None:
    """Finds the graphs and the aliases that were made before they could be watched."""
    if not torch.cuda.is_initialized():
        return
    objects = list(objects_including_frozen() if has_frozen_objects() else gc.get_objects())
    for graph in _instances(objects, *captures.graph_types()):
        captures.add_earlier(graph)
    with tensors.without_subclass_overrides():
        for tensor in tensors_and_storages(objects)[0]:
            for storage in tensors.storages_of(tensor):
                if not storage.resizable():
                    exports.add_earlier(storage, tensors.address_of(storage))
    if cupy := sys.modules.get("cupy"):
        for array in _instances(objects, cupy.ndarray):
            exports.add_earlier(array, array.data.ptr)


def _instances(objects: list[object], *kinds: type) -> list[Any]:
    """It asks no object anything, since proxies and lazy modules answer by running code."""
    wanted = {subclass for kind in kinds for subclass in _with_subclasses(kind)}
    return list(itertools.compress(objects, map(wanted.__contains__, map(type, objects))))


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


def _frames_from(frame: Any) -> Iterator[Any]:
    while frame is not None:
        yield frame
        frame = frame.f_back
