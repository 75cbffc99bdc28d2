"""Which storages something other than their tensors can reach by address."""

import bisect
import functools
import weakref
from typing import Any

import torch

from . import _tensors, captures, tensors, unknown_build

_earlier_aliases: dict[int, tuple[weakref.ref[Any], int]] = {}
"""By id, each with its address."""


@functools.cache
def watch() -> None:
    try:
        _tensors.watch_dlpack_exports(torch._C)
    except RuntimeError as error:
        raise unknown_build(error) from None
    describe = torch.Tensor.__cuda_array_interface__.fget

    @functools.wraps(describe)
    def describe_and_remember(tensor: torch.Tensor) -> object:
        description = describe(tensor)
        remember(tensor.untyped_storage(), "another library has its __cuda_array_interface__")
        return description

    torch.Tensor.__cuda_array_interface__ = property(describe_and_remember)


def remember(storage: torch.UntypedStorage, user: str) -> None:
    """For a user that does not say when it lets go."""
    storage._vmm_user = user


def add_earlier(alias: object, address: int) -> None:
    """For an array from before `watch` that does not own its memory."""
    key = id(alias)
    _earlier_aliases[key] = weakref.ref(alias, lambda _: _earlier_aliases.pop(key, None)), address


class Users:
    """Those that there are when it is made."""

    def __init__(self) -> None:
        earlier = (address for _, address in list(_earlier_aliases.values()))
        self._addresses = sorted([*_tensors.dlpack_exports(), *earlier])

    def addresses(self) -> list[int]:
        """Of the exports through DLPack."""
        return self._addresses

    def of(self, storage: torch.UntypedStorage) -> str | None:
        """Says who may still use the storage's present address, if anybody may."""
        if captures.may_use(storage):
            return "a graph that is still alive may have captured it"
        return self.outside_pytorch(storage)

    def outside_pytorch(self, storage: torch.UntypedStorage) -> str | None:
        begin = tensors.address_of(storage)
        index = bisect.bisect_left(self._addresses, begin)
        if index < len(self._addresses) and self._addresses[index] < begin + storage.nbytes():
            return "a user of DLPack has it"
        if storage.resizable() and not tensors.is_sole_owner(storage):
            return "it was sent to another process, or is a lazy clone"
        return getattr(storage, "_vmm_user", None)
