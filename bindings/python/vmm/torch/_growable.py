from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from .._arena import Arena
from .._errors import InvalidArgument
from .._options import TagOptions
from . import _devices, _pausing, _views

if TYPE_CHECKING:
    from typing_extensions import Unpack


class GrowableTensor:
    """A tensor whose first dimension grows and shrinks in place, up to `max_shape`.

    It starts with a length of 0, and has memory only for its present length.
    """

    def __init__(
        self,
        max_shape: Sequence[int],
        tag: str = "default",
        *,
        dtype: torch.dtype | None = None,
        device: torch.types.Device = None,
        **options: Unpack[TagOptions],
    ) -> None:
        self.max_shape = torch.Size(max_shape)
        if min(self.max_shape, default=0) <= 0:
            raise InvalidArgument(f"{tuple(max_shape)} is no shape with at least one element")
        ordinal = _devices.ordinal_of(device)
        _devices.configure(ordinal, tag, options)
        self.tensor = _views.empty_tensor(dtype, ordinal)
        """Always the same object, at the same address."""
        self._lock = threading.Lock()
        self._row_size = math.prod(self.max_shape[1:]) * self.tensor.itemsize
        capacity = self.max_shape[0] * self._row_size
        self._buffer = Arena.of_process(ordinal).allocate_growable(capacity, tag)
        self._storage = _views.storage_on(self._buffer, self._buffer.data, capacity, ordinal)
        self.tensor.set_(self._storage, 0, (0, *self.max_shape[1:]))

    def resize(self, length: int) -> torch.Tensor:
        """Returns `tensor`. New rows hold anything, and views of rows that go must not be used.

        Shrinking waits for the device. After a failure the length is as before.
        """
        if not 0 <= length <= self.max_shape[0]:
            raise InvalidArgument(f"a length of {length} is not between 0 and {self.max_shape[0]}")
        with self._lock, torch.no_grad():
            _pausing.with_room(
                lambda: self._buffer.resize(length * self._row_size), [self.tensor.device.index]
            )
            return self.tensor.set_(self._storage, 0, (length, *self.max_shape[1:]))
