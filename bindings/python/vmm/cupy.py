"""Pausable CuPy arrays. `vmm.Arena.of_process(device)` pauses and resumes them."""

import ctypes
from collections.abc import Callable
from typing import Any

import cupy

from ._native import last_error, lib, text

__all__ = ["allocator"]


def allocator(tag: str = "default") -> Callable[[int], Any]:
    """For `cupy.cuda.using_allocator`. It caches nothing, and each free waits for the device."""
    name = ctypes.create_string_buffer(text(tag))
    hooks = lib().vmm_cupy_malloc, lib().vmm_cupy_free
    addresses = (ctypes.cast(hook, ctypes.c_void_p).value for hook in hooks)
    native = cupy.cuda.memory.CFunctionAllocator(ctypes.addressof(name), *addresses, name)

    def allocate(size: int) -> Any:
        pointer = native.malloc(size)
        if size and not pointer.ptr:  # CuPy would go on to use it.
            raise last_error()
        return pointer

    return allocate
