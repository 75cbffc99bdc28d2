"""Makes tensors and modules wait for their bytes while a tag is on its way back.

A forbidden storage can only raise. So for the time of a wake, a tensor has its class replaced by a
subclass with a `__torch_function__`, and a module has a forward pre-hook.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from .._internals import modules, tensors
from .module_guards import ModuleChanges

_METADATA = frozenset(
    """
    __len__ _backward_hooks _base _cdata _grad _version device dim dtype element_size
    get_device grad grad_dtype grad_fn is_complex is_contiguous is_cpu is_cuda is_floating_point
    is_inference is_leaf is_meta is_nested is_quantized is_sparse itemsize layout names nbytes ndim
    ndimension nelement numel output_nr register_hook register_post_accumulate_grad_hook
    requires_grad requires_grad_ retains_grad shape size storage_offset stride
    """.split()  # noqa: SIM905
)
"""The functions and properties that neither touch a tensor's bytes nor make a view of them."""


class Guard(Protocol):
    def before_use(self) -> None: ...
    def wait_for(self, storages: list[torch.UntypedStorage] | None) -> bool: ...
    def error(self) -> Exception: ...


class Waiters:
    """Its guard's lock covers `put_on` and `take_off_all`."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._subclasses: dict[type, type] = {}
        self._tensors: list[weakref.ref[Any]] = []
        self._modules = ModuleChanges(guard.before_use)

    def put_on(self, waiting: Iterable[torch.Tensor], owners: Iterable[torch.nn.Module]) -> None:
        self.take_off_all()
        for tensor in waiting:
            if _waiters_of(tensor) is None:
                self._tensors.append(weakref.ref(tensor))
                tensor.__class__ = self._subclass_of(type(tensor))
        for module in owners if self._tensors else ():
            # Extensions that are called with no dispatch get their tensors from a module.
            if modules.may_use_any_tensor(module):
                self._modules.add_pre_hook(module, lambda *_: self._guard.before_use())
            elif self._own_tensors(module):
                self._modules.add_pre_hook(
                    module, lambda module, _: self.wait_for(self._own_tensors(module))
                )

    def take_off_all(self) -> None:
        self._take_off(reference() for reference in self._tensors)
        self._tensors.clear()
        self._modules.undo()

    def wait_for(self, waiting: list[torch.Tensor]) -> None:
        with tensors.without_subclass_overrides():
            storages = [storage for tensor in waiting for storage in tensors.storages_of(tensor)]
        if waiting and not self._guard.wait_for(storages):
            raise self._guard.error()
        self._take_off(waiting)

    def _take_off(self, waiting: Iterable[torch.Tensor | None]) -> None:
        for tensor in waiting:
            kind: Any = type(tensor)
            if vars(kind).get("_vmm_waiters") is self:
                tensor.__class__ = kind.__base__

    def _own_tensors(self, module: torch.nn.Module) -> list[torch.Tensor]:
        return [tensor for _, tensor in modules.own_tensors(module) if _waiters_of(tensor) is self]

    def _subclass_of(self, base: type) -> type:
        if base not in self._subclasses:
            members = {
                "__slots__": (),
                "__torch_function__": classmethod(_intercept),
                "__deepcopy__": _after_wait("__deepcopy__"),
                "__reduce_ex__": _after_wait("__reduce_ex__"),
                "_vmm_waiters": self,
            }
            self._subclasses[base] = type(base.__name__, (base,), members)
        return self._subclasses[base]


def _waiters_of(item: object) -> Waiters | None:
    return getattr(type(item), "_vmm_waiters", None)


def _after_wait(name: str) -> Callable[..., object]:
    """These read the tensor's class before they call any function that is intercepted."""

    def method(tensor: torch.Tensor, *arguments: object) -> object:
        if waiters := _waiters_of(tensor):
            waiters.wait_for([tensor])
        return getattr(tensor, name)(*arguments)

    return method


def _intercept(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    is_property = getattr(function, "__name__", None) in ("__get__", "__set__", "__delete__")
    if getattr(function.__self__ if is_property else function, "__name__", None) in _METADATA:
        with tensors.without_subclass_overrides():
            return function(*args, **kwargs)
    waiters = cls._vmm_waiters
    waiting = [t for t in tensors.tensors_among((args, kwargs)) if _waiters_of(t) is waiters]
    if waiting:
        waiters.wait_for(waiting)
    else:  # It lies in a container that PyTorch does not look into, or has just arrived.
        waiters._guard.before_use()
    return function(*args, **kwargs)
