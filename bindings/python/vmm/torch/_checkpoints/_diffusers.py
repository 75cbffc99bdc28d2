"""How a model of diffusers takes a checkpoint: as `from_pretrained` gives it one."""

import re

import torch

from ._files import DIFFUSERS_STEM
from ._modules import Outline, Types, Values, main_dtype, values_built_by
from ._pytorch import LoadResult, PyTorchRules
from ._safetensors import Entry
from ._sources import Source, Tensors, trace


class DiffusersRules(PyTorchRules):
    stem = DIFFUSERS_STEM
    remakes_unsaved = True

    def sources(self, entries: list[Entry]) -> dict[str, Source]:
        def fix_keys(tensors: Tensors) -> Tensors:
            Outline(self.model).model._fix_state_dict_keys_on_load(tensors)
            return tensors

        return trace(entries, fix_keys)

    def dtypes(self) -> Types:
        dtype = self._main_dtype()
        kept = self.model._keep_in_fp32_modules or []
        kept = {kept} if isinstance(kept, str) else set(kept)
        dtypes = {slot: slot.tensor.dtype for slot in self.slots.values()}
        if self.dtype is not None or dtype != torch.float32:
            for name, slot in self.slots.items():
                if slot.is_saved and slot.tensor.is_floating_point():
                    dtypes[slot] = dtype if kept.isdisjoint(name.split(".")) else torch.float32
        return dtypes

    def without_ignored(self, result: LoadResult) -> LoadResult:
        patterns = self.model._keys_to_ignore_on_load_unexpected or ()
        left = [k for k in result.unexpected_keys if not any(re.search(p, k) for p in patterns)]
        return result._replace(unexpected_keys=left)

    def initial_values(self, wanted: Types) -> Values:
        """diffusers has no hook for them: it builds each model with its buffers on the host."""
        model = self.model
        return values_built_by(
            lambda: type(model).from_config(dict(model.config)),
            self._main_dtype(),
            self.slots,
            wanted,
        )

    def finish(self, result: LoadResult) -> None:
        self.model.register_to_config(_name_or_path=str(self.checkpoint.folder))
        self.model.eval()

    def _main_dtype(self) -> torch.dtype:
        return self.dtype or main_dtype(self.model)
