"""Makes a module use its layer whenever it is called.

The module's class is replaced by a subclass. Unlike a hook, its `__call__` encloses the module's
own hooks and the compiled code of `Module.compile`, and ends the use after any exception.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.utils.parametrize import is_parametrized

from ..._errors import InvalidState
from .._guards import state_dicts
from .._internals import autograd, compiler, tensors
from .uses import Layer

_ATTRIBUTE = "_vmm_streaming"

_AtStart = tuple[int, list[Parameter], list[int]]
"""Of a call: the number of the next autograd node, and the streamed parameters and addresses."""


class Streaming:
    """What a streamed module has as an attribute."""

    def __init__(self, layer: Layer, owner: object) -> None:
        self.layer = layer
        self.owner = owner
        """The `StreamedWeights` of its model."""
        self._inside: list[Parameter] = []
        self._with_versions: list[Parameter] = []
        self._versions: list[int] = []

    @compiler.never_compiled
    def begin(self, key: object) -> _AtStart:
        self.layer.uses.begin(key, self.layer)
        inside = self._inside
        return autograd.next_node_number(), inside, list(map(tensors.storage_address_of, inside))

    @compiler.never_compiled
    def finish(self, output: object, at_start: _AtStart) -> None:
        """After a call that has succeeded."""
        first_node, inside, addresses = at_start
        if list(map(tensors.storage_address_of, inside)) != addresses:
            raise InvalidState(
                f"{self.layer} has replaced one of its weights during its call, which takes that "
                "out of the budget: remove the hooks that cast or offload it"
            )
        self.check_unwritten()
        if autograd.next_node_number() != first_node:
            begin = functools.partial(self.layer.uses.begin_in_backward_pass, self.layer)
            autograd.before_backward_of(output, first_node, begin)

    @compiler.never_compiled
    def end(self, key: object) -> None:
        self.layer.uses.end(key)

    def watch(self, parameters: Iterable[Parameter]) -> bool:
        """Notes the versions of those that lie in the layer, and returns whether any does."""
        self._inside = list(filter(self._holds, parameters))
        self._with_versions = [each for each in self._inside if not each.is_inference()]
        self._versions = tensors.versions_of(self._with_versions)
        return bool(self._inside)

    def check_unwritten(self) -> None:
        """Names the cause of the fault that a write by `torch.ops` or compiled code leads to."""
        versions = tensors.versions_of(self._with_versions)
        if versions == self._versions:
            return
        for each, old, new in zip(self._with_versions, self._versions, versions, strict=True):
            if old != new and self._holds(each):
                raise InvalidState(
                    f"a weight of {self.layer} has been written to, but its memory is read-only: "
                    "leave that layer out of `layers`"
                )
        self.watch(self._inside)

    def _holds(self, parameter: Parameter) -> bool:
        with tensors.without_subclass_overrides():
            storages = tensors.storages_of(parameter)
        return any(self.layer.covers(tensors.address_of(storage)) for storage in storages)


def streaming_of(module: object) -> Streaming | None:
    return getattr(module, _ATTRIBUTE, None)


def check_not_streamed(model: Module) -> None:
    if any(map(streaming_of, model.modules())):
        raise InvalidState(
            "some of the model's layers are streamed already: move it to the CPU first"
        )


def stream(module: Module, layer: Layer, owner: object) -> None:
    """It can be called again, as after an interruption."""
    streaming = vars(module)[_ATTRIBUTE] = Streaming(layer, owner)
    streaming.watch(module.parameters())
    if getattr(type(module), "_vmm_is_streamed", False):
        return
    # The class of a parametrized module refers to it, so the cache would keep it alive.
    make_class = _streamed_class.__wrapped__ if is_parametrized(module) else _streamed_class
    module.__class__ = make_class(module.__class__)


@functools.cache
def _streamed_class(base: Any) -> type:
    """It has the names of `base`, by which libraries recognise their layers."""

    @compiler.compiles_only_callees
    def call(module: Module, /, *arguments: Any, **keywords: Any) -> Any:
        streaming, key = module._vmm_streaming, object()
        had_autocast_cache = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)  # It would keep a copy of every weight.
            at_start = streaming.begin(key)
            output = base.__call__(module, *arguments, **keywords)
            streaming.finish(output, at_start)
            return output
        finally:
            torch.set_autocast_cache_enabled(had_autocast_cache)
            streaming.end(key)

    def apply(module: Module, convert: Callable[..., Any], *rest: Any, **keywords: Any) -> Any:
        """Serves `to`, `cpu` and `half`. Weights that they copy are no longer streamed."""
        streaming = module._vmm_streaming
        streaming.check_unwritten()
        with streaming.layer.uses.of(streaming.layer):
            base._apply(module, convert, *rest, **keywords)
        if not streaming.watch(module.parameters()) and type(module) is streamed:
            module.__class__ = base
            del vars(module)[_ATTRIBUTE]
        return module

    def state_dict(module: Module, *arguments: Any, **keywords: Any) -> Any:
        state = base.state_dict(module, *arguments, **keywords)
        return state_dicts.make_readable(state, keywords.get("prefix", ""))

    def initialize(module: Module, /, *arguments: Any, **keywords: Any) -> None:
        """`type(layer)(...)` makes an ordinary module."""
        module.__class__ = base
        base.__init__(module, *arguments, **keywords)

    def refuse_copy(module: Module, _: object) -> None:
        raise InvalidState(
            f"{module._vmm_streaming.layer} cannot be copied or pickled: save the model's "
            "state_dict, or move the model to the CPU first"
        )

    members = {
        "__init__": functools.wraps(base.__init__)(initialize),
        "__call__": call,
        "_apply": apply,
        "_vmm_is_streamed": True,
        "state_dict": state_dict,
        "__deepcopy__": refuse_copy,
        "__reduce_ex__": refuse_copy,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
    }
    streamed: type = type(base)(base.__name__, (base,), members)
    return streamed
