"""Hands a model's layers to a streamer, and puts their tensors at the streamer's addresses."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.nn import Module

from ..._arena import Arena
from ..._errors import InvalidArgument
from ..._layers import LayerPart, StreamedLayer
from ..._sizes import Size, format_size, parse_size
from ..._weight_streamer import WeightStreamer
from .. import _adoption, _checkpoints, _entry, _pausing
from .._adoption.inventory import Inventory, Storages
from .._checkpoints import Entry, Target
from .._internals import tensors
from .._loading import CheckpointSource, TagDestination
from .._module_choice import ModuleChoice
from . import modules
from .streamed_weights import StreamedWeights, check_budget
from .uses import Layer, Uses, is_streamed
from .weights import SMALLEST, ModelWeights, Weight, Weights, without_adapters

_ALIGNMENT = 512  # That of PyTorch's own blocks, so that libraries choose the same kernels.


class Setup:
    """The steps of `stream_weights`. Until the streamer exists, the model keeps its values."""

    def __init__(
        self, model: Module, choice: ModuleChoice, budget: Size, tag: str, device: int
    ) -> None:
        modules.check_not_streamed(model)
        self._model, self._budget, self._tag = model, parse_size(budget), tag
        self._device, self._arena = torch.device("cuda", device), Arena.of_process(device)
        self._choice = choice
        _adoption.check_can_move({}, device, tag)
        self._target = _entry.enter_tag(device, tag, {})
        self._tag_bytes_before = self._arena.stats(tag).resident_bytes
        self._layers: dict[Module, Layer] = {}

    def take_from(self, source: CheckpointSource | None) -> None:
        if source is None:
            self._take_from_model()
            return

        def stream(weights: Weights) -> None:
            self._make_streamer(weights, immutable=source.immutable)
            self._move_to_streamer(weights)

        destination = source.destination(self._device.index, self._tag)
        source.load(self._model, destination, _Placement(self._choice, destination, stream))
        self._stream_modules()

    def finish(self) -> StreamedWeights:
        """After a failure the model is streamed all the same, with a smaller budget."""
        try:
            with torch.cuda.device(self._device):
                _adoption.adopt(self._model, self._tag, {})
            _pausing.trim(self._device.index, [self._tag])
        finally:
            streamer_bytes = self._uses.streamer.stats().device_bytes
            self._streamed._other_bytes = self._other_bytes({}, streamer_bytes)
        self._streamed.set_budget(self._budget)
        return self._streamed

    def _take_from_model(self) -> None:
        def stream() -> None:
            self._move_to_streamer(weights)
            self._stream_modules()

        source = ModelWeights(self._model, self._choice, self._device)
        try:
            weights = source.collect()
            if not _any_on_device(weights):  # Else there may be no room until those are freed.
                _adoption.move_in(self._storages_on_device(), self._target)
            self._make_streamer(weights, immutable=False)
        except BaseException:
            source.put_back()
            raise
        try:
            stream()
        except BaseException:  # As by Ctrl-C. Only a streamed module can read what has moved.
            stream()
            raise

    def _make_streamer(self, weights: Weights, *, immutable: bool) -> None:
        layers = [_describe(own, immutable) for own in weights.values() if own]
        if not layers:
            raise InvalidArgument(
                f"no layer of the model has a weight of its own of at least {format_size(SMALLEST)}"
                ": name the modules to stream in `layers`"
            )
        other_bytes = self._other_bytes(weights, 0)
        check_budget(self._budget, max(parse_size(layer.size) for layer in layers), other_bytes)
        # Weights that are on the device make room for their budget only once they are copied.
        room = 0 if _any_on_device(weights) else self._budget - other_bytes
        make = functools.partial(WeightStreamer, self._arena, self._tag, layers, device_bytes=room)
        streamer = _pausing.with_room(make, [self._device.index])
        check_budget(self._budget, streamer.stats().least_device_bytes, other_bytes)
        self._uses = uses = Uses(streamer, self._device.index)
        for index, module in enumerate(module for module, own in weights.items() if own):
            size = _offsets_of(weights[module])[-1]
            self._layers[module] = Layer(uses, index, self._choice.names[module], size)
        names = [self._choice.names[each] for each in self._layers]
        self._streamed = StreamedWeights(self._model, uses, self._choice, names, other_bytes)

    def _move_to_streamer(self, weights: Weights) -> None:
        for module, layer in self._layers.items():
            for weight, offset in zip(weights[module], _offsets_of(weights[module]), strict=False):
                weight.move_to(layer.storage_at(offset, weight.size))
            layer.storages.forbid()

    def _stream_modules(self) -> None:
        for module, layer in self._layers.items():
            modules.stream(module, layer, self._streamed)

    def _storages_on_device(self) -> Storages:
        return Inventory([self._model]).storages_by_device().get(self._device.index, {})

    def _other_bytes(self, weights: Weights, streamer_bytes: int) -> int:
        """Of the tensors that are not streamed, with the free space in their segments."""
        sources = (weight.source for own in weights.values() for weight in own)
        to_stream = {each.untyped_storage() for each in sources if not isinstance(each, Entry)}
        in_tensors = sum(
            storage.nbytes()
            for storage in self._storages_on_device()
            if storage not in to_stream and not is_streamed(storage)
        )
        in_tag = self._arena.stats(self._tag).resident_bytes - self._tag_bytes_before
        return int(max(in_tensors, in_tag - streamer_bytes))


class _Placement:
    """Streams the layers' weights from the checkpoint. Only those that need converting are read."""

    def __init__(
        self, layers: ModuleChoice, destination: TagDestination, stream: Callable[[Weights], None]
    ) -> None:
        self._layers, self._destination, self._stream = layers, destination, stream
        self._targets: dict[Module, list[Target]] = {}

    def choose(self, targets: list[Target]) -> list[Target]:
        candidates: defaultdict[Module | None, list[tuple[Target, int, bool]]] = defaultdict(list)
        for target in targets:
            if target.slots[0].is_parameter and (size := target.empty("meta").nbytes) >= SMALLEST:
                holder = self._layers.holder_of(slot.module for slot in target.slots)
                candidates[holder].append((target, size, target.requires_grad))
        self._targets = {each: without_adapters(candidates[each]) for each in self._layers.names}
        return [target for own in self._targets.values() for target in own]

    def load(self) -> dict[Target, torch.Tensor]:
        def make_tensor(target: Target, storage: torch.UntypedStorage) -> None:
            empty = tensors.empty_tensor(target.dtype, storage.device.index)
            loaded[target] = empty.set_(storage, 0, target.empty("meta").shape)

        loaded: dict[Target, torch.Tensor] = {}
        chosen = [target for own in self._targets.values() for target in own]
        converted = {
            each: each.empty("cpu")
            for each in chosen
            if not isinstance(each.source, Entry) or each.source.dtype != each.dtype
        }
        _checkpoints.fill(converted, self._destination)
        self._stream(
            {
                layer: [
                    Weight(converted.get(each, each.source), functools.partial(make_tensor, each))
                    for each in own
                ]
                for layer, own in self._targets.items()
            }
        )
        return loaded


def _any_on_device(weights: Weights) -> bool:
    sources = (weight.source for own in weights.values() for weight in own)
    return any(not isinstance(each, Entry) and each.is_cuda for each in sources)


def _offsets_of(weights: list[Weight]) -> list[int]:
    """The last is the layer's size."""
    padded = (weight.size + -weight.size % _ALIGNMENT for weight in weights)
    return list(itertools.accumulate(padded, initial=0))


def _describe(weights: list[Weight], immutable: bool) -> StreamedLayer:
    def part(weight: Weight, offset: int) -> LayerPart:
        if not isinstance(source := weight.source, Entry):
            return LayerPart(offset, weight.size, source.data_ptr())
        return LayerPart(
            offset, weight.size, file=source.path, file_offset=source.offset, immutable=immutable
        )

    *offsets, size = _offsets_of(weights)
    return StreamedLayer(size, list(map(part, weights, offsets)))
