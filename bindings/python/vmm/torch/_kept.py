"""The marks of kept tensors, which must not pass to the next tensor in the same block."""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from .._arena import Arena
from .._errors import InvalidArgument

_lock = threading.RLock()
_storages: defaultdict[int, dict[tuple[int, int], weakref.ref[Any] | None]] = defaultdict(dict)
"""By device, and then by address and size. None for a mark that stays until its segment goes."""


def keep(device: int, storage: torch.UntypedStorage) -> None:
    block = storage.data_ptr(), storage.nbytes()
    with _lock:
        # A storage that cannot be resized is an alias, as from DLPack, which the block may outlive.
        _storages[device][block] = weakref.ref(storage) if storage.resizable() else None
        Arena.of_process(device).mark(*block, "keep")


def unmark_dead(device: int) -> None:
    arena = Arena.of_process(device)
    with _lock:
        kept = _storages[device]
        live = {block for block, storage in kept.items() if _has(storage, block[0])}
        for block in kept.keys() - live:
            found = arena.find(block[0])
            if found and (arena.is_paused(found.tag) or arena.is_frozen(found.tag)):
                continue  # Marks cannot change now, so a later call does it.
            with contextlib.suppress(InvalidArgument):  # Its segment is gone, and the mark with it.
                for gap in _uncovered(*block, live):
                    arena.mark(*gap, "inherit")
            del kept[block]


def _has(reference: weakref.ref[Any] | None, address: int) -> bool:
    storage = None if reference is None else reference()
    return reference is None or (storage is not None and storage.data_ptr() == address)


def _uncovered(address: int, size: int, blocks: set[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """The parts of a dead block that no newer kept tensor lies in."""
    end = address + size
    for begin, length in sorted(b for b in blocks if b[0] < end and b[0] + b[1] > address):
        yield address, max(begin - address, 0)
        address = begin + length
    yield address, max(end - address, 0)
