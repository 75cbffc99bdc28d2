"""The `state_dict` of a module whose memory may not be there.

Its tensors are views of the module's, as ever. Copying one to the CPU or into another tensor, or
saving it, takes the bytes from wherever they are.
"""

import weakref
from typing import Any

import torch

from .._internals import tensors
from .._internals.storage_table import refuser_of

_READ_ON_THE_CPU = frozenset({"__reduce_ex__", "cpu", "item", "tolist"})


class PausedTensor(torch.Tensor):  # type: ignore[misc]
    """It becomes a plain tensor at its first use after the wake, unless it is streamed."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = list(args), kwargs or {}
        for tensor in tensors.tensors_among((args, kwargs)):
            if type(tensor) is cls and refuser_of(tensor) is None:
                tensor.__class__ = torch.Tensor
        with tensors.without_subclass_overrides():
            source = _position_of_source(getattr(function, "__name__", ""), args, kwargs)
            if source is not None and type(args[source]) is cls:
                guard: Any = refuser_of(args[source])
                if guard is not None:
                    args[source] = guard.read(args[source].as_subclass(torch.Tensor))
            return _readable(function(*args, **kwargs))


class ReadableStateDict:
    """Stands in for the method, as an attribute of the module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module: Any = self._module()
        return make_readable(type(module).state_dict(module, *arguments, **keywords))


def make_readable(state: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Changes the entries whose names start with `prefix`, and returns `state`."""
    state.update({name: _readable(each) for name, each in state.items() if name.startswith(prefix)})
    return state


def _readable(item: Any) -> Any:
    is_paused = type(item) is torch.Tensor and hasattr(refuser_of(item), "read")
    return item.as_subclass(PausedTensor) if is_paused else item


def _position_of_source(function: str, args: list[Any], kwargs: dict[str, Any]) -> int | None:
    """Of the argument for which a copy on the CPU would do."""
    if function == "to":
        targets = (
            each for each in (*args[1:], *kwargs.values()) if isinstance(each, (str, torch.device))
        )
        return 0 if any(torch.device(target).type == "cpu" for target in targets) else None
    if function == "copy_" and len(args) > 1:
        return 1
    return 0 if function in _READ_ON_THE_CPU else None
