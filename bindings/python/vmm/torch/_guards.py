"""Notices the use of tensors whose memory may not be there, before a kernel is launched on them.

A guarded tensor has its class replaced by a subclass with a `__torch_function__`, and a guarded
module has a forward pre-hook. Both are taken off again, so nothing is slower while it is awake.
"""

import abc
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

_METADATA = frozenset(
    """
    __len__ _backward_hooks _base _cdata _grad _version data_ptr device dim dtype element_size
    get_device grad grad_dtype grad_fn is_complex is_contiguous is_cpu is_cuda is_floating_point
    is_inference is_leaf is_meta is_nested is_quantized is_sparse itemsize layout names nbytes ndim
    ndimension nelement numel output_nr register_hook register_post_accumulate_grad_hook
    requires_grad requires_grad_ retains_grad shape size storage_offset stride untyped_storage
    """.split()  # noqa: SIM905
)
"""The functions and properties that neither touch a tensor's bytes nor make a view of them."""


class Guard(abc.ABC):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._subclasses: dict[type, type] = {}
        self._tensors: list[weakref.ref[Any]] = []
        self._hooks: list[Any] = []

    @abc.abstractmethod
    def before_use(self, tensors: list[torch.Tensor] | None) -> None:
        """Raises, or else takes the guard off these tensors. None stands for all."""

    def put_on(
        self, tensors: Iterable[torch.Tensor], modules: Iterable[torch.nn.Module] = ()
    ) -> None:
        with self._lock:
            self.take_off_all()
            for tensor in tensors:
                if _guard_of(tensor) is None:
                    self._tensors.append(weakref.ref(tensor))
                    tensor.__class__ = self._subclass_of(type(tensor))
            for module in modules if self._tensors else ():
                # Extensions that are called with no dispatch get their tensors from a module.
                if _may_use_any_tensor(module):
                    self._add_hook(module, lambda *_: self.before_use(None))
                elif self._own_tensors(module):
                    self._add_hook(module, lambda module, _: self._before_forward(module))

    def take_off(self, tensors: Iterable[torch.Tensor | None]) -> None:
        with self._lock:
            for tensor in tensors:
                if tensor is not None and _guard_of(tensor) is self:
                    tensor.__class__ = type(tensor).__base__

    def take_off_all(self) -> None:
        with self._lock:
            self.take_off(reference() for reference in self._tensors)
            self._tensors.clear()
            while self._hooks:
                self._hooks.pop().remove()

    def _add_hook(self, module: torch.nn.Module, hook: Any) -> None:
        # A ScriptModule hides this method, and runs the hook all the same.
        self._hooks.append(torch.nn.Module.register_forward_pre_hook(module, hook, prepend=True))

    def _before_forward(self, module: torch.nn.Module) -> None:
        if tensors := self._own_tensors(module):
            self.before_use(tensors)

    def _own_tensors(self, module: torch.nn.Module) -> list[torch.Tensor]:
        members = (*module._parameters.items(), *module._buffers.items())
        return [tensor for _, tensor in members if _guard_of(tensor) is self]

    def _subclass_of(self, base: type) -> type:
        if base not in self._subclasses:
            members = {"_vmm_guard": self, "__torch_function__": classmethod(_intercept)}
            self._subclasses[base] = type(base.__name__, (base,), {"__slots__": (), **members})
        return self._subclasses[base]


def _guard_of(item: object) -> Guard | None:
    return getattr(type(item), "_vmm_guard", None)


def _may_use_any_tensor(module: torch.nn.Module) -> bool:
    """True of DDP, FSDP and compiled modules, which reach their submodules' tensors directly."""
    package = type(module).__module__
    is_wrapper = package.startswith("torch.") and not package.startswith("torch.nn.modules")
    return is_wrapper or bool(module._forward_pre_hooks)


def _intercept(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    is_property = getattr(function, "__name__", None) in ("__get__", "__set__", "__delete__")
    if getattr(function.__self__ if is_property else function, "__name__", None) in _METADATA:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    guard = cls._vmm_guard
    arguments = torch.utils._pytree.tree_leaves((args, kwargs))
    guard.before_use([each for each in arguments if _guard_of(each) is guard] or None)
    return function(*args, **kwargs)
