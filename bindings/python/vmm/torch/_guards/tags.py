"""The guards of all tags. The arena's hooks keep them in step, whoever pauses or resumes."""

import functools
import os
import threading
from collections.abc import Collection

import torch

from ..._arena import Arena
from ..._errors import InvalidState
from .._internals import allocator, segments, tensors, writes
from .._internals.storage_table import refuser_of
from . import discovery
from .tag_guard import TagGuard

unguarded_prefixes: tuple[str, ...] = ()
"""Tags that start with one of these are left to the engine that manages them."""

_lock = threading.RLock()
_guards: dict[tuple[int, str], TagGuard] = {}
_frozen: set[tuple[int, str]] = set()


def guard_of(device: int, tag: str) -> TagGuard:
    """Makes it at first use."""
    if (guard := _guards.get((device, tag))) is not None:
        return guard
    with _lock:
        _follow_arena(device)
        guard = _guards.setdefault((device, tag), TagGuard(device, tag))
    _after_change(device, [tag])
    return guard


def existing_guards(device: int, tags: Collection[str] | None = None) -> list[TagGuard]:
    if tags is None:
        return [guard for guard in list(_guards.values()) if guard.device == device]
    return [_guards[device, tag] for tag in dict.fromkeys(tags) if (device, tag) in _guards]


def guard_around(storage: torch.UntypedStorage) -> TagGuard | None:
    tag = segments.tag_around(storage)
    return None if tag is None else _guards.get((storage.device.index, tag))


@functools.cache
def _follow_arena(device: int) -> None:
    Arena.of_process(device).set_hooks(
        before_unmap=functools.partial(_before_unmap, device),
        after_change=functools.partial(_after_change, device),
        find_unused=functools.partial(_unused_blocks, device),
    )
    # NCCL would register the buffers of a captured collective, and go on using their old memory.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    writes.check_optimizers(_check_write, _may_refuse_a_write)


def _before_unmap(device: int, tags: list[str]) -> None:
    guards = existing_guards(device, tags)
    discovery.guard_new_storages(guards)
    for guard in guards:
        guard.begin_pause()


def _after_change(device: int, tags: list[str]) -> None:
    guards, arena = existing_guards(device, tags), Arena.of_process(device)
    for guard in guards:
        guard.end_change()
        if arena.is_frozen(guard.tag) != ((device, guard.tag) in _frozen):
            _toggle_frozen(device, guard.tag)


def _toggle_frozen(device: int, tag: str) -> None:
    with _lock:
        _frozen.symmetric_difference_update({(device, tag)})
        writes.check_in_place_methods(_check_write)
        writes.watch_device(device, any(device == each for each, _ in _frozen))


def _unused_blocks(device: int) -> list[tuple[int, int]]:
    is_wanted = any(guard.is_pausing for guard in existing_guards(device))
    return segments.unused_blocks() if is_wanted and allocator.try_install() else []


def _may_refuse_a_write() -> bool:
    return bool(_frozen) or any(guard.is_on for guard in list(_guards.values()))


def _check_write(tensor: torch.Tensor) -> None:
    with tensors.without_subclass_overrides():
        storage = tensor.untyped_storage()
    if (refuser := refuser_of(tensor)) is not None and not refuser.wait_for([storage]):
        raise refuser.error()
    tag = segments.tag_around(storage)
    if (storage.device.index, tag) in _frozen:
        raise InvalidState(
            f'tag "{tag}" is frozen, so its tensors are read-only: '
            f'call vmm.torch.arena().unfreeze("{tag}") before you write to them'
        )
