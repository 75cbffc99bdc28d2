"""The tag and the model that a checkpoint is loaded into."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypedDict

import torch

from .._arena import Arena
from .._errors import InvalidArgument, InvalidState, Unavailable
from .._options import TagOptions, native_tag_options
from . import _adoption, _checkpoints, _entry
from ._adoption.inventory import Inventory
from ._guards import tags
from ._internals import captures, segments, tensors
from ._internals.scope import Scope, Target, scope_of
from ._out_of_memory import as_torch_error


class CheckpointOptions(TypedDict, total=False):
    """As the parameters of `load_model`."""

    variant: str | None
    strict: bool
    dtype: torch.dtype | None


class TagDestination:
    """The tag gets its options only once the checkpoint has passed its checks."""

    def __init__(
        self, device: torch.types.Device, tag: str, options: TagOptions, *, immutable: bool
    ) -> None:
        self.device = torch.device("cuda", _entry.enter(device))
        native_tag_options(options)  # Refuses wrong ones before anything has changed.
        self._arena = Arena.of_process(self.device.index)
        self.can_fill = self._arena.device.has_kernels
        self._tag, self._options, self._immutable = tag, options, immutable

    def allocating(self) -> Scope:
        return scope_of(self._target())

    def fill(self, path: Path, ranges: list[tuple[int, int, int]]) -> None:
        with as_torch_error():
            self._arena.load_all(path, ranges, immutable=self._immutable)

    def move_in(self, loaded: list[torch.Tensor]) -> None:
        storages = Inventory(loaded).storages_by_device().get(self.device.index, {})
        _adoption.check_can_move(storages, self.device.index, self._tag)
        if self._arena.is_frozen(self._tag):
            raise InvalidState(f'tag "{self._tag}" is frozen')
        _adoption.move_in(storages, self._target())

    def holds(self, tensor: torch.Tensor) -> bool:
        return segments.tag_at(self.device.index, tensors.storage_address_of(tensor)) == self._tag

    def guard(self, loaded: Iterable[torch.Tensor]) -> None:
        storages = [storage for tensor in loaded for storage in tensors.storages_of(tensor)]
        tags.guard_of(self._target().device, self._tag).add(storages)

    def _target(self) -> Target:
        return _entry.enter_tag(self.device.index, self._tag, self._options)


class CheckpointSource(NamedTuple):
    path: str | os.PathLike[str]
    options: CheckpointOptions
    immutable: bool

    def destination(self, device: int, tag: str) -> TagDestination:
        return TagDestination(device, tag, {}, immutable=self.immutable)

    def load(
        self, model: torch.nn.Module, destination: TagDestination, placement: _checkpoints.Placement
    ) -> None:
        _checkpoints.load_model(model, self.path, destination, placement=placement, **self.options)


@contextlib.contextmanager
def loading_into(model: torch.nn.Module, device: torch.types.Device, call: str) -> Iterator[int]:
    """Waits for the model's wakes. Yields `device`, or else the model's GPU or the current one.

    A load replaces the tensors that change their type or become tied. A graph that has captured
    one of those would read freed memory, so it is not replayed again.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgument(f"{call} takes a torch.nn.Module, and not {type(model).__name__}")
    ordinal = _entry.enter(device)
    _refuse_group_offloading(model)
    before = _storages_of(model)
    for guard in filter(None, dict.fromkeys(map(tags.guard_around, before))):
        guard.before_use()
    if device is None and before:
        ordinal = before[0].device.index
    captured = set(filter(captures.may_use, before))
    del before
    try:
        yield ordinal
    finally:
        for storage in captured.difference(_storages_of(model) if captured else ()):
            captures.refuse_replays_with(storage, f"{call} has replaced a tensor that it may use")


def source_for(
    model: torch.nn.Module,
    checkpoint: str | os.PathLike[str] | None,
    options: CheckpointOptions,
    *,
    immutable: bool,
) -> CheckpointSource | None:
    """Checks where the values are to come from. None stands for the model itself."""
    for name in options:
        if name not in CheckpointOptions.__annotations__:
            raise TypeError(f"there is no option {name!r}")
        if checkpoint is None:
            raise InvalidArgument(f"{name} applies to a checkpoint, and none is given")
    if checkpoint is None:
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_meta:
                raise InvalidArgument(f"{name!r} is on meta and has no values: give a checkpoint")
        return None
    if any(each.is_cuda for each in model.parameters()):
        raise InvalidArgument(
            "with a checkpoint the model must be on meta or the CPU, not on a GPU"
        )
    return CheckpointSource(checkpoint, options, immutable)


def _refuse_group_offloading(model: torch.nn.Module) -> None:
    """Its hooks put back weights that they keep elsewhere, so the model's own may be garbage."""
    for module in model.modules():
        if "group_offloading" in getattr(vars(module).get("_diffusers_hook"), "hooks", ()):
            raise Unavailable(
                "the model has diffusers' group offloading, which would replace its weights: "
                "build it again without that"
            )


def _storages_of(model: torch.nn.Module) -> list[torch.UntypedStorage]:
    return [storage for held in Inventory([model]).tensors for storage in held.storages]
