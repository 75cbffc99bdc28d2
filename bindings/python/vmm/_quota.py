from __future__ import annotations

from ._library import native
from ._sizes import UNLIMITED, Size, parse_size
from ._text import text


class Quota:
    """A limit on resident device memory, which arenas can share. Paused memory is not charged."""

    def __init__(self, limit: Size = UNLIMITED, parent: Quota | None = None) -> None:
        above = parent._handle if parent is not None else None
        self._handle: native.Quota = native.create_quota(parse_size(limit), above)

    @classmethod
    def named(cls, name: str, limit: Size) -> Quota:
        """The quota of that name among this user's processes. The first one's `limit` applies."""
        quota = cls.__new__(cls)
        quota._handle = native.named_quota(text(name), parse_size(limit))
        return quota

    def limit(self) -> int:
        return self._handle.limit()

    def set_limit(self, size: Size) -> None:
        self._handle.set_limit(parse_size(size))

    def used(self) -> int:
        return self._handle.used()

    def available(self) -> int:
        return self._handle.available()
