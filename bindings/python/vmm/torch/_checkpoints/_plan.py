"""Decides and checks what each of a model's tensors becomes. It changes nothing."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Iterator

import torch
from torch.nn import Module, Parameter

from ..._errors import InvalidArgument, Unavailable
from .._internals.modules import own_tensors
from . import _files
from ._checkpoint import Checkpoint
from ._diffusers import DiffusersRules
from ._modules import Slot, Slots, Types, Values, containers_on_meta, join, slots_of
from ._pytorch import LoadResult, PyTorchRules
from ._safetensors import Entry
from ._sources import Source, have_equal_values
from ._transformers import COMPUTE_DTYPES, TransformersRules

_NAMES_IN_MESSAGE = 5
_ADOPT_INSTEAD = "Load the model with its own library, and then adopt it"


@dataclasses.dataclass(eq=False)
class Target:
    """One tensor of the loaded model."""

    slots: list[Slot]
    """More than one if they are tied."""
    dtype: torch.dtype
    requires_grad: bool
    source: Source | torch.Tensor | None
    """With None it keeps its present value."""

    def empty(self, device: torch.device | str) -> torch.Tensor:
        like = self.slots[0].tensor if self.source is None else self.source
        return torch.empty(like.shape, dtype=self.dtype, device=device)


class Plan:
    def __init__(
        self,
        model: Module,
        path: str | os.PathLike[str],
        variant: str | None,
        strict: bool,
        dtype: torch.dtype | None,
    ) -> None:
        if dtype is not None and dtype not in COMPUTE_DTYPES:
            raise InvalidArgument(f"dtype must be None or one of {COMPUTE_DTYPES}, not {dtype!r}")
        uncompiled = getattr(model, "_orig_mod", model)
        self.checkpoint = Checkpoint(path, variant, _rules_of(uncompiled).stem)
        was_compiled = any(name.startswith("_orig_mod.") for name in self.checkpoint.entries)
        self.model = model if was_compiled else uncompiled
        _check_model(self.model)
        self._slots = slots_of(self.model)
        self.rules = _rules_of(self.model)(self.model, self._slots, self.checkpoint, dtype)
        self._check_config()
        self._parts = list(self._library_models_in(self.model, ""))

        entries = dict(self.checkpoint.entries)
        names = {
            join(prefix, "_extra_state"): each for prefix, each in _with_extra_state(self.model)
        }
        self.extra_states: list[tuple[Module, Entry]] = [
            (module, entries.pop(name)) for name, module in names.items() if name in entries
        ]
        sources, unexpected = self._match(list(entries.values()))
        self.targets = self._targets(sources)

        absent = {slot for each in self.targets if each.source is None for slot in each.slots}
        missing = [name for name, slot in self._slots.items() if slot in absent and slot.is_saved]
        missing += names.keys() - self.checkpoint.entries.keys()
        self.result = self.rules.without_ignored(LoadResult(sorted(missing), sorted(unexpected)))
        self._check_types(sources)
        self._check_keys(strict)
        self._find_initial_values()

    def _match(self, entries: list[Entry]) -> tuple[dict[Slot, Source], list[str]]:
        sources: dict[Slot, Source] = {}
        unexpected = []
        for name, source in self.rules.sources(entries).items():
            slot = self._slots.get(name)
            if slot is None or not slot.is_saved:
                unexpected.append(name)
            elif source.shape != slot.tensor.shape:
                raise self._misfit(
                    f"{name!r} has the shape {list(source.shape)} there, and "
                    f"{list(slot.tensor.shape)} in the model"
                )
            else:
                sources[slot] = source
        return sources, unexpected

    def _targets(self, sources: dict[Slot, Source]) -> list[Target]:
        dtypes, frozen = self.rules.dtypes(), self.rules.frozen()

        def target_of(slot: Slot) -> Target:
            return Target([slot], dtypes[slot], slot not in frozen, sources.get(slot))

        targets = []
        for group in self._tied_groups():
            distinct: list[tuple[Source, Target]] = []
            for slot in filter(sources.__contains__, group):
                for source, target in distinct:
                    if have_equal_values(source, sources[slot], target.dtype):
                        target.slots.append(slot)
                        break
                else:
                    distinct.append((sources[slot], target_of(slot)))
            made = [target for _, target in distinct] or [target_of(group[0])]
            if len(made) > 1 and not self.rules.unties:
                first, second = (target.slots[0].name for target in made[:2])
                raise self._misfit(f"{first!r} and {second!r} are tied, and differ there")
            made[0].slots += [s for s in group if s not in sources and s not in made[0].slots]
            targets += made
        return targets

    def _tied_groups(self) -> list[list[Slot]]:
        """Each starts with the slot that its library ties the others to."""
        pairs = []
        for prefix, rules in [("", self.rules), *self._parts]:
            for names in rules.ties():
                tied, source = (self._slots.get(join(prefix, name)) for name in names)
                if tied and source and tied.tensor.shape == source.tensor.shape:
                    pairs.append((source, tied))
        first_with: dict[object, Slot] = {}
        for slot in self._slots.values():
            tensor = slot.tensor
            view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
            key = (tensor.untyped_storage(), slot.kind, *view)
            pairs.append((first_with.setdefault(key, slot), slot))

        groups = {slot: [slot] for slot in self._slots.values()}
        for first, second in pairs:
            if groups[first] is not groups[second]:
                groups[first] += groups[second]
                groups.update(dict.fromkeys(groups[second], groups[first]))
        return list({id(group): group for group in groups.values()}.values())

    def _find_initial_values(self) -> None:
        """For tensors that have none, and for those that the library makes anew with each load."""
        reported = set(self.result.missing_keys)
        open_targets = {
            target.slots[0]: target
            for target in self.targets
            if target.source is None
            and (
                target.slots[0].tensor.is_meta
                or (self.rules.remakes_unsaved and target.slots[0].name not in reported)
            )
        }
        values: Values = {}
        plain = PyTorchRules(self.model, self._slots, self.checkpoint, None)
        for rules in [*(rules for _, rules in self._parts), self.rules, plain]:
            own = set(rules.slots.values())
            wanted: Types = {
                slot: target.dtype
                for slot, target in open_targets.items()
                if slot in own
                and slot not in values
                and (slot.tensor.is_meta or rules is not plain)
            }
            if wanted:
                values |= rules.initial_values(wanted)
        for slot, value in values.items():
            open_targets[slot].source = value
            if self.rules.remakes_unsaved and not slot.is_saved:
                open_targets[slot].dtype = value.dtype
        empty = [slot.name for slot in open_targets if slot not in values and slot.tensor.is_meta]
        if empty := empty + containers_on_meta(self.model):
            raise InvalidArgument(
                f"the model is on meta, and neither {self.checkpoint} nor the model's hooks have "
                f"values for {_some(empty)}. Build the model on the CPU, or with "
                "accelerate.init_empty_weights, which puts only the parameters on meta"
            )

    def _library_models_in(self, module: Module, prefix: str) -> Iterator[tuple[str, PyTorchRules]]:
        """The outermost that are parts of a model of another library, or of none."""
        for name, child in module.named_children():
            path, rules = join(prefix, name), _rules_of(child)
            if rules in (PyTorchRules, type(self.rules)):
                yield from self._library_models_in(child, path)
            else:
                slots: Slots = {name: self._slots[join(path, name)] for name in slots_of(child)}
                dtype = self.rules.dtype or torch.float32
                yield path, rules(child, slots, self.checkpoint, dtype)

    def _check_config(self) -> None:
        config = _files.config_in(self.checkpoint.folder)
        parts = [config, *(each for each in config.values() if isinstance(each, dict))]
        if any(part.get("quantization_config") for part in parts):
            raise Unavailable(f"{self.checkpoint} is quantised, says its config. {_ADOPT_INSTEAD}")

    def _check_types(self, sources: dict[Slot, Source]) -> None:
        """A cast must not lose the meaning of a value, as that of a quantised weight would."""
        for target in self.targets:
            if (source := sources.get(target.slots[0])) is None or source.dtype == target.dtype:
                continue
            has_scales = source.dtype.itemsize == 1 and bool(self.result.unexpected_keys)
            if source.dtype.is_floating_point:
                is_packed = source.dtype == torch.float4_e2m1fn_x2
                is_sound = target.dtype in COMPUTE_DTYPES and not has_scales and not is_packed
                is_sound |= _is_counter(target) and source.dtype in COMPUTE_DTYPES
            else:
                is_sound = _is_counter(target) or not target.slots[0].is_parameter
                is_sound &= source.dtype.is_complex == target.dtype.is_complex and not (
                    has_scales and target.dtype.is_floating_point
                )
            if not is_sound:
                raise Unavailable(
                    f"{target.slots[0].name!r} is {source.dtype} in {self.checkpoint} and "
                    f"{target.dtype} in the model, so one of them is quantised. {_ADOPT_INSTEAD}"
                )

    def _check_keys(self, strict: bool) -> None:
        missing, unexpected = self.result
        is_any_loaded = self.extra_states or any(
            isinstance(each.source, Entry) or (each.source and each.source.conversion.entries)
            for each in self.targets
        )
        if missing and not is_any_loaded:
            raise self._misfit(
                f"it has none of {_some(missing)}. It has {_some(self.checkpoint.entries)}"
            )
        unexpected = [key for key in unexpected if not self.rules.is_of_other_part(key)]
        problems = [f"it lacks {_some(missing)}"] if missing else []
        problems += [f"the model has no place for {_some(unexpected)}"] if unexpected else []
        if strict and problems:
            raise self._misfit(f"{'; '.join(problems)}. With strict=False the rest is loaded")

    def _misfit(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{self.checkpoint} does not fit the model: {problem}")


def _is_counter(target: Target) -> bool:
    """Whether it is a buffer of integers or booleans, which tools often save in another type."""
    return not target.dtype.is_floating_point and not target.slots[0].is_parameter


def _rules_of(model: Module) -> type[PyTorchRules]:
    """A library that has built the model has been imported, so this imports none."""
    transformers = sys.modules.get("transformers.modeling_utils")
    if transformers and isinstance(model, transformers.PreTrainedModel):
        version = sys.modules["transformers"].__version__
        if tuple(map(int, version.split(".")[:2])) < (5, 8):
            raise Unavailable(
                f"load_model needs transformers 5.8 or later, not {version}. {_ADOPT_INSTEAD}"
            )
        return TransformersRules
    diffusers = sys.modules.get("diffusers.models.modeling_utils")
    return DiffusersRules if diffusers and isinstance(model, diffusers.ModelMixin) else PyTorchRules


def _check_model(model: Module) -> None:
    for name, module in model.named_modules():
        problem = None
        if isinstance(module, torch.jit.ScriptModule):
            problem = "is TorchScript"
        elif getattr(module, "hf_quantizer", None) is not None:
            problem = "is quantised"
        elif hasattr(module, "_hf_hook"):
            problem = "has been spread over devices or offloaded by accelerate"
        for key, tensor in own_tensors(module):
            if tensor is not None and type(tensor) not in (torch.Tensor, Parameter):
                problem = f"has {key!r} as a {type(tensor).__name__}, which is no plain tensor"
            elif tensor is not None and (tensor.layout != torch.strided or tensor.is_quantized):
                problem = f"has {key!r} as a sparse or quantised tensor"
        if problem:
            subject = f"the module {name!r}" if name else "the model"
            raise Unavailable(f"{subject} {problem}. {_ADOPT_INSTEAD}")


def _with_extra_state(model: Module) -> list[tuple[str, Module]]:
    modules = model.named_modules(remove_duplicate=False)
    return [(n, m) for n, m in modules if type(m).set_extra_state is not Module.set_extra_state]


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    text = ", ".join(map(repr, listed[:_NAMES_IN_MESSAGE])) or "nothing"
    more = len(listed) - _NAMES_IN_MESSAGE
    return f"{text} and {more} more" if more > 0 else text
