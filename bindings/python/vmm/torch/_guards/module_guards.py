"""What adopted modules have while their tag refuses use, beyond the guards of their storages."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._internals import modules
from . import state_dicts


class ModuleGuards:
    """It keeps no module alive. Its tag's lock covers its calls."""

    def __init__(self, before_use: Callable[[], None]) -> None:
        self._before_use = before_use
        self._top_modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._distributed: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._changes = ModuleChanges(before_use)

    def add(self, top_modules: Iterable[torch.nn.Module], all_: Iterable[torch.nn.Module]) -> None:
        self._top_modules.update(top_modules)
        self._distributed.update(filter(modules.is_distributed, all_))

    def put_on(self) -> None:
        self._changes.undo()
        for module in self._top_modules:
            self._changes.set_attribute(module, "state_dict", state_dicts.ReadableStateDict(module))
        for module in self._distributed:  # These do not survive a pass that fails halfway.
            self._changes.add_pre_hook(module, lambda *_: self._before_use())

    def take_off(self) -> None:
        self._changes.undo()


class ModuleChanges:
    """Attributes and hooks that modules have for a while, and that no copy of one may get.

    So copying or pickling such a module first calls `before_copy`, which waits until they are
    undone, or raises.
    """

    def __init__(self, before_copy: Callable[[], None]) -> None:
        self._before_copy = before_copy
        self._attributes: list[tuple[weakref.ref[Any], str]] = []
        self._hooks: list[Any] = []

    def set_attribute(self, module: torch.nn.Module, name: str, value: object) -> None:
        """Unless the module has one of that name."""
        self._set(module, name, value)
        self._hold_back_copies(module)

    def add_pre_hook(self, module: torch.nn.Module, hook: Callable[..., None]) -> None:
        # A ScriptModule hides this method, and runs the hook all the same.
        self._hooks.append(torch.nn.Module.register_forward_pre_hook(module, hook, prepend=True))
        self._hold_back_copies(module)

    def undo(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        for reference, name in self._attributes:
            if (module := reference()) is not None:
                vars(module).pop(name, None)
        self._attributes.clear()

    def _set(self, module: torch.nn.Module, name: str, value: object) -> None:
        if vars(module).setdefault(name, value) is value:
            self._attributes.append((weakref.ref(module), name))

    def _hold_back_copies(self, module: torch.nn.Module) -> None:
        for name in ("__reduce_ex__", "__deepcopy__"):
            if hasattr(type(module), name):
                self._set(module, name, functools.partial(self._copy, weakref.ref(module), name))

    def _copy(self, reference: weakref.ref[Any], method: str, argument: object) -> object:
        self._before_copy()
        module = reference()
        return getattr(type(module), method)(module, argument)
