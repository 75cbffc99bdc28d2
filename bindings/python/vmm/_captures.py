"""Announces graph captures, so that no wait for the whole device breaks one.

`device` is a GPU's ordinal. Nothing here opens an arena or initialises the driver, and every wait
is without the GIL.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from ._library import native

_announced: dict[native.Capture, tuple[int, int]] = {}
"""The device and the thread of each capture, oldest first."""

os.register_at_fork(after_in_child=_announced.clear)


def begin(device: int) -> None:
    """Says that this thread is about to capture. It waits for earlier waits for the device."""
    _announced[native.begin_capture(device)] = (device, threading.get_ident())


def end(device: int) -> None:
    """Ends this thread's latest announcement, or else the oldest of another thread, if any.

    Buffers that were dropped during the captures are freed when the last one ends.
    """
    announced = _announced.copy().items()
    own = [capture for capture, key in announced if key == (device, threading.get_ident())]
    others = [capture for capture, key in announced if key[0] == device]
    for capture in (*reversed(own), *others):
        if _announced.pop(capture, None) is not None:
            capture.end()
            return


@contextlib.contextmanager
def excluded(device: int) -> Iterator[None]:
    """Waits for the captures of other threads, and keeps new ones from beginning.

    It can be nested, and several threads can be inside. A capturing thread gets `InvalidState`.
    """
    exclusion = native.exclude_captures(device)
    try:
        yield
    finally:
        exclusion.end()
