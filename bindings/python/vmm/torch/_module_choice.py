"""Some of a model's modules, of which none lies inside another, and the tensors that each holds."""

import fnmatch
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from torch.nn import Module, ModuleDict, ModuleList, Sequential

from .._errors import InvalidArgument

Modules: TypeAlias = str | Module | type[Module] | Iterable[str | Module | type[Module]]
"""Modules of a model, their classes, or patterns for their names, such as "model.layers.*"."""


class ModuleChoice:
    def __init__(self, model: Module, named: Iterable[tuple[str, Module]]) -> None:
        self.names: dict[Module, str] = {}
        """The chosen modules in order, each with the first of its names."""
        for name, module in named:
            self.names.setdefault(module, name)
        self._model = model
        self._holders: dict[Module, set[Module | None]] = {}
        self._add(model, None)

    @classmethod
    def matching(cls, model: Module, wanted: Modules) -> "ModuleChoice":
        """The outermost of those that are wanted, in the order of `named_modules`."""
        named = dict(model.named_modules(remove_duplicate=False))
        chosen: set[Module] = set()
        for item in [wanted] if isinstance(wanted, str | Module | type) else wanted:
            found = [module for name, module in named.items() if _matches(item, name, module)]
            if not found:
                what = f"this {type(item).__name__}" if isinstance(item, Module) else repr(item)
                raise InvalidArgument(f"the model has no module that matches {what}")
            chosen.update(found)
        return cls(model, _outermost(model, "", lambda module, _: module in chosen))

    @classmethod
    def layers_of(cls, model: Module, wanted: Modules | None) -> "ModuleChoice":
        """By default the items of the outermost lists and sequences of modules."""
        if wanted is not None:
            return cls.matching(model, wanted)._with_lists_opened()
        half = _parameter_count(model) / 2

        def is_layer(module: Module, parent: Module | None) -> bool:
            holds_layers = isinstance(module, ModuleList | ModuleDict) or (
                isinstance(module, Sequential) and _parameter_count(module) > half
            )
            return isinstance(parent, ModuleList | ModuleDict | Sequential) and not holds_layers

        return cls(model, _outermost(model, "", is_layer))

    def _with_lists_opened(self) -> "ModuleChoice":
        """A `ModuleList` or a `ModuleDict` is never called, so its items take its place."""

        def is_called(module: Module, _: Module | None) -> bool:
            return not isinstance(module, ModuleList | ModuleDict)

        opened = (_outermost(module, name, is_called) for module, name in self.names.items())
        return ModuleChoice(self._model, itertools.chain.from_iterable(opened))

    def holder_of(self, modules: Iterable[Module]) -> Module | None:
        """The chosen module that all of these lie in, unless one of them is also used elsewhere."""
        holders = {holder for module in modules for holder in self._holders[module]}
        return holders.pop() if len(holders) == 1 else None

    def _add(self, module: Module, holder: Module | None) -> None:
        holder = module if holder is None and module in self.names else holder
        self._holders.setdefault(module, set()).add(holder)
        for child in module.children():
            self._add(child, holder)


def _matches(wanted: object, name: str, module: Module) -> bool:
    if isinstance(wanted, str):
        return fnmatch.fnmatchcase(name, wanted)
    return isinstance(module, wanted) if isinstance(wanted, type) else module is wanted


def _outermost(
    module: Module,
    name: str,
    is_chosen: Callable[[Module, Module | None], bool],
    parent: Module | None = None,
) -> Iterator[tuple[str, Module]]:
    if is_chosen(module, parent):
        yield name, module
        return
    for key, child in module.named_children():
        yield from _outermost(child, f"{name}.{key}" if name else key, is_chosen, module)


def _parameter_count(module: Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
