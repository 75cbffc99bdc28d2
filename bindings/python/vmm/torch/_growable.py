from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from .._arena import Arena
from .._errors import InvalidArgument
from .._options import TagOptions
from . import _contents, _entry, _pausing
from ._guards import tags
from ._internals import tensors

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
        target = _entry.enter_tag(device, tag, options)
        self._device = ordinal = target.device
        self.tensor = tensors.empty_tensor(dtype, ordinal)
        """Always the same object, at the same address."""
        self._lock = threading.Lock()
        self._row_size = math.prod(self.max_shape[1:]) * self.tensor.itemsize
        capacity = self.max_shape[0] * self._row_size
        self._buffer = Arena.of_process(ordinal).allocate_growable(capacity, tag)
        self._storage = tensors.storage_on(self._buffer, self._buffer.data, capacity, ordinal)
        self.tensor.set_(self._storage, 0, (0, *self.max_shape[1:]))
        self._keeps_contents = _contents.is_kept_by(target)
        self._tag = tag
        tags.guard_of(ordinal, tag).add([self._storage])
        tags.guard_of(ordinal, tag).growing_storages.add(self._storage)

    def resize(self, length: int) -> torch.Tensor:
        """Returns `tensor`. New rows hold anything, and views of rows that go must not be used.

        Shrinking waits for the device. After a failure the length is as before.
        """
        if not 0 <= length <= self.max_shape[0]:
            raise InvalidArgument(f"a length of {length} is not between 0 and {self.max_shape[0]}")
        _entry.enter(self._device)
        size = length * self._row_size
        with self._lock, torch.no_grad():
            tags.guard_of(self._device, self._tag).before_use()
            _pausing.with_room(lambda: self._buffer.resize(size), [self._device])
            if self._keeps_contents and _contents.was_made_to_discard(self._device, self._tag):
                Arena.of_process(self._device).mark(self._buffer.data, size, "keep")
            return self.tensor.set_(self._storage, 0, (length, *self.max_shape[1:]))
