"""Gives back the memory of the gradients that were moved into a tag, once they have all died.

The next gradients are made outside the tag, so the blocks of these would lie idle.
"""

import itertools
import threading
import time
import weakref

import torch

from .. import _pausing
from .._guards.tag_guard import TagGuard
from .._internals import segments

_TIMEOUT_SECONDS = 1.0


def empty_cache_after(gradients: list[torch.UntypedStorage], guard: TagGuard) -> None:
    deaths, count = itertools.count(1), len(gradients)

    def count_death(address: int) -> None:
        if next(deaths) != count or torch.cuda.is_current_stream_capturing():
            return
        # The wait keeps the next gradients from being made first. A finalizer can run under a lock
        # that emptying needs, so that is left to another thread, and the wait is bounded.
        has_emptied = threading.Event()
        arguments = guard, has_emptied, address
        threading.Thread(target=_empty_cache_twice, args=arguments, name="vmm: empty cache").start()
        has_emptied.wait(_TIMEOUT_SECONDS)

    for gradient in gradients:
        weakref.finalize(gradient, count_death, gradient.data_ptr()).atexit = False


def _empty_cache_twice(guard: TagGuard, has_emptied: threading.Event, last_address: int) -> None:
    """The second time is for the last block, which is freed only after its finalizer."""
    try:
        _empty_cache(guard)
    finally:
        has_emptied.set()
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while _is_block_in_use(last_address) and time.monotonic() < deadline:
        time.sleep(0.001)
    _empty_cache(guard)


def _empty_cache(guard: TagGuard) -> None:
    if not guard.is_pausing and not guard.is_paused:  # Otherwise the resume does it.
        _pausing.empty_cache(guard.device)


def _is_block_in_use(address: int) -> bool:
    blocks = (block for segment in segments.snapshot() for block in segments.blocks_of(segment))
    return any(start == address and is_live for start, _, is_live in blocks)
