"""Measures where PyTorch keeps a tensor's storage, and a storage's address and flags.

It looks for known values in a tensor on the CPU, and watches what PyTorch's own setter changes.
"""

import ctypes
import functools

import torch

from . import _tensors, unknown_build

_WORD = 8
_TENSOR_IMPL_WORDS = 8
_STORAGE_IMPL_WORDS = 10


@functools.cache
def measure() -> None:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        tensor = torch.empty(1, device="cpu")
        storage = tensor.untyped_storage()
        impl, address = storage._cdata, storage.data_ptr()
        offsets = (
            _offset_of(tensor._cdata, id(tensor), torch._C.TensorBase.__basicsize__ // _WORD),
            _offset_of(impl, tensor._cdata, _TENSOR_IMPL_WORDS),
            _offset_of(impl, id(storage), torch._C.StorageBase.__basicsize__ // _WORD),
            _offset_of(address, impl, _STORAGE_IMPL_WORDS),
        )
        _tensors.set_layout(*offsets, *_find_flags(impl))
        if not _tensors.is_sole_owner(storage) or _tensors.forbidden_storage_of(tensor) != impl:
            raise unknown_build("vmm does not know how this build lays out a storage")


def _words_at(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _offset_of(value: int, address: int, count: int) -> int:
    words = _words_at(address, count)
    if value not in words:
        raise unknown_build("vmm does not know how this build lays out a tensor")
    return words.index(value) * _WORD


def _find_flags(impl: int) -> tuple[int, int]:
    """The offset of the word in which booleans become true, and their bits."""
    before = _words_at(impl, _STORAGE_IMPL_WORDS)
    torch._C._set_storage_data_ptr_access_error_msg(impl, "")
    after = _words_at(impl, _STORAGE_IMPL_WORDS)
    changes = [
        (i * _WORD, old ^ new) for i, (old, new) in enumerate(zip(before, after, strict=True))
    ]
    flags = [(offset, bits) for offset, bits in changes if bits and not bits & ~0x0101010101010101]
    if len(flags) != 1:
        raise unknown_build("vmm does not know how this build forbids access to a storage")
    return flags[0]
