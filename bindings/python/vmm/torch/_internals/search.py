"""Finds the process's tensors among the objects that the garbage collector knows."""

import contextlib
import functools
import gc
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from . import captures, exports, tensors

_FROZEN_AT_START = 1000  # CPython 3.12 starts with some hundreds.


def tensors_and_storages(objects: Iterable[object]) -> tuple[list[Any], list[Any]]:
    """Those on GPUs, with the tensors that only gradients, autograd and TorchScript lead to."""
    found = _instances(list(objects), torch.Tensor, torch.UntypedStorage, *_script_module_types())
    storages = [each for each in found if isinstance(each, torch.UntypedStorage) and each.is_cuda]
    with tensors.without_subclass_overrides():
        all_ = [each for each in found if isinstance(each, torch.Tensor)]
        for module in (each for each in found if isinstance(each, torch.nn.Module)):
            with contextlib.suppress(AttributeError, RuntimeError):  # It is still being made.
                all_ += *module.parameters(False), *module.buffers(False)
        all_ += [tensor.grad for tensor in all_ if tensor.is_leaf and tensor.grad is not None]
        all_ += _saved_for_backward(set(map(_grad_fn_of, all_)))
        return [tensor for tensor in all_ if tensor.is_cuda], storages


def _script_module_types() -> list[type]:
    return [*filter(None, [getattr(torch.jit, "RecursiveScriptModule", None)])]


def _grad_fn_of(tensor: torch.Tensor) -> object:
    """PyTorch would make that of a view anew, or raise, if its base has been written to."""
    return (tensor._base if tensor._is_view() else tensor).grad_fn


def _saved_for_backward(nodes: set[Any]) -> list[torch.Tensor]:
    """It runs no hook of `saved_tensors_hooks`, which would recompute or copy."""
    saved, seen, waiting = [], nodes | {None}, list(nodes - {None})
    while waiting:
        node = waiting.pop()
        kind: Any = type(node)
        with contextlib.suppress(RuntimeError):  # A backward pass has freed them.
            for name in _names_of_saved(kind):
                values = getattr(node, name)
                saved += [
                    each.data
                    for each in (values if isinstance(values, tuple) else [values])
                    if each
                ]
        following = {each for each, _ in node.next_functions} - seen
        seen |= following
        waiting += following
    return [each for each in saved if isinstance(each, torch.Tensor)]


@functools.lru_cache(maxsize=4096)
def _names_of_saved(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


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
