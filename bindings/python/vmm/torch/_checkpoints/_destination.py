"""Where a checkpoint's tensors go, and how their bytes get there."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import torch

from ._safetensors import Entry


class Destination(Protocol):
    """A tag on a device."""

    @property
    def device(self) -> torch.device: ...

    @property
    def can_fill(self) -> bool:
        """False where the arena has no kernels. The bytes then go through host memory."""

    def allocating(self) -> AbstractContextManager[None]:
        """CUDA tensors that this thread makes inside are in the tag. It may be entered again."""

    def fill(self, path: Path, ranges: list[tuple[int, int, int]]) -> None:
        """Reads each (address, size, file offset). The file is then their backup."""

    def move_in(self, tensors: list[torch.Tensor]) -> None:
        """Moves tensors that are on the device into the tag, as far as that is safe.

        They are about to be read and overwritten, so it raises if one is paused or frozen.
        """

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor on the device is in the tag."""


def load_entries(pairs: Iterable[tuple[Entry, torch.Tensor]], destination: Destination) -> None:
    """Gives each contiguous tensor the values of its entry, in the tensor's own type."""
    ranges: defaultdict[Path, list[tuple[int, int, int]]] = defaultdict(list)
    for entry, tensor in pairs:
        if entry.size == 0:
            continue
        if destination.can_fill and entry.dtype == tensor.dtype and destination.holds(tensor):
            ranges[entry.path].append((tensor.data_ptr(), entry.size, entry.offset))
            continue
        elements, first = tensor.detach().view(-1), 0
        for piece in entry.pieces():
            upload(piece, elements[first : first + len(piece)])
            first += len(piece)
    for path, ranges_of_file in ranges.items():
        destination.fill(path, ranges_of_file)


def upload(values: torch.Tensor, tensor: torch.Tensor) -> None:
    """Converts on the host, so that the device needs no memory for it."""
    converted = values.detach().cpu().to(tensor.dtype).contiguous()
    as_bytes(tensor).copy_(as_bytes(converted))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Of a contiguous tensor."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
