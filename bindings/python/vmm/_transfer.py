from __future__ import annotations

from collections.abc import Generator
from typing import Any

from ._buffer import Buffer, range_of
from ._library import native
from ._options import Size
from ._results import Report


class Transfer:
    """A pause, resume or swap on a thread of its own.

    Dropping it waits for the end, unless a callback or the garbage collector drops it.
    """

    def __init__(self, handle: native.Transfer) -> None:
        self._handle = handle

    def block(self, stream: int, data: Buffer | int, size: Size | None = None) -> None:
        """Holds back later work on `stream` until `size` bytes, or the whole buffer, arrive."""
        self._handle.block(stream, *range_of(data if size is None else (data, size)))

    def is_done(self) -> bool:
        return self._handle.is_done()

    def wait(self) -> Report:
        """Returns or raises what the blocking call would have, as often as it is asked."""
        return Report(**self._handle.wait())

    def __await__(self) -> Generator[Any, None, Report]:
        """As `wait`, while the event loop runs. The transfer goes on if the task is cancelled."""
        import asyncio  # Here, so that only programs which await pay for these two imports.

        from ._threads import run_on_new_thread

        return asyncio.wrap_future(run_on_new_thread(self.wait)).__await__()
