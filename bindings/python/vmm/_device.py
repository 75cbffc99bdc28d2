import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

from ._native import DeviceInfo, Handle, ask, lib
from ._results import MemoryInfo


def built_backend() -> str:
    """What the package was built for: cuda, hip, or host alone."""
    return str(lib().vmm_built_backend().decode())


def gpu_count() -> int:
    """0 without a driver, and in a build for the host."""
    return int(ask(c_int, lib().vmm_gpu_count))


def host_bytes(memory: Any) -> "ctypes.Array[ctypes.c_char]":
    """The bytes of a writable, contiguous buffer. It cannot be resized while they are held."""
    view = memoryview(memory)
    return (ctypes.c_char * view.nbytes).from_buffer(view)


class Device:
    """An arena's device."""

    def __init__(self, arena: Handle) -> None:
        info = DeviceInfo()
        lib().vmm_device(arena, byref(info))
        self._arena = arena
        self.backend: str = info.backend.decode()
        self.ordinal: int = info.ordinal
        self.granularity: int = info.granularity
        self.has_kernels: bool = info.has_kernels

    def __repr__(self) -> str:
        return f"<vmm.Device {self.backend}:{self.ordinal}>"

    def memory_info(self) -> MemoryInfo:
        """As the driver sees it, so other processes change it."""
        free, total = c_size_t(), c_size_t()
        lib().vmm_memory_info(self._arena, byref(free), byref(total))
        return MemoryInfo(free.value, total.value)

    def synchronize(self) -> None:
        lib().vmm_synchronize(self._arena)

    @contextlib.contextmanager
    def register_host(self, memory: Any) -> Iterator[int]:
        """Pins a writable, contiguous buffer, and yields the address that kernels use for it."""
        data = host_bytes(memory)
        view = c_void_p()
        pinned = ask(c_void_p, lib().vmm_host_register, self._arena, data, len(data), byref(view))
        try:
            yield view.value or 0
        finally:
            lib().vmm_host_unregister(pinned)
