"""Keeps PyTorch out of its expandable segments while the process's tag is paused.

They lie in that tag, so they cannot grow then. With the setting off, PyTorch calls `cudaMalloc`,
which gives ordinary memory.
"""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch

from vmm.torch import _install, _segments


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
                self._is_turned_off |= _exchange_setting(False)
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
                _exchange_setting(True)
                self._is_turned_off = False


def has_unpausable_segment() -> bool:
    """One that PyTorch began while the tag was paused, or without the preload library."""
    if (
        not torch.cuda.is_initialized()
        or not _install.try_install()
        or _segments.is_snapshot_slow()
    ):
        return False
    return any(
        each["is_expandable"] and each["allocated_size"] and _segments.tag_of(each) is None
        for each in _segments.snapshot()
    )


def _exchange_setting(is_on: bool) -> bool:
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    if settings["expandable_segments"] != is_on:
        # PyTorch resets some of the settings that the text leaves out.
        others = re.sub(r"expandable_segments\s*:[^,]*,?", "", settings["PYTORCH_CUDA_ALLOC_CONF"])
        text = f"expandable_segments:{is_on},{others}".rstrip(", ")
        torch._C._accelerator_setAllocatorSettings(text)
    return bool(settings["expandable_segments"])
