"""Refuses writes that a GPU would fault on, before PyTorch has changed anything.

PyTorch's flag against writes is of no use for a frozen tag, since kernels that only read trip it
too. So in-place methods and functions are checked, `out=`, and the steps of optimizers.
"""

import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _tensors, unknown_build

Check = Callable[[torch.Tensor], None]
"""Gets a tensor that may not be writable, and raises if it is not."""

_OPERATORS = "add and div floordiv lshift mod mul or rshift sub xor"
_CHANGE_ONLY_METADATA = frozenset({"detach_", "requires_grad_", "_coalesced_"})

_NOTHING, _OUT, _FIRST_ARGUMENT = range(3)  # As `Writes` in functions.hpp.
_VECTORCALL_OFFSET = types.BuiltinFunctionType.__basicsize__ - 8  # It is the last member.


class WriteChecks:
    """Costs nothing until something is watched. It is made once."""

    def __init__(self, check: Check) -> None:
        self._check = check
        self._lock = threading.RLock()
        self._watched: set[object] = set()

    def is_watching(self) -> bool:
        return bool(self._watched)

    def watch_device(self, device: int, *, is_watched: bool) -> None:
        """Its tags that cannot be written to."""
        with self._lock:
            self._note(device, is_watched=is_watched)
            _tensors.watch_writes(device, is_watched)

    def watch_range(self, address: int, size: int, *, is_watched: bool) -> None:
        with self._lock:
            self._note((address, size), is_watched=is_watched)
            _tensors.watch_range(address, size, is_watched)

    def _note(self, item: object, *, is_watched: bool) -> None:
        was_watching = self.is_watching()
        (self._watched.add if is_watched else self._watched.discard)(item)
        if self.is_watching() != was_watching:
            _check_in_place_methods(self._check)
            for function, writes in _compiled_functions():
                _tensors.check_function(
                    function, _VECTORCALL_OFFSET, _NOTHING if was_watching else writes
                )


@functools.cache
def _compiled_functions() -> list[tuple[object, int]]:
    """Each with what it may write to."""
    holders = torch._C._VariableFunctions, torch._C._nn, torch._C._linalg, torch._C._special
    members = [
        (name, getattr(holder, name))
        for holder in (*holders, torch._C._fft)
        for name in dir(holder)
    ]
    return [
        (function, _FIRST_ARGUMENT if _writes_to_self(name) else _OUT)
        for name, function in members
        if isinstance(function, types.BuiltinFunctionType) and not name.startswith("__")
    ]


@functools.cache
def _check_in_place_methods(check: Check) -> None:
    names = [name for name in vars(torch._C.TensorBase) if _writes_to_self(name)]
    try:
        _tensors.check_writes(torch._C.TensorBase, names, check)
    except RuntimeError as error:
        raise unknown_build(error) from None
    set_item = torch.Tensor.__setitem__

    @functools.wraps(set_item)
    def checked_set_item(tensor: torch.Tensor, index: Any, value: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            for each in _tensors.unwritable([tensor]):
                check(each)
        set_item(tensor, index, value)

    torch.Tensor.__setitem__ = checked_set_item


@functools.cache
def check_optimizers(check: Check, is_needed: Callable[[], bool]) -> None:
    """A step that failed halfway would have counted itself, and decayed some weights."""

    def before_step(optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        if torch.compiler.is_compiling() or not is_needed():
            return
        used: list[object] = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    used += parameter, parameter.grad, *optimizer.state.get(parameter, {}).values()
        for tensor in _tensors.unwritable([t for t in used if isinstance(t, torch.Tensor)]):
            check(tensor)

    register_optimizer_step_pre_hook(before_step)


def _writes_to_self(name: str) -> bool:
    if name.endswith("__"):
        return name.startswith("__i") and name[3:-2] in _OPERATORS.split()
    if not name.endswith("_") or name in _CHANGE_ONLY_METADATA:
        return False
    operator = getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, each) for each in operator.overloads()] if operator else []
    return bool(overloads) and all(torch.Tag.inplace_view not in each.tags for each in overloads)
