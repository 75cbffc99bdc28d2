from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from ._library import native

if TYPE_CHECKING:
    from socket import socket


class ImportedBuffer:
    """A mapping of another process's buffer, which stays good when that one frees it or dies."""

    def __init__(self, handle: native.Import) -> None:
        self._handle = handle
        self._lock = threading.RLock()
        self.data: int = handle.data()
        self.size: int = handle.size()

    def is_mapped(self) -> bool:
        with self._lock:
            return self._handle.is_mapped()

    def unmap(self) -> None:
        """Waits for the device and lets go of the memory, so that the exporter can pause it."""
        with self._lock:
            self._handle.unmap()

    def remap(self, connection: socket) -> None:
        """After `unmap`: maps what is exported next, at the same addresses."""
        with self._lock:
            self._handle.remap(connection.fileno())
