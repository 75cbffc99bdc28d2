"""The places where a model has tensors, and copies of a model on which its hooks can be run."""

import contextlib
import copy
import enum
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module, Parameter

from .._internals.modules import buffer_table, child_table, is_persistent, parameter_table


class Kind(enum.Enum):
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    UNSAVED_BUFFER = enum.auto()
    """A non-persistent buffer, which no checkpoint has."""
    ATTRIBUTE = enum.auto()
    """A tensor on `meta` that is not registered. `Module.to` would not move it."""


class Slot:
    """One attribute of one module. A module that is used twice gives its slots two names."""

    def __init__(self, name: str, module: Module, attribute: str, kind: Kind) -> None:
        self.name, self.module, self.attribute, self.kind = name, module, attribute, kind

    @property
    def is_parameter(self) -> bool:
        return self.kind is Kind.PARAMETER

    @property
    def is_saved(self) -> bool:
        return self.kind in (Kind.PARAMETER, Kind.BUFFER)

    @property
    def tensor(self) -> torch.Tensor:
        return self.tensor_in(self.module)

    def tensor_in(self, module: Module) -> torch.Tensor:
        """Of the slot's module or of a copy of that. None if a hook has taken it away."""
        return self._table_of(module).get(self.attribute)

    def put(self, module: Module, tensor: torch.Tensor) -> None:
        self._table_of(module)[self.attribute] = tensor

    def _table_of(self, module: Module) -> Any:
        if self.kind is Kind.ATTRIBUTE:
            return vars(module)
        return parameter_table(module) if self.is_parameter else buffer_table(module)


Slots = dict[str, Slot]
Values = dict[Slot, torch.Tensor]
Types = Mapping[Slot, torch.dtype]


def slots_of(model: Module) -> Slots:
    slots: Slots = {}
    unique: dict[tuple[int, str], Slot] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, kind in _kinds_in(module):
            name = join(prefix, attribute)
            slot = Slot(name, module, attribute, kind)
            slots[name] = unique.setdefault((id(module), attribute), slot)
    return slots


def _kinds_in(module: Module) -> Iterator[tuple[str, Kind]]:
    for name, tensor in parameter_table(module).items():
        if tensor is not None:
            yield name, Kind.PARAMETER
    for name, tensor in buffer_table(module).items():
        if tensor is not None:
            is_saved = is_persistent(module, name)
            yield name, Kind.BUFFER if is_saved else Kind.UNSAVED_BUFFER
    for name, value in vars(module).items():
        # weight_norm, spectral_norm and pruning compute such a weight anew before each call.
        is_computed = any(name + suffix in parameter_table(module) for suffix in ("_v", "_orig"))
        if isinstance(value, torch.Tensor) and value.is_meta and not is_computed:
            yield name, Kind.ATTRIBUTE


def containers_on_meta(model: Module) -> list[str]:
    """The lists, tuples and dictionaries that hold a tensor on `meta` which is in no slot."""
    known = {id(slot.tensor) for slot in slots_of(model).values()}

    def is_unknown(item: object) -> bool:
        return isinstance(item, torch.Tensor) and item.is_meta and id(item) not in known

    return [
        join(prefix, name)
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, dict | list | tuple)
        and any(map(is_unknown, value.values() if isinstance(value, dict) else value))
    ]


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def main_dtype(model: Module) -> torch.dtype:
    """The type of most of the model's floating-point weights."""
    counts: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            counts[parameter.dtype] += parameter.numel()
    return counts.most_common(1)[0][0] if counts else torch.float32


def attributes_of(module: Module) -> dict[str, Any]:
    """With copies of its tables and lists, which later changes to the module do not reach."""
    return {
        name: copy.copy(value) if is_container(value) else value
        for name, value in vars(module).items()
    }


def is_container(value: object) -> bool:
    builtin = type(value).__module__ in ("builtins", "collections")
    return builtin and isinstance(value, dict | list | set)


class Outline:
    """A copy of a model's modules with every tensor on `meta`, and with no tensor tied."""

    def __init__(self, model: Module) -> None:
        self._copies: dict[int, Module] = {}
        self.model = self._copy(model)

    def of(self, module: Module) -> Module:
        return self._copies[id(module)]

    def tensor(self, slot: Slot) -> torch.Tensor:
        return slot.tensor_in(self.of(slot.module))

    def put(self, slot: Slot, tensor: torch.Tensor) -> None:
        slot.put(self.of(slot.module), Parameter(tensor, False) if slot.is_parameter else tensor)

    def _copy(self, module: Module) -> Module:
        if id(module) not in self._copies:
            twin = self._copies[id(module)] = object.__new__(type(module))
            vars(twin).update(attributes_of(module))
            for attribute, kind in _kinds_in(module):
                slot = Slot(attribute, module, attribute, kind)
                old = slot.tensor
                self.put(slot, torch.empty(old.shape, dtype=old.dtype, device="meta"))
            for name, child in child_table(module).items():
                child_table(twin)[name] = None if child is None else self._copy(child)
        return self._copies[id(module)]


def values_set_by(initialize: Callable[[Outline], None], model: Module, wanted: Types) -> Values:
    """The values that a hook gives to those of the wanted slots that it sets completely.

    An element that it skips is left as NaN, or else differs between two runs.
    """

    def run(filler: int) -> Values:
        outline = Outline(model)
        for slot, dtype in wanted.items():
            start = torch.nan if dtype.is_floating_point else filler
            outline.put(slot, torch.full(slot.tensor.shape, start, dtype=dtype, device="cpu"))
        initialize(outline)
        found = {slot: outline.tensor(slot) for slot in wanted}
        return {s: t.detach() for s, t in found.items() if t is not None and not t.is_meta}

    first = run(0)
    second = first if all(dtype.is_floating_point for dtype in wanted.values()) else run(1)
    return {
        slot: value
        for slot, value in first.items()
        if (
            not value.isnan().any() if wanted[slot].is_floating_point else value.equal(second[slot])
        )
    }


def values_built_by(
    build: Callable[[], Module], dtype: torch.dtype, slots: Slots, wanted: Types
) -> Values:
    """What a constructor gives to those of the wanted slots that are no parameters."""

    def leave_out(_module: Module, _name: str, parameter: Parameter) -> Parameter | None:
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        empty = Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        empty._is_hf_initialized = True  # It saves transformers the time.
        return empty

    thread = threading.get_ident()
    with torch.nn.modules.module.register_module_parameter_registration_hook(leave_out):
        built = rebuilt(build, dtype)
    values = {}
    for name, slot in slots.items():
        value = find(built, name) if slot in wanted else None
        if value is not None and not value.is_meta and value.shape == slot.tensor.shape:
            values[slot] = value.detach()
    return values


def rebuilt(build: Callable[[], Module], dtype: torch.dtype) -> Module:
    """A model as its library builds it for `dtype`, or an empty one if its class needs more than
    a config. The libraries set the default type in the same way."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with contextlib.suppress(TypeError):
            return build()
        return Module()
    finally:
        torch.set_default_dtype(before)


def find(model: Module, name: str) -> torch.Tensor | None:
    found: object = model
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, torch.Tensor) else None
