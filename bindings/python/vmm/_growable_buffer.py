from __future__ import annotations

import threading

from ._library import native
from ._options import Size
from ._sizes import parse_size


class GrowableBuffer:
    """Addresses whose pages come and go, with no move and no copy. It is paused with its tag."""

    def __init__(self, handle: native.Growable) -> None:
        self._handle = handle
        self._lock = threading.RLock()
        info = handle.describe()
        self.data: int = info["data"]
        self.capacity: int = info["capacity"]

    @property
    def size(self) -> int:
        with self._lock:
            return int(self._handle.describe()["size"])

    def resize(self, size: Size) -> None:
        """Shrinking waits for the device, and gives back every page after the new end."""
        with self._lock:
            self._handle.resize(parse_size(size))
