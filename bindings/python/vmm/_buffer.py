from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_void_p
from typing import TYPE_CHECKING, Any

from ._device import host_bytes
from ._errors import InvalidArgument, InvalidState
from ._native import Handle, ask, lib

if TYPE_CHECKING:
    from ._arena import Arena

_DLPACK_DEVICES = {"host": 1, "cuda": 2, "hip": 10}
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
# A capsule points at its name and may outlive this module, so the names are never freed.
_CAPSULE_NAMES = (b"dltensor", b"dltensor_versioned")
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_CAPSULE_NAMES))


class Buffer:
    """Device memory from `Arena.allocate`. Arrays made from it by DLPack keep the memory alive."""

    def __init__(self, arena: Arena, handle: int, size: int, tag: str) -> None:
        self._arena = arena
        self._handle: Handle | None = Handle(handle, lib().vmm_buffer_destroy)
        self._data: int = lib().vmm_buffer_data(handle) or 0
        self.size = size
        self.tag = tag

    def __repr__(self) -> str:
        return f"<vmm.Buffer of {self.size} bytes at {self._data:#x} in {self.tag!r}>"

    @property
    def data(self) -> int:
        """The address, which never changes."""
        self._live()
        return self._data

    def free(self, stream: int | None = None) -> None:
        """Frees after all work on the device, or in the order of `stream` and with no wait."""
        handle = self._handle
        if handle is None:
            return
        if stream is None:
            handle.finalizer()
        else:
            lib().vmm_buffer_destroy_async(self._arena._handle, handle, stream)
            handle.finalizer.detach()
        self._handle = None

    def write(self, source: Any, offset: int = 0) -> None:
        """Copies from a contiguous buffer on the host, and waits."""
        view = memoryview(source)
        data = view.tobytes() if view.readonly else host_bytes(view)
        lib().vmm_copy(self._arena._handle, self._resident(offset, len(data)), data, len(data))

    def read(self, offset: int = 0, size: int | None = None) -> bytearray:
        size = self.size - offset if size is None else size
        address = self._resident(offset, size)
        result = bytearray(size)
        lib().vmm_copy(self._arena._handle, host_bytes(result), address, size)
        return result

    def fill(self, value: int) -> None:
        if not 0 <= value <= 255:
            raise InvalidArgument(f"{value} is not a byte")
        lib().vmm_fill(self._arena._handle, self._resident(0, self.size), value, self.size)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_DEVICES[self._arena.device.backend], self._arena.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports the bytes. A buffer does not know what work uses it, so nothing is waited for."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a vmm.Buffer is exported only where it lies")
        self._resident(0, 0)
        major = int(max_version is not None and max_version[0] >= 1)
        tensor = ask(c_void_p, lib().vmm_buffer_to_dlpack, self._live(), major)
        destructor = ctypes.cast(lib().vmm_dlpack_capsule_destructor, c_void_p)
        return _new_capsule(tensor, _CAPSULE_NAMES[major], destructor)

    def _live(self) -> Handle:
        if self._handle is None:
            raise InvalidState("the buffer was freed")
        return self._handle

    def _resident(self, offset: int, size: int) -> int:
        if not 0 <= offset <= offset + size <= self.size:
            raise InvalidArgument(f"{size} bytes at {offset} are not within {self.size} bytes")
        if self._arena.is_paused(self.tag):
            raise InvalidState(f'tag "{self.tag}" is paused')
        return self.data + offset


def address_of(data: Buffer | int) -> int:
    return data.data if isinstance(data, Buffer) else data
