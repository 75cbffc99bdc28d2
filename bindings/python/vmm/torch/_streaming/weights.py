"""Which of a model's tensors are streamed, and where their bytes are until then."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from typing import TypeVar

import torch
from torch.nn import Module, Parameter

from .._adoption.inventory import Inventory
from .._checkpoints import Entry
from .._internals import modules, tensors
from .._module_choice import ModuleChoice

SMALLEST = 64 << 10
"""Smaller tensors stay on the GPU, where they can be read and written at any time."""

T = TypeVar("T")


@dataclasses.dataclass
class Weight:
    """One storage of a layer."""

    source: Entry | torch.Tensor
    """A tensor is contiguous, and on the CPU or the GPU."""
    move_to: Callable[[torch.UntypedStorage], None]
    """Puts the model's tensors on a storage that has the same bytes."""

    @property
    def size(self) -> int:
        return self.source.size if isinstance(self.source, Entry) else int(self.source.nbytes)


Weights = dict[Module, list[Weight]]
"""By layer."""


def without_adapters(candidates: Sequence[tuple[T, int, bool]]) -> list[T]:
    """Takes each parameter of a layer with its size, and whether it requires a gradient.

    If most of the layer is frozen, the rest is being trained, so it must stay writable.
    """
    sizes: Counter[bool] = Counter()
    for _, size, is_trained in candidates:
        sizes[is_trained] += size
    has_adapters = sizes[False] > sizes[True]
    return [each for each, _, is_trained in candidates if not (is_trained and has_adapters)]


class ModelWeights:
    """Those of a model on the CPU or on a GPU.

    A plain parameter on the CPU is read where it is. Any other is first moved to the device by its
    own `to`, since only its library knows what it becomes there.
    """

    def __init__(self, model: Module, layers: ModuleChoice, device: torch.device) -> None:
        self._model, self._layers, self._device = model, layers, device
        self._origin = next((p.device for p in model.parameters() if p.device != device), None)
        self._copied_to_cpu: Weights = {}

    def collect(self) -> Weights:
        """Moves all other tensors to the device. It needs room for those, and for one layer."""
        candidates, shared = self._candidates(), self._shared_storages()
        self._move(self._model, {id(each) for own in candidates.values() for each in own})
        return {layer: self._weights_of(layer, own, shared) for layer, own in candidates.items()}

    def put_back(self) -> None:
        """After a failure. A library that quantises on the way to the GPU may have done so."""
        if self._origin is None:
            return
        while self._copied_to_cpu:
            layer, weights = self._copied_to_cpu.popitem()
            for weight in weights:
                assert isinstance(weight.source, torch.Tensor)
                weight.move_to(weight.source.to(self._device).untyped_storage())
            Module.to(layer, self._origin)
        Module.to(self._model, self._origin)

    def _candidates(self) -> dict[Module, list[Parameter]]:
        holders: defaultdict[int, list[Module]] = defaultdict(list)
        for module in self._model.modules():
            for _, tensor in modules.own_tensors(module):
                holders[id(tensor)].append(module)
        return {
            layer: without_adapters(
                [
                    (each, each.numel() * each.element_size(), each.requires_grad)
                    for each in layer.parameters()
                    if each.layout == torch.strided
                    and self._layers.holder_of(holders[id(each)]) is layer
                ]
            )
            for layer in self._layers.names
        }

    def _shared_storages(self) -> set[torch.UntypedStorage]:
        """Those on a GPU that are not one layer's alone."""
        layers = list(self._layers.names)
        parts = [Inventory([self._model], set(map(id, layers))), *(Inventory([m]) for m in layers)]
        counts = Counter(
            storage for part in parts for storage in {s for t in part.tensors for s in t.storages}
        )
        return {storage for storage, count in counts.items() if count > 1}

    def _weights_of(
        self, layer: Module, parameters: list[Parameter], shared: set[torch.UntypedStorage]
    ) -> list[Weight]:
        on_cpu = {id(each): each for each in parameters if _is_read_on_cpu(each)}
        has_arrived = any(p.device != self._device and id(p) not in on_cpu for p in parameters)
        names = _names_of(parameters, layer)
        self._move(layer, on_cpu)
        moved = [layer.get_parameter(name) for name in names]  # `to` may make new objects.
        on_device = self._weights_on_device(layer, moved, shared)
        for weight in on_device if has_arrived else ():
            assert isinstance(weight.source, torch.Tensor)
            weight.source = weight.source.cpu()
            self._copied_to_cpu.setdefault(layer, []).append(weight)
            weight.move_to(tensors.storage_on(None, 0, weight.size, self._device.index))
        return on_device + [
            Weight(each.detach(), functools.partial(tensors.put_on, each, offset=0))
            for each in on_cpu.values()
        ]

    def _weights_on_device(
        self, layer: Module, parameters: list[Parameter], shared: set[torch.UntypedStorage]
    ) -> list[Weight]:
        """With what the parameters wrap or have as attributes, such as a quantiser's scales."""
        storages = Inventory(parameters).storages_by_device().get(self._device.index, {})
        users: dict[torch.UntypedStorage, list[torch.Tensor]] = {
            storage: []
            for storage, held in storages.items()
            if storage.nbytes() >= SMALLEST and not held.is_gradient and storage not in shared
        }
        inventory = Inventory([layer])
        with tensors.without_subclass_overrides():
            for part in (p for held in inventory.tensors for p in tensors.plain_parts(held.tensor)):
                for each in tensors.and_base(part):  # The base would keep the old memory.
                    users.get(each.untyped_storage(), []).append(each)
        return [
            Weight(tensors.bytes_of(storage), functools.partial(_move_all, on_it))
            for storage, on_it in users.items()
        ]

    def _move(self, module: Module, left_out: Container[int]) -> None:
        def stays(tensor: torch.Tensor) -> bool:
            return bool(tensor.device == self._device or id(tensor) in left_out)

        if not all(map(stays, (*module.parameters(), *module.buffers()))):
            modules.convert(module, lambda each: each if stays(each) else each.to(self._device))


def _is_read_on_cpu(parameter: Parameter) -> bool:
    is_plain = type(parameter) is Parameter and parameter.is_contiguous()
    return bool(is_plain and parameter.is_cpu and parameter.nbytes >= SMALLEST)


def _names_of(parameters: list[Parameter], layer: Module) -> list[str]:
    wanted = set(map(id, parameters))
    return [name for name, each in layer.named_parameters() if id(each) in wanted]


def _move_all(users: list[torch.Tensor], storage: torch.UntypedStorage) -> None:
    for each in users:
        tensors.put_on(each, storage, each.storage_offset())
