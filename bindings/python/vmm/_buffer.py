from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ._device import Device
from ._errors import InvalidArgument
from ._library import native
from ._options import Size
from ._sizes import UNLIMITED, parse_size

_DLPACK_DEVICES = {"host": 1, "cuda": 2, "hip": 10}


class Buffer:
    """Device memory from `Arena.allocate`. Arrays made from it by DLPack keep the memory alive."""

    def __init__(self, handle: native.Buffer, device: Device, size: int, tag: str) -> None:
        self._handle = handle
        self._device = device
        self._data = handle.data()
        self.size = size
        self.tag = tag

    def __repr__(self) -> str:
        return f"<vmm.Buffer of {self.size} bytes at {self._data:#x} in {self.tag!r}>"

    @property
    def data(self) -> int:
        """The address, which never changes."""
        return self._handle.data()

    def free(self, stream: int | None = None) -> None:
        """Frees after all work on the device, or in the order of `stream` and with no wait."""
        self._handle.free(stream)

    def write(self, source: Any, offset: Size = 0) -> None:
        """Copies from a contiguous buffer on the host, and waits."""
        view = memoryview(source)
        self._handle.write(parse_size(offset), view if view.c_contiguous else view.tobytes())

    def read(self, offset: Size = 0, size: Size | None = None) -> bytearray:
        offset = parse_size(offset)
        size = self.size - offset if size is None else parse_size(size)
        if not 0 <= offset <= offset + size <= self.size:
            raise InvalidArgument(f"{size} bytes at {offset} are not within {self.size} bytes")
        result = bytearray(size)
        self._handle.read(offset, result)
        return result

    def fill(self, value: int) -> None:
        if not 0 <= value <= 255:
            raise InvalidArgument(f"{value} is not a byte")
        self._handle.fill(value)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_DEVICES[self._device.backend], self._device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports the bytes, as read-only if the tag is frozen.

        A buffer does not know what work uses it, so nothing is waited for.
        """
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a vmm.Buffer is exported only where it lies")
        return self._handle.to_dlpack(max_version is not None and max_version[0] >= 1)


Order = Iterable[Buffer | int | tuple[Buffer | int, Size]]
"""Buffers, addresses in buffers, and (data, size) pairs. For a transfer, as they are to arrive."""


def address_of(data: Buffer | int) -> int:
    return data.data if isinstance(data, Buffer) else data


def range_of(item: Buffer | int | tuple[Buffer | int, Size]) -> tuple[int, int]:
    """A pair of an address and a size; or, for anything else, all of the buffer around it."""
    data, size = item if isinstance(item, tuple) else (item, UNLIMITED)
    return address_of(data), parse_size(size)
