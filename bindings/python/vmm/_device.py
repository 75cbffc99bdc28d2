from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ._library import native
from ._results import MemoryInfo


def built_backend() -> str:
    """What the package was built for: cuda, hip, or host alone."""
    return native.built_backend()


def gpu_count() -> int:
    """0 without a driver, and in a build for the host."""
    return native.gpu_count()


class Device:
    """An arena's device."""

    def __init__(self, arena: native.Arena) -> None:
        info = native.device_info(arena)
        self._arena = arena
        self.backend: str = info["backend"]
        self.ordinal: int = info["ordinal"]
        self.granularity: int = info["granularity"]
        self.has_kernels: bool = info["has_kernels"]
        self.offloading: bool = info["offloading"]

    def __repr__(self) -> str:
        return f"<vmm.Device {self.backend}:{self.ordinal}>"

    def memory_info(self) -> MemoryInfo:
        """As the driver sees it, so other processes change it."""
        return MemoryInfo(**native.memory_info(self._arena))

    def synchronize(self) -> None:
        native.synchronize(self._arena)

    @contextlib.contextmanager
    def register_host(self, memory: Any) -> Iterator[int]:
        """Pins a writable, contiguous buffer, and yields the address that kernels use for it."""
        registration = native.register_host(self._arena, memory)
        try:
            yield registration.device_data()
        finally:
            registration.unregister()
