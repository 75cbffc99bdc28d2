"""Which tensors a module, an optimizer or another object has."""

import types
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch

_CONTAINERS = (dict, list, tuple, set)
_NO_OWNERS = (type, types.ModuleType, types.FunctionType, types.MethodType)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_OBJECT_DEPTH = 3  # Reaches the layers of the two caches in an encoder-decoder cache.


class Held(NamedTuple):
    """A dense tensor on a GPU, with the storages that hold its bytes."""

    name: str
    tensor: torch.Tensor
    storages: list[torch.UntypedStorage]
    """More than one only for a subclass that wraps other tensors."""
    is_gradient: bool


class Inventory:
    """The tensors and modules of some owners, in the order of `named_parameters`.

    From a module it follows submodules, containers and tensors; from an optimizer, its state; from
    a tensor, its gradient and its attributes. It enters no object whose id is in `others`.
    """

    def __init__(self, owners: list[Any], others: Container[int] = ()) -> None:
        self.tensors: list[Held] = []
        self.modules: list[torch.nn.Module] = []
        self._others = others
        self._seen: dict[int, object] = {}  # It keeps each alive, so that no id is used twice.
        with torch._C.DisableTorchFunctionSubclass():
            for owner in owners:
                if isinstance(owner, torch.nn.Module):
                    self._add_module("", owner)
                elif isinstance(owner, torch.optim.Optimizer):
                    self._add("state", list(owner.state.values()))
                else:
                    self._add("", owner, _OBJECT_DEPTH)

    def _is_new(self, item: object) -> bool:
        if id(item) in self._seen or id(item) in self._others:
            return False
        self._seen[id(item)] = item
        return True

    def _add_module(self, name: str, module: torch.nn.Module | None) -> None:
        if module is None or not self._is_new(module):
            return
        self.modules.append(module)
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            self._add(_join(name, key), tensor)
        for key, child in list(module._modules.items()):
            self._add_module(_join(name, key), child)
        attributes = vars(module)
        for key in sorted(attributes.keys() - _OF_EVERY_MODULE):
            if isinstance(value := attributes.get(key), (*_CONTAINERS, torch.Tensor)):
                self._add(_join(name, key), value)

    def _add(self, name: str, item: Any, depth: int = 0, *, is_gradient: bool = False) -> None:
        if isinstance(item, torch.Tensor):
            if self._is_new(item):
                self._add_tensor(name, item, is_gradient)
        elif isinstance(item, _CONTAINERS):
            if self._is_new(item):
                for key, value in list(_members(item)):
                    self._add(_join(name, key), value, depth)
        elif depth > 0 and _is_plain_object(item) and self._is_new(item):
            self._add(name, vars(item), depth - 1)

    def _add_tensor(self, name: str, tensor: torch.Tensor, is_gradient: bool) -> None:
        if storages := storages_of(tensor):
            self.tensors.append(Held(name or "tensor", tensor, storages, is_gradient))
        if tensor.is_leaf and tensor.grad is not None:
            self._add(_join(name, "grad"), tensor.grad, is_gradient=True)
        for key, value in list(vars(tensor).items()):
            self._add(_join(name, key), value, is_gradient=is_gradient)


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """Those that have memory on a GPU."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [s for each in inner if isinstance(each, torch.Tensor) for s in storages_of(each)]
    if not tensor.is_cuda or tensor.layout != torch.strided:
        return []
    storage = tensor.untyped_storage()
    return [storage] if storage.nbytes() else []


def _members(container: Any) -> Iterator[tuple[object, Any]]:
    return iter(container.items()) if isinstance(container, Mapping) else enumerate(container)


def _is_plain_object(item: object) -> bool:
    has_other_rules = isinstance(item, (torch.nn.Module, torch.optim.Optimizer, *_NO_OWNERS))
    return hasattr(item, "__dict__") and not has_other_rules


def _join(name: str, key: object) -> str:
    part = key if isinstance(key, (str, int)) else type(key).__name__
    return f"{name}.{part}" if name else str(part)
