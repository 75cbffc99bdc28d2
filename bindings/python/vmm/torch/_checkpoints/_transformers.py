"""How a model of transformers takes a checkpoint: as `from_pretrained` gives it one.

Everything that is particular to an architecture comes from the library's tables and hooks.
"""

import copy
import functools
import importlib
import re
import types
from collections import defaultdict
from typing import Any

import torch
from torch.nn import Module

from ..._errors import InvalidArgument
from .._internals.modules import child_table
from . import _files
from ._modules import (
    Outline,
    Slot,
    Types,
    Values,
    find,
    main_dtype,
    rebuilt,
    values_built_by,
    values_set_by,
)
from ._pytorch import LoadResult, PyTorchRules
from ._safetensors import Entry
from ._sources import Source, Tensors, trace

COMPUTE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _library(module: str) -> Any:
    return importlib.import_module(f"transformers.{module}")


class TransformersRules(PyTorchRules):
    stem = _files.TRANSFORMERS_STEM
    unties = True
    remakes_unsaved = True

    def sources(self, entries: list[Entry]) -> dict[str, Source]:
        loading = _library("core_model_loading")
        renamings = [t for t in self._transforms if isinstance(t, loading.WeightRenaming)]
        converters = [t for t in self._transforms if isinstance(t, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        saved = {name: slot for name, slot in self.slots.items() if slot.is_saved}
        prefix = self.model.base_model_prefix

        sources: dict[str, Source] = {}
        groups: defaultdict[str, list[tuple[Entry, str]]] = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: loading.dot_natural_key(entry.name)):
            rename = functools.partial(loading.rename_source_key, entry.name)
            name, pattern = rename(renamings, converters, prefix, saved)
            if name not in saved and entry.name in saved:
                name, pattern = rename([], [], prefix, saved)
            if pattern is not None and name in saved:
                groups[name].append((entry, pattern))
            else:
                sources.setdefault(name, entry)  # As in the library, the first counts.

        outline = Outline(self.model).model
        for name, group in groups.items():
            convert = functools.partial(_convert, by_pattern[group[0][1]], name, group, outline)
            try:
                sources |= trace([entry for entry, _ in group], convert)
            except (RuntimeError, ValueError, KeyError, IndexError) as error:
                raise InvalidArgument(
                    f"{self.checkpoint} does not fit the model: {name!r} cannot be made from its "
                    f"{len(group)} tensors such as {group[0][0].name!r}: {error}"
                ) from error
        return sources

    def ties(self) -> list[tuple[str, str]]:
        return list(self.model.all_tied_weights_keys.items())

    def dtypes(self) -> Types:
        """Each has the type that the constructor gives it, unless its module is kept in fp32."""
        dtype = self._main_dtype
        kept: list[str] = []
        if dtype == torch.float16:
            kept += self.model._keep_in_fp32_modules or ()
        if dtype in (torch.float16, torch.bfloat16):
            kept += self.model._keep_in_fp32_modules_strict or ()
        dtypes = {}
        for name, slot in self.slots.items():
            if slot.is_saved and any(re.search(each.replace("*", ".*"), name) for each in kept):
                dtypes[slot] = torch.float32
            elif not slot.tensor.is_floating_point():
                dtypes[slot] = slot.tensor.dtype
            elif (built := find(self._as_built, name)) is not None:
                dtypes[slot] = built.dtype
            else:
                dtypes[slot] = dtype if slot.is_saved else slot.tensor.dtype
        return dtypes

    def frozen(self) -> set[Slot]:
        """A user's choice stays. Of what a constructor has frozen, `from_pretrained` leaves frozen
        only what the model's initialisation freezes again."""
        frozen = super().frozen()
        parameters = [slot for slot in self.slots.values() if slot.is_parameter]
        for slot in parameters:
            built = find(self._as_built, slot.name)
            if (slot in frozen) != (built is not None and not built.requires_grad):
                return frozen
        if frozen.isdisjoint(parameters):
            return frozen
        outline = Outline(self.model)
        for parameter in outline.model.parameters():
            parameter.requires_grad = parameter.is_floating_point()
        self._initialize({}, outline)
        return {slot for slot in frozen if not outline.tensor(slot).requires_grad}

    def without_ignored(self, result: LoadResult) -> LoadResult:
        keys = types.SimpleNamespace(**{name: set(each) for name, each in result._asdict().items()})
        self.model._adjust_missing_and_unexpected_keys(keys)
        return LoadResult(sorted(keys.missing_keys), sorted(keys.unexpected_keys))

    def is_of_other_part(self, unexpected_key: str) -> bool:
        """Such as the head for another task. One more layer, or a part of a layer, is not that."""
        *path, last = unexpected_key.split(".")
        if last == "num_batches_tracked":  # Of a batch norm that the model has in a frozen form.
            return True
        module, prefix = self.model, self.model.base_model_prefix
        if module.base_model is module:
            path = path[1:] if path[:1] == [prefix] else path
        elif path and path[0] in child_table(module.base_model):
            module = module.base_model
        for part in path:
            if part.isdigit():
                return False
            if (module := child_table(module).get(part)) is None:
                return True
        return False

    def initial_values(self, wanted: Types) -> Values:
        values = values_set_by(functools.partial(self._initialize, wanted), self.model, wanted)
        # Code that was written for transformers 4 sets its buffers only in its constructors.
        rest = {s: t for s, t in wanted.items() if s not in values and s.tensor.is_meta}
        if rest:
            values |= values_built_by(self._build, self._main_dtype, self.slots, rest)
        return values

    def finish(self, result: LoadResult) -> None:
        model, folder = self.model, str(self.checkpoint.folder)
        # Without these marks, the library would initialise the weights again at the next chance.
        for each in (*model.modules(), *model.parameters(), *model.buffers()):
            each._is_hf_initialized = True
        for module in model.modules():
            if hasattr(module, "original_max_seq_len"):  # Dynamic RoPE has its first buffers again.
                module.max_seq_len_cached = module.original_max_seq_len
        model.all_tied_weights_keys = {
            name: source for name, source in self.ties() if find(model, name) is find(model, source)
        }
        model._weight_conversions = [each for each in self._transforms if each.was_used()]
        model.eval()
        if model.can_generate():
            self._load_generation_config()
        has_adapter = (self.checkpoint.folder / "adapter_config.json").exists()
        if has_adapter and self.checkpoint.is_folder and _library("utils").is_peft_available():
            model.load_adapter(folder, adapter_name="default")
        # Last, since a failure does not undo changes to a config.
        parts = (getattr(model.config, name) for name in model.config.sub_configs)
        for config in (model.config, *filter(lambda part: part is not None, parts)):
            config.dtype = self._main_dtype
        model.name_or_path = model.config.name_or_path = model.config.name_or_path or folder

    def _initialize(self, wanted: Types, outline: Outline) -> None:
        for module in outline.model.modules():
            module._is_hf_initialized = False
        for slot in self.slots.values():
            outline.tensor(slot)._is_hf_initialized = slot not in wanted
        outline.model.initialize_weights()

    @functools.cached_property
    def _transforms(self) -> list[Any]:
        return list(_library("conversion_mapping").get_model_conversion_mapping(self.model))

    @functools.cached_property
    def _main_dtype(self) -> torch.dtype:
        """A model in fp32 is what PyTorch makes by itself, so that is no choice of the user's."""
        own = main_dtype(self.model)
        config = _files.config_in(self.checkpoint.folder)
        first_file = sorted(self.checkpoint.shards[0].entries, key=lambda entry: entry.name)
        for choice in (
            self.dtype,
            None if own == torch.float32 else own,
            self.model.config.dtype,
            config.get("dtype") or config.get("torch_dtype"),
            *(entry.dtype for entry in first_file),
        ):
            dtype = getattr(torch, choice, None) if isinstance(choice, str) else choice
            if dtype in COMPUTE_DTYPES:
                return dtype
        return own

    @functools.cached_property
    def _as_built(self) -> Module:
        """Only its constructor knows which tensors have a type of their own."""
        initialization = _library("initialization")
        with torch.device("meta"), initialization.meta_device_safe_creation_ops():
            return rebuilt(self._build, self._main_dtype)

    def _build(self) -> Module:
        config = copy.deepcopy(self.model.config)
        for each in (config, *(getattr(config, name) for name in config.sub_configs)):
            if each is not None:
                each.dtype = self._main_dtype  # The constructors of parts look at it.
        return type(self.model)(config)

    def _load_generation_config(self) -> None:
        """Unless the user has changed the model's own."""
        own = self.model.generation_config
        if own != type(own).from_model_config(self.model.config):
            return
        folder = self.checkpoint.folder
        if (folder / "generation_config.json").exists():
            self.model.generation_config = type(own).from_pretrained(folder)
        elif (folder / "config.json").exists():
            self.model.generation_config = type(own).from_pretrained(
                folder, config_file_name="config.json", _from_model_config=True
            )


def _convert(
    converter: Any, name: str, group: list[tuple[Entry, str]], outline: Module, tensors: Tensors
) -> Tensors:
    """It hands the tensors over, so that the converter can free each after its use."""
    converter = copy.deepcopy(converter)
    for entry, pattern in group:
        converter.add_tensor(name, entry.name, pattern, functools.partial(tensors.pop, entry.name))
    results = converter.convert(name, model=outline, config=outline.config)
    return {key: each[0] if isinstance(each, list) else each for key, each in results.items()}
