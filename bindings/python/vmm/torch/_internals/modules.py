"""What a module holds, without the cost and the overrides of its public iterators."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

STANDARD_ATTRIBUTES = frozenset(vars(torch.nn.Module()))


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dictionary, and not a copy. So are the next two."""
    table: dict[str, Any] = module._parameters
    return table


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    table: dict[str, Any] = module._buffers
    return table


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    table: dict[str, Any] = module._modules
    return table


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def own_tensors(module: torch.nn.Module) -> Iterable[tuple[str, torch.Tensor | None]]:
    return (*module._parameters.items(), *module._buffers.items())


def convert(module: torch.nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `Module.to` does, with any function."""
    module._apply(function)


def is_distributed(module: torch.nn.Module) -> bool:
    """True of DDP and FSDP, whose classes are made in these packages."""
    return type(module).__module__.startswith(("torch.distributed.", "torch.nn.parallel."))


def may_use_any_tensor(module: torch.nn.Module) -> bool:
    """True of DDP, FSDP and compiled modules, which reach their submodules' tensors directly."""
    package = type(module).__module__
    is_wrapper = package.startswith("torch.") and not package.startswith("torch.nn.modules")
    return is_wrapper or bool(module._forward_pre_hooks) or module._compiled_call_impl is not None
