"""Makes PyTorch refuse every access to some storages, and so to all their tensors and views.

PyTorch tests a flag of the storage whenever it takes its address, so allowed storages cost nothing.
"""

from __future__ import annotations

import array
import functools
import itertools
import re
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch

from . import _tensors, tensors, unknown_build

_MARKER = "vmm guard "
_MARKER_AND_NUMBER = re.compile(_MARKER.encode() + rb"(\d+) says: ")
_ROW_WORDS = 4
_ID, _ADDRESS, _IS_FORBIDDEN = 0, 1, 2

_LAUNCHERS = ("bitsandbytes.", "torch._inductor.", "triton.")
"""These ask for an address in order to launch a kernel on it."""
_STATIC_LAUNCHER = "torch._inductor.runtime.static_"
"""It crashes if `data_ptr` raises. So it gets None, and its error about that is replaced."""
_LAUNCHER_GOT_NONE = b"data_ptr method of Pointer object must return 64-bit int"


class Refuser(Protocol):
    """Says what a use of its table's forbidden storages comes to."""

    def error(self) -> Exception: ...
    def wait_for(self, storages: list[torch.UntypedStorage]) -> bool:
        """Waits for storages that are on their way and allows them. False if they are not."""


_lock = threading.RLock()
_numbers = itertools.count()
_tables: weakref.WeakValueDictionary[int, StorageTable] = weakref.WeakValueDictionary()
_refused_launch = threading.local()


class StorageTable:
    """It keeps no storage alive. A storage is in one table at a time.

    A permanent table gives up no storage to another, and its refuser answers for the allowed ones
    too, since it may forbid them again at any moment.
    """

    def __init__(self, subject: str, refuser: Refuser, *, is_permanent: bool = False) -> None:
        _explain_refusals()
        number = next(_numbers)
        self.refuser = refuser
        self.is_permanent = is_permanent
        self._message = f"{_MARKER}{number} says: {subject} cannot be used now"
        self._rows = array.array("Q")
        self._row_numbers: dict[int, int] = {}  # By the storage's id.
        self._lacking_message: set[int] = set()
        _tables[number] = self

    def __del__(self, free: object = torch.UntypedStorage._free_weak_ref) -> None:
        for storage_id in self._row_numbers:
            free(storage_id)  # type: ignore[operator]

    def __len__(self) -> int:
        return len(self._row_numbers)

    def addresses(self) -> set[int]:
        with _lock:
            self.forget_lost()
            return set(self._rows[_ADDRESS::_ROW_WORDS])

    def add(self, storages: Iterable[torch.UntypedStorage]) -> None:
        """They are allowed until the next `forbid`."""
        with _lock:
            self.forget_lost()
            for storage in storages:
                if storage._cdata in self._row_numbers:
                    continue
                if (other := table_of(storage)) is not None:
                    if other.is_permanent:
                        continue
                    other.remove(storage)
                self._row_numbers[storage._cdata] = len(self._row_numbers)
                self._rows.extend((storage._weak_ref(), tensors.address_of(storage), 0, 0))
                self._lacking_message.add(storage._cdata)
                storage._vmm_table = self

    def remove(self, storage: torch.UntypedStorage) -> None:
        with _lock:
            if storage._cdata in self._row_numbers:
                self._remove(storage._cdata)

    def forget_lost(self) -> bool:
        """Removes the storages that have died or have other memory. Returns whether any had."""
        with _lock:
            if _tensors.are_in_place(*self._all_rows()):
                return False
            for storage_id in list(self._row_numbers):
                if not _tensors.are_in_place(*self._row_of(storage_id)):
                    self._remove(storage_id)
            return True

    def forbid(self) -> None:
        with _lock:
            _tensors.forbid(*self._all_rows())
            while self._lacking_message:
                storage_id = self._lacking_message.pop()
                if self._rows[self._row_numbers[storage_id] * _ROW_WORDS + _IS_FORBIDDEN]:
                    torch._C._set_storage_data_ptr_access_error_msg(storage_id, self._message)

    def allow(self, storages: Iterable[torch.UntypedStorage] | None = None) -> None:
        """None stands for all."""
        with _lock:
            if storages is None:
                _tensors.allow(*self._all_rows())
            for storage in storages or ():
                if storage._cdata in self._row_numbers:
                    _tensors.allow(*self._row_of(storage._cdata))

    def _all_rows(self) -> tuple[int, int]:
        return self._rows.buffer_info()[0], len(self._row_numbers)

    def _row_of(self, storage_id: int) -> tuple[int, int]:
        offset = self._row_numbers[storage_id] * _ROW_WORDS * self._rows.itemsize
        return self._rows.buffer_info()[0] + offset, 1

    def _remove(self, storage_id: int) -> None:
        """The last row takes its place."""
        _tensors.allow(*self._row_of(storage_id))
        number, last = self._row_numbers[storage_id], self._rows[-_ROW_WORDS:]
        self._rows[number * _ROW_WORDS : (number + 1) * _ROW_WORDS] = last
        self._row_numbers[last[_ID]] = number
        del self._rows[-_ROW_WORDS:], self._row_numbers[storage_id]
        self._lacking_message.discard(storage_id)
        torch.UntypedStorage._free_weak_ref(storage_id)


def table_of(storage: torch.UntypedStorage) -> StorageTable | None:
    """The one that it was last added to. It may have left that since."""
    return getattr(storage, "_vmm_table", None)


def refuser_of(tensor: torch.Tensor) -> Refuser | None:
    """None unless its storage is forbidden, or is in a permanent table."""
    if not tensors.storage_address_of(tensor) and not _tensors.forbidden_storage_of(tensor):
        return None
    with tensors.without_subclass_overrides():
        table = table_of(tensor.untyped_storage())
    if table is None or not (table.is_permanent or _tensors.forbidden_storage_of(tensor)):
        return None
    return table.refuser


@functools.cache
def _explain_refusals() -> None:
    types = torch._C.TensorBase, torch._C.StorageBase
    markers = _MARKER.encode(), _LAUNCHER_GOT_NONE
    try:
        _tensors.explain_refusals(*types, _address_of_forbidden, markers, _error_for)
    except RuntimeError as error:
        raise unknown_build(error) from None


def _error_for(message: bytes) -> Exception | None:
    found = _MARKER_AND_NUMBER.search(message)
    table = _tables.get(int(found[1])) if found else vars(_refused_launch).pop("table", None)
    return None if table is None else table.refuser.error()


def _address_of_forbidden(item: torch.Tensor | torch.UntypedStorage) -> int | None:
    """A program may still read an address, unless that is plainly for a kernel."""
    with tensors.without_subclass_overrides():
        is_tensor = isinstance(item, torch.Tensor)
        storage = item.untyped_storage() if is_tensor else item
        offset = item.storage_offset() * item.element_size() if is_tensor else 0
    table = table_of(storage)
    if table is None:
        raise RuntimeError("PyTorch has forbidden access to the data of this storage")
    caller = sys._getframe(1)
    module, function = caller.f_globals.get("__name__", ""), caller.f_code.co_name
    is_for_kernel = module.startswith(_LAUNCHERS) or function == "__cuda_array_interface__"
    if table.refuser.wait_for([storage]) or not is_for_kernel:
        return tensors.address_of(storage) + int(offset)
    if module.startswith(_STATIC_LAUNCHER) and function == "run":
        _refused_launch.table = table
        return None
    raise table.refuser.error()
