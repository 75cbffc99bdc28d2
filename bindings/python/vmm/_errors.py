from ._library import native


class Error(RuntimeError):
    """Any failure of the library."""

    code: int = 0
    """The vendor's code or `errno`; 0 if the library itself refused."""


class InvalidArgument(Error, ValueError):
    """The request could never succeed."""


class InvalidState(Error):
    """Not now: the tag is paused or frozen, a stream is capturing, ..."""


class Unavailable(Error):
    """There is no such driver, device or feature."""


class Damaged(Error):
    """Stored bytes are not what was written."""


class TimedOut(Error):
    """A wait ended at the caller's timeout."""


class OutOfMemory(Error, MemoryError):
    """Something ran out. The call can be tried again."""

    resource: str = "device"
    """One of device, host, address_space, quota, file_descriptors and disk."""
    requested: int = 0
    available: int = 0


def check(status: int) -> None:
    """Follows a call that reached libvmm by another way, such as ctypes, on this thread.

    It raises libvmm's last error, or the exception of a callback. Call it after a success too,
    since a Ctrl-C during a hook is raised here.
    """
    native.check(status)
