"""Carries out a plan: all of it, or nothing."""

import traceback
from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol

import torch
from torch.nn import Parameter

from ._destination import Destination, load_entries, upload
from ._modules import Kind
from ._plan import Plan, Target
from ._safetensors import Entry
from ._sources import Conversion, Converted
from ._undo import Undo


class Placement(Protocol):
    """Makes some of a model's tensors itself, since the destination has no room for them."""

    def choose(self, targets: list[Target]) -> list[Target]: ...
    def load(self) -> dict[Target, torch.Tensor]:
        """The chosen ones, with their values. It is called once all others have theirs."""


class Loading:
    """A tensor that is on the device in the right type is overwritten where it is, so its views
    and graphs stay right. Each of the others is replaced by a new one in the tag."""

    def __init__(self, plan: Plan, destination: Destination, placement: Placement | None) -> None:
        self._plan, self._destination, self._placement = plan, destination, placement
        self._targets = [each for each in plan.targets if each.slots[0].kind is not Kind.ATTRIBUTE]
        # Of tied slots that come apart, the first keeps the tensor that they had.
        heirs: dict[object, Target] = {}
        for target in self._targets:
            old = target.slots[0].tensor
            heirs.setdefault((old.untyped_storage(), old.storage_offset(), old.shape), target)
        self._old = {target: target.slots[0].tensor for target in heirs.values()}
        self._kept = {each: old for each, old in self._old.items() if self._can_keep(each, old)}
        self._new: dict[Target, torch.Tensor] = {}
        self._placed = set(placement.choose(self._targets) if placement else ())

    def run(self) -> None:
        changed = {each: old for each, old in self._kept.items() if each.source is not None}
        overwritten = list(changed.values())
        if overwritten:
            self._destination.move_in(overwritten)
            torch.cuda.synchronize(self._destination.device)  # Other streams may be using them.
        undo = Undo(self._plan.model)
        try:
            self._allocate(undo)
            undo.keep_values(overwritten)
            fill(changed | self._new, self._destination)
            if self._placement is not None:
                self._new |= self._placement.load()
            self._install(undo)
            for module, entry in self._plan.extra_states:
                module.set_extra_state(entry.read())
            self._plan.checkpoint.check_unchanged()
            self._plan.rules.finish(self._plan.result)
        except BaseException as error:
            # The exception would keep the new tensors alive, and old ones may need their memory.
            traceback.clear_frames(error.__traceback__)
            self._new.clear()
            undo.run()
            raise
        finally:
            undo.close()
        torch.autograd.graph.increment_version(overwritten)

    def _can_keep(self, target: Target, old: torch.Tensor) -> bool:
        has_same_shape = not isinstance(target.source, torch.Tensor) or (
            target.source.shape == old.shape
        )
        return bool(
            (old.device, old.dtype) == (self._destination.device, target.dtype)
            and (target.source is None or (old.is_contiguous() and not old.is_inference()))
            and has_same_shape
        )

    def _allocate(self, undo: Undo) -> None:
        replaced = [
            old
            for target, old in self._old.items()
            if target not in self._kept
            and target.source is not None
            and target.slots[0].is_parameter
            and old.device == self._destination.device
            and old.is_contiguous()
        ]
        try:
            self._allocate_the_rest()
        except torch.OutOfMemoryError:
            if not replaced:
                raise
            for old in replaced:
                undo.give_up_memory(old)
            self._allocate_the_rest()

    def _allocate_the_rest(self) -> None:
        device = self._destination.device
        with self._destination.allocating():
            for target in self._targets:
                if not any(target in each for each in (self._kept, self._new, self._placed)):
                    self._new[target] = target.empty(device)

    def _install(self, undo: Undo) -> None:
        for target in self._plan.targets:
            if target in self._kept:
                tensor = self._kept[target]
            elif target not in self._new:
                tensor = target.source  # An attribute, which stays on the host as after `to`.
            elif target.slots[0].is_parameter:
                tensor = _parameter_with(self._new[target], self._old.get(target), undo)
            else:
                tensor = self._new[target]
            if target.slots[0].is_parameter:
                _set(tensor, "requires_grad", target.requires_grad, undo)
            for slot in target.slots:
                slot.put(slot.module, tensor)


def fill(tensors: Mapping[Target, torch.Tensor], destination: Destination) -> None:
    """Gives each contiguous tensor, on the device or on the CPU, the values of its target."""
    stored = []
    converted: defaultdict[Conversion, list[tuple[Converted, torch.Tensor]]] = defaultdict(list)
    for target, tensor in tensors.items():
        if isinstance(target.source, Entry):
            stored.append((target.source, tensor))
        elif isinstance(target.source, Converted):
            converted[target.source.conversion].append((target.source, tensor))
        else:
            upload(target.slots[0].tensor if target.source is None else target.source, tensor)
    load_entries(stored, destination)
    for conversion, pairs in converted.items():
        results = conversion.run()
        for source, tensor in pairs:
            upload(source.among(results), tensor)
        del results


def _parameter_with(data: torch.Tensor, old: Parameter | None, undo: Undo) -> Parameter:
    """The old object where PyTorch allows it, since an optimizer may have it."""
    if old is not None and not old.is_meta and not old.is_inference():
        _set(old, "grad", None, undo)
        _set(old, "data", data, undo)
        return old
    new = Parameter(data, requires_grad=False)
    if old is None:
        return new
    vars(new).update(vars(old))
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:  # It has a view or a weak reference.
        return new
    undo.note(lambda: torch.utils.swap_tensors(old, new))
    return old


def _set(tensor: torch.Tensor, name: str, value: object, undo: Undo) -> None:
    before = getattr(tensor, name)
    undo.note(lambda: setattr(tensor, name, before))
    setattr(tensor, name, value)
