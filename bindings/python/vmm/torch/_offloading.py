"""Offloads tags, and puts a model on the GPU with some of its modules offloaded."""

from collections import defaultdict

import torch
from torch.nn import Module

from .._arena import Arena
from .._errors import InvalidArgument
from .._results import Report
from .._sizes import UNLIMITED, Size
from . import _adoption, _checkpoints, _entry, _pausing, _streaming
from ._checkpoints import Target
from ._internals.scope import scope_of
from ._loading import CheckpointSource, TagDestination
from ._module_choice import ModuleChoice, Modules


def offload(device: int, tags: list[str] | None, size: Size = UNLIMITED) -> Report:
    with _pausing.around_pause(device, tags):
        return Arena.of_process(device).offload(tags, size)


class Setup:
    """The steps of `offload_weights`. Each module passes through the device on its own."""

    def __init__(
        self, model: Module, modules: Modules, tag: str, resident_tag: str, device: int
    ) -> None:
        if tag == resident_tag:
            raise InvalidArgument(f'tag and resident_tag must differ, and both are "{tag}"')
        _streaming.check_not_streamed(model)
        self._model, self._modules = model, ModuleChoice.matching(model, modules)
        self._tag, self._resident_tag, self._device = tag, resident_tag, device
        for each in (tag, resident_tag):
            _adoption.check_can_move({}, device, each)

    def take_from(self, source: CheckpointSource | None) -> None:
        if source is not None:
            offloaded = source.destination(self._device, self._tag)
            resident = source.destination(self._device, self._resident_tag)
            source.load(self._model, resident, _Placement(self._modules, offloaded, self._tag))
            return
        for module in self._modules.names:
            self._move(module, self._tag)
            _adoption.adopt(module, self._tag, {})  # What was on the device already.
            offload(self._device, [self._tag])
        self._move(self._model, self._resident_tag)

    def finish(self) -> None:
        with torch.cuda.device(self._device):
            _adoption.adopt(list(self._modules.names), self._tag, {})
            _adoption.adopt(self._model, self._resident_tag, {}, leave_in=[self._tag])
        offload(self._device, [self._tag])

    def _move(self, module: Module, tag: str) -> None:
        with scope_of(_entry.enter_tag(self._device, tag, {})):
            Module.to(module, torch.device("cuda", self._device))


class _Placement:
    def __init__(self, modules: ModuleChoice, destination: TagDestination, tag: str) -> None:
        self._modules, self._destination, self._tag = modules, destination, tag
        self._targets: defaultdict[Module, list[Target]] = defaultdict(list)

    def choose(self, targets: list[Target]) -> list[Target]:
        for target in targets:
            holder = self._modules.holder_of(slot.module for slot in target.slots)
            if holder is not None and target.slots[0].is_parameter:
                self._targets[holder].append(target)
        return [target for own in self._targets.values() for target in own]

    def load(self) -> dict[Target, torch.Tensor]:
        device = self._destination.device
        loaded: dict[Target, torch.Tensor] = {}
        for targets in self._targets.values():
            with self._destination.allocating():
                tensors = {target: target.empty(device) for target in targets}
            _checkpoints.fill(tensors, self._destination)
            offload(device.index, [self._tag])
            loaded |= tensors
        return loaded
