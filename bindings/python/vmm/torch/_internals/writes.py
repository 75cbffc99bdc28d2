"""Refuses writes that a GPU would fault on, before PyTorch has changed anything.

PyTorch's flag against writes is of no use for a frozen tag, since kernels that only read trip it
too. So the in-place methods of tensors are checked, and the steps of optimizers.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _tensors, unknown_build

Check = Callable[[torch.Tensor], None]
"""Gets a tensor that may not be writable, and raises if it is not."""

_OPERATORS = "add and div floordiv lshift mod mul or rshift sub xor"
_CHANGE_ONLY_METADATA = frozenset({"detach_", "requires_grad_", "_coalesced_"})

watch_device = _tensors.watch_writes


@functools.cache
def check_in_place_methods(check: Check) -> None:
    """For the tensors on the devices that `watch_device` has named."""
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
