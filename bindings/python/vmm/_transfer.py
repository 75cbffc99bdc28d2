from __future__ import annotations

import atexit
import contextlib
import weakref
from ctypes import c_bool
from typing import TYPE_CHECKING

from ._buffer import Buffer, address_of
from ._native import Handle, ask, ask_record, lib
from ._results import Report

if TYPE_CHECKING:
    from ._arena import Arena

_transfers: weakref.WeakSet[Transfer] = weakref.WeakSet()


class Transfer:
    """A pause, resume or swap on a thread of its own. Dropping it waits for the end."""

    def __init__(self, arena: Arena, handle: int) -> None:
        # The arena has the callbacks, so it must last until the transfer has ended.
        self._handle = Handle(handle, lambda h, _=arena: lib().vmm_transfer_destroy(h))
        _transfers.add(self)

    def block(self, stream: int, data: Buffer | int) -> None:
        """Holds back later work on `stream` until the buffer around `data` has arrived."""
        lib().vmm_transfer_block(self._handle, stream, address_of(data))

    def is_done(self) -> bool:
        return bool(ask(c_bool, lib().vmm_transfer_is_done, self._handle))

    def wait(self) -> Report:
        """Returns or raises what the blocking call would have."""
        return ask_record(Report, lib().vmm_transfer_wait, self._handle)


@atexit.register
def _finish_while_callbacks_can_run() -> None:
    for transfer in list(_transfers):
        with contextlib.suppress(Exception):
            transfer.wait()
