"""Which tensors a module, an optimizer or another object has."""

import collections
import contextlib
import functools
import types
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from .._internals import modules, tensors

_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_NO_OWNERS = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.optim.Optimizer)
_HOLD_NOTHING = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_DEPTH_FROM_OWNER = 3  # Reaches the layers of the two caches in an encoder-decoder cache.
_DEPTH_FROM_PART = 2  # Reaches the nested quantisation state of bitsandbytes.

Path = tuple[Any, ...]
"""Empty, or the path of the holder and a key. Few are ever made into names."""


class Held(NamedTuple):
    """A tensor on a GPU, with the storages that hold its bytes."""

    path: Path
    tensor: torch.Tensor
    storages: list[torch.UntypedStorage]
    """More than one for a sparse tensor, and for a subclass that declares its parts."""
    is_gradient: bool

    @property
    def name(self) -> str:
        keys, path = [], self.path
        while path:
            path, key = path
            keys.append(str(key) if isinstance(key, (str, int)) else type(key).__name__)
        return ".".join(reversed(keys)) or "tensor"


Storages = dict[torch.UntypedStorage, Held]
"""Each with the first tensor that has it."""


class Inventory:
    """The tensors and modules of some owners, in the order of `named_parameters`.

    From a module it follows submodules and attributes; from an optimizer, its state; from a tensor,
    its gradient and its attributes. It enters no object whose id is in `others`. A module that is
    no submodule is entered only as an attribute of an owner whose id is in `with_modules`.
    """

    def __init__(
        self, owners: Iterable[Any], others: Container[int] = (), with_modules: Container[int] = ()
    ) -> None:
        self.tensors: list[Held] = []
        self.modules: list[torch.nn.Module] = []
        self.top_modules: list[torch.nn.Module] = []
        self.opaque: list[Held] = []
        """Tensors that say they are on a GPU, and in which no memory was found."""
        self._others = others
        self._seen: dict[int, object] = {}  # It keeps each alive, so that no id is used twice.
        with tensors.without_subclass_overrides():
            for owner in owners:
                self._add_owner(owner, has_modules=id(owner) in with_modules)

    def storages_by_device(self) -> dict[int, Storages]:
        by_device: dict[int, Storages] = {}
        for held in self.tensors:
            for storage in held.storages:
                by_device.setdefault(storage.device.index, {}).setdefault(storage, held)
        return by_device

    def _add_owner(self, owner: Any, *, has_modules: bool) -> None:
        if isinstance(owner, torch.nn.Module):
            self.top_modules.append(owner)
            self._add_module((), owner)
        elif isinstance(owner, torch.optim.Optimizer):
            self._add(((), "state"), list(owner.state.values()), _DEPTH_FROM_PART)
        else:
            for key, module in modules_among_attributes(owner) if has_modules else ():
                self.top_modules.append(module)
                self._add_module(((), key), module)
            self._add((), owner, _DEPTH_FROM_OWNER)

    def _is_new(self, item: object) -> bool:
        if id(item) in self._seen or id(item) in self._others:
            return False
        self._seen[id(item)] = item
        return True

    def _add_module(self, path: Path, module: torch.nn.Module | None) -> None:
        if module is None or not self._is_new(module):
            return
        self.modules.append(module)
        for key, tensor in modules.own_tensors(module):
            if tensor is not None and self._is_new(tensor):
                self._add_tensor((path, key), tensor, is_gradient=False)
        for key, child in list(modules.child_table(module).items()):
            self._add_module((path, key), child)
        attributes = vars(module)
        for key in sorted(attributes.keys() - modules.STANDARD_ATTRIBUTES):
            if type(value := attributes.get(key)) not in _HOLD_NOTHING:
                self._add((path, key), value, _DEPTH_FROM_PART)

    def _add(self, path: Path, item: Any, depth: int, *, is_gradient: bool = False) -> None:
        kind: Any = type(item)  # A proxy may answer `isinstance` by running code.
        if issubclass(kind, torch.Tensor):
            if self._is_new(item):
                self._add_tensor(path, item, is_gradient=is_gradient)
        elif issubclass(kind, _CONTAINERS):
            if self._is_new(item):
                members = item.items() if isinstance(item, Mapping) else enumerate(item)
                self._add_members(path, members, depth, is_gradient=is_gradient)
        elif depth > 0 and _is_plain_class(kind) and self._is_new(item):
            self._add_members(
                path, _attributes_of(item).items(), depth - 1, is_gradient=is_gradient
            )

    def _add_members(
        self, path: Path, members: Iterable[tuple[object, Any]], depth: int, *, is_gradient: bool
    ) -> None:
        for key, value in list(members):
            if type(value) not in _HOLD_NOTHING:
                self._add((path, key), value, depth, is_gradient=is_gradient)

    def _add_tensor(self, path: Path, tensor: torch.Tensor, *, is_gradient: bool) -> None:
        count, held = (
            len(self.tensors),
            Held(path, tensor, tensors.storages_of(tensor), is_gradient),
        )
        if held.storages:
            self.tensors.append(held)
        if attributes := _attributes_of(tensor):
            self._add_members(path, attributes.items(), _DEPTH_FROM_PART, is_gradient=is_gradient)
        if len(self.tensors) == count and tensor.is_cuda and _may_hide_memory(tensor):
            self.opaque.append(held)
        if tensor.is_leaf and tensor.grad is not None:
            self._add((path, "grad"), tensor.grad, 0, is_gradient=True)


def modules_among_attributes(item: object) -> list[tuple[str, torch.nn.Module]]:
    attributes = _attributes_of(item).items()
    return [(key, value) for key, value in attributes if isinstance(value, torch.nn.Module)]


def _may_hide_memory(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return is_wrapper and not hasattr(tensor, "__tensor_flatten__") and tensor.numel() != 0


@functools.lru_cache(maxsize=4096)
def _is_plain_class(kind: type) -> bool:
    return not issubclass(kind, (torch.nn.Module, *_NO_OWNERS))


@functools.lru_cache(maxsize=4096)
def _slots_of(kind: type) -> list[Any]:
    return [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _attributes_of(item: object) -> dict[str, Any]:
    kind: Any = type(item)
    attributes: dict[str, Any] = (
        object.__getattribute__(item, "__dict__") if kind.__dictoffset__ else {}
    )
    for slot in _slots_of(kind):
        with contextlib.suppress(AttributeError):  # It is not set.
            attributes = {**attributes, slot.__name__: slot.__get__(item)}
    return attributes
