"""Keeps the storages that another process has shared forbidden while they are unmapped."""

import weakref
from collections.abc import Iterable

import torch

from ..._errors import InvalidState
from ..._options import Access
from .._internals import tensors
from .._internals.storage_table import StorageTable

guards: weakref.WeakSet["ImportGuard"] = weakref.WeakSet()


class ImportGuard:
    """Its storages keep it alive."""

    def __init__(
        self,
        device: int,
        tags: list[str],
        ranges: list[tuple[int, int]],
        opened: Iterable[torch.Tensor],
        access: Access,
    ) -> None:
        self.device = device
        self.is_on = False
        self.is_read_only = access == "read"
        self._ranges = ranges
        self._subject = "the tensors shared from " + " and ".join(f'tag "{tag}"' for tag in tags)
        self.storages = StorageTable(self._subject, self)
        self.storages.add(storage for tensor in opened for storage in tensors.storages_of(tensor))
        guards.add(self)

    def turn_on(self) -> None:
        self.is_on = True
        self.storages.forbid()

    def turn_off(self) -> None:
        self.storages.allow()
        self.is_on = False

    def covers(self, address: int) -> bool:
        return any(0 <= address - begin < size for begin, size in self._ranges)

    def before_use(self) -> None:
        if self.is_on:
            raise self.error()

    def wait_for(self, storages: list[torch.UntypedStorage]) -> bool:
        return not self.is_on

    def error(self) -> Exception:
        return InvalidState(f"{self._subject} are paused: resume them before you use them")
