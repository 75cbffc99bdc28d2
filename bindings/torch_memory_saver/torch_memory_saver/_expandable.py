"""Keeps PyTorch out of its expandable segments while the process's tag is paused.

They lie in that tag, so they cannot grow then. With the setting off, PyTorch calls `cudaMalloc`,
which gives ordinary memory.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from vmm.torch import integration


class ExpandableSegments:
    def __init__(self, cdll: Any) -> None:
        self._cdll = cdll
        self._lock = threading.Lock()
        self._is_turned_off = False
        self._pauses = 0

    @contextlib.contextmanager
    def around_pause(self) -> Iterator[None]:
        with self._lock:
            if self._cdll.tms_vmm_has_expandable_segments():
                self._is_turned_off |= integration.exchange_expandable_segments(False)
            self._pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
            self.turn_on_if_resident()

    def turn_on_if_resident(self) -> None:
        with self._lock:
            if (
                self._is_turned_off
                and not self._pauses
                and self._cdll.tms_vmm_can_expand_segments()
            ):
                integration.exchange_expandable_segments(True)
                self._is_turned_off = False


def has_unpausable_segment() -> bool:
    """One that PyTorch began while the tag was paused, or without the preload library."""
    is_in_use = torch.cuda.is_initialized() and integration.try_install()
    return is_in_use and integration.has_untagged_expandable_segment()
