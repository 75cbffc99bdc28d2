"""How a plain module takes a checkpoint: as `load_state_dict` and `to` would give it one."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import Module, Parameter

from ..._errors import InvalidArgument, Unavailable
from ._checkpoint import Checkpoint
from ._modules import (
    Outline,
    Slot,
    Slots,
    Types,
    Values,
    is_container,
    join,
    slots_of,
    values_set_by,
)
from ._safetensors import Entry
from ._sources import Source, Tensors, trace


class LoadResult(NamedTuple):
    missing_keys: list[str]
    """The model's tensors that the checkpoint lacks."""
    unexpected_keys: list[str]
    """The checkpoint's tensors that the model has no place for."""


class PyTorchRules:
    """The rules of a library for one of its models. Other libraries override some of these.

    Only `finish` changes the model.
    """

    stem: str | None = None
    """How the library's files are named."""
    unties = False
    """Whether tied weights come apart if the checkpoint has different values for them."""
    remakes_unsaved = False
    """Whether a load gives new values to the tensors that checkpoints leave out by design."""

    def __init__(
        self, model: Module, slots: Slots, checkpoint: Checkpoint, dtype: torch.dtype | None
    ) -> None:
        self.model, self.slots, self.checkpoint, self.dtype = model, slots, checkpoint, dtype

    def sources(self, entries: list[Entry]) -> dict[str, Source]:
        """By the model's names. What the model has no place for is there too."""
        return trace(entries, self._load_into_outline)

    def ties(self) -> list[tuple[str, str]]:
        """Each name with the one that it is to be tied to, whether or not it is so now."""
        # safetensors.torch.save_model notes what it leaves out. accelerate's init_empty_weights
        # and to("meta") lose ties, so a model on meta cannot say.
        return [
            (name, kept)
            for shard in self.checkpoint.shards
            for name, kept in shard.metadata.items()
            if name in self.slots and self.slots[name].tensor.is_meta
        ]

    def dtypes(self) -> Types:
        if self.dtype is None:
            return {slot: slot.tensor.dtype for slot in self.slots.values()}
        outline = Outline(self.model)
        outline.model.to(self.dtype)
        return {slot: outline.tensor(slot).dtype for slot in self.slots.values()}

    def frozen(self) -> set[Slot]:
        """The slots whose tensors are not to require gradients."""
        return {slot for slot in self.slots.values() if not slot.tensor.requires_grad}

    def without_ignored(self, result: LoadResult) -> LoadResult:
        return result

    def is_of_other_part(self, unexpected_key: str) -> bool:
        """Whether the key is one that a sound checkpoint for this model can have."""
        return False

    def initial_values(self, wanted: Types) -> Values:
        """For as many of the slots as the library knows the values of."""
        values: Values = {}
        for hook, call in [
            ("init_non_persistent_buffers", _call_hook_of_timm),
            ("reset_parameters", lambda module: module.reset_parameters()),
        ]:
            unsaved = {
                slot: dtype
                for slot, dtype in wanted.items()
                if not slot.is_saved and slot not in values and hasattr(slot.module, hook)
            }
            modules = list(dict.fromkeys(slot.module for slot in unsaved))
            if modules:
                initialize = functools.partial(_call_on_copies, call, modules)
                values |= values_set_by(initialize, self.model, unsaved)
        return values

    def finish(self, result: LoadResult) -> None:
        """After the model has got its tensors."""
        for module in _children_first(self.model):
            for hook in list(module._load_state_dict_post_hooks.values()):
                hook(module, result)

    def _load_into_outline(self, tensors: Tensors) -> Tensors:
        """So the model's own hooks rename, merge and drop keys."""
        outline = Outline(self.model)
        for module in outline.model.modules():
            module._load_state_dict_post_hooks.clear()
        attributes = {name: dict(vars(each)) for name, each in outline.model.named_modules()}
        saved = [slot for slot in self.slots.values() if slot.is_saved]
        empty = {slot: outline.tensor(slot).untyped_storage() for slot in saved}
        try:
            result = outline.model.load_state_dict(dict(tensors), strict=False, assign=True)
        except RuntimeError as error:
            raise InvalidArgument(f"{self.checkpoint} does not fit the model. {error}") from error
        for prefix, module in outline.model.named_modules():
            for name, value in vars(module).items():
                if value is not attributes.get(prefix, {}).get(name) and not is_container(value):
                    raise Unavailable(
                        f"the model's hooks set {join(prefix, name)!r} while loading, which "
                        "load_model cannot follow. Use load_state_dict, and then adopt the model"
                    )
        loaded = {slot.name: (outline.tensor(slot), empty[slot]) for slot in saved}
        unexpected = [key for key in result.unexpected_keys if key in tensors]
        return {key: tensors[key] for key in unexpected} | {
            name: tensor
            for name, (tensor, storage) in loaded.items()
            if tensor.untyped_storage() is not storage
        }


def _call_on_copies(
    call: Callable[[Module], None], modules: list[Module], outline: Outline
) -> None:
    for module in modules:
        call(outline.of(module))


def _call_hook_of_timm(module: Module) -> None:
    """It makes buffers on the device of the weights. Whatever it makes from their values is NaN."""
    for slot in slots_of(module).values():
        if slot.is_parameter and slot.tensor.is_floating_point():
            unknown = torch.full((), torch.nan, dtype=slot.tensor.dtype, device="cpu")
            slot.put(slot.module, Parameter(unknown.expand(slot.tensor.shape), False))
    module.init_non_persistent_buffers()


def _children_first(model: Module) -> list[Module]:
    return [*(each for child in model.children() for each in _children_first(child)), model]
