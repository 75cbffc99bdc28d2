from __future__ import annotations

import threading

from ._library import native
from ._options import Size, Wait, choice
from ._sizes import parse_size


class GrowableBuffer:
    """Addresses whose pages come and go, with no move and no copy. It is paused with its tag.

    A call that unmaps pages first waits for the device. With `wait="none"` the caller promises that
    no work uses them.
    """

    def __init__(self, handle: native.Growable) -> None:
        self._handle = handle
        self._lock = threading.RLock()
        info = handle.describe()
        self.data: int = info["data"]
        self.capacity: int = info["capacity"]
        self.page_size: int = info["page_size"]

    @property
    def size(self) -> int:
        with self._lock:
            return int(self._handle.describe()["size"])

    def committed_bytes(self) -> int:
        with self._lock:
            return int(self._handle.describe()["committed_bytes"])

    def is_committed(self, offset: Size, size: Size) -> bool:
        return self._handle.is_committed(parse_size(offset), parse_size(size))

    def resize(self, size: Size, wait: Wait = "device") -> None:
        """Growing commits the new bytes. Shrinking gives back every page after the new end."""
        with self._lock:
            self._handle.resize(parse_size(size), choice(wait, Wait))

    def commit(self, offset: Size, size: Size) -> None:
        """Commits every page that the bytes touch."""
        self._handle.commit(parse_size(offset), parse_size(size))

    def commit_offloaded(self, offset: Size, size: Size) -> None:
        """As `commit`, but the new pages are host memory."""
        self._handle.commit_offloaded(parse_size(offset), parse_size(size))

    def commit_ahead(self, size: Size) -> None:
        """Starts committing that much beyond the end in the background, and returns at once."""
        with self._lock:
            self._handle.commit_ahead(parse_size(size))

    def decommit(self, offset: Size, size: Size, wait: Wait = "device") -> None:
        """Gives back whole pages."""
        self._handle.decommit(parse_size(offset), parse_size(size), choice(wait, Wait))

    def alias(
        self,
        offset: Size,
        source: GrowableBuffer,
        source_offset: Size,
        size: Size,
        wait: Wait = "device",
    ) -> None:
        """Points whole pages at the memory of committed pages of `source`, in the same tag."""
        pages = source._handle, parse_size(source_offset), parse_size(size)
        self._handle.alias(parse_size(offset), *pages, choice(wait, Wait))
