from __future__ import annotations

from ctypes import c_size_t, c_void_p

from ._native import Handle, ask, lib, text
from ._sizes import UNLIMITED, parse_size


class Quota:
    """A limit on resident device memory, which arenas can share. Paused memory is not charged."""

    def __init__(self, limit: int | str = UNLIMITED, parent: Quota | None = None) -> None:
        above = parent._handle if parent is not None else None
        self._adopt(ask(c_void_p, lib().vmm_quota_create, parse_size(limit), above))

    @classmethod
    def named(cls, name: str, limit: int | str) -> Quota:
        """The quota of that name among this user's processes. The first one's `limit` applies."""
        quota = cls.__new__(cls)
        quota._adopt(ask(c_void_p, lib().vmm_quota_named, text(name), parse_size(limit)))
        return quota

    def limit(self) -> int:
        return int(ask(c_size_t, lib().vmm_quota_limit, self._handle))

    def set_limit(self, size: int | str) -> None:
        lib().vmm_quota_set_limit(self._handle, parse_size(size))

    def used(self) -> int:
        return int(ask(c_size_t, lib().vmm_quota_used, self._handle))

    def available(self) -> int:
        return int(ask(c_size_t, lib().vmm_quota_available, self._handle))

    def _adopt(self, handle: int) -> None:
        self._handle = Handle(handle, lib().vmm_quota_destroy)
