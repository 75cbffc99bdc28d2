"""Where in a checkpoint the value of one of a model's tensors comes from."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ..._errors import Unavailable
from ._destination import as_bytes
from ._safetensors import PIECE_ELEMENTS, Entry

Tensors = dict[str, torch.Tensor]


class Conversion:
    """Makes some of a model's tensors from some of a checkpoint's, on the host or on `meta`."""

    def __init__(self, entries: list[Entry], convert: Callable[[Tensors], Tensors]) -> None:
        self.entries, self._convert = entries, convert

    def run(self) -> Tensors:
        results = self._convert({entry.name: entry.read() for entry in self.entries})
        return {name: tensor for name, tensor in results.items() if not tensor.is_meta}


class Converted(NamedTuple):
    """One result of a conversion."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    conversion: Conversion

    def among(self, results: Tensors) -> torch.Tensor:
        if self.name not in results or results[self.name].shape != self.shape:
            raise Unavailable(f"the model's hooks make {self.name!r} from more than the checkpoint")
        return results[self.name]

    def read(self) -> torch.Tensor:
        return self.among(self.conversion.run())

    def pieces(self) -> Iterator[torch.Tensor]:
        yield from self.read().reshape(-1).split(PIECE_ELEMENTS)


Source = Entry | Converted


def trace(entries: list[Entry], convert: Callable[[Tensors], Tensors]) -> dict[str, Source]:
    """Runs `convert` on `meta`. A result that is only an entry under another name is that entry,
    and the others are to be converted from the remaining entries."""
    inputs = {entry.name: entry.placeholder() for entry in entries}
    by_storage = {inputs[entry.name].untyped_storage(): entry for entry in entries}
    results = convert(dict(inputs))

    def entry_of(result: torch.Tensor) -> Entry | None:
        entry = by_storage.get(result.untyped_storage())
        if entry is None or inputs[entry.name]._version != 0:
            return None
        is_whole = (result.dtype, result.shape) == (entry.dtype, entry.shape)
        return entry if is_whole and result.is_contiguous() else None

    kept = {name: entry for name, result in results.items() if (entry := entry_of(result))}
    used = set(kept.values())
    placeholders = {entry.name: inputs[entry.name] for entry in used}
    conversion = Conversion(
        [entry for entry in entries if entry not in used], lambda read: convert(placeholders | read)
    )
    return {
        name: kept.get(name) or Converted(name, result.dtype, tuple(result.shape), conversion)
        for name, result in results.items()
    }


def have_equal_values(first: Source, second: Source, dtype: torch.dtype) -> bool:
    if first == second:
        return True
    return first.shape == second.shape and all(
        as_bytes(one.to(dtype)).equal(as_bytes(other.to(dtype)))
        for one, other in zip(first.pieces(), second.pieces(), strict=False)
    )
