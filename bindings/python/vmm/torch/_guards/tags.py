"""The guards of all tags. The arena's hooks keep them in step, whoever pauses or resumes."""

import fnmatch
import functools
import os
import threading
from collections.abc import Collection

import torch

from ..._arena import Arena
from ..._errors import InvalidState
from ..._hooks import Hooks
from .._internals import allocator, segments, tensors, writes
from .._internals.storage_table import refuser_of
from . import discovery, imports
from .tag_guard import TagGuard

unguarded_patterns: set[str] = set()
"""Tags that match one of these are left to the engine that manages them."""

_lock = threading.RLock()
_guards: dict[tuple[int, str], TagGuard] = {}
_frozen: set[tuple[int, str]] = set()


def guard_of(device: int, tag: str) -> TagGuard:
    """Makes it at first use."""
    if (guard := _guards.get((device, tag))) is not None:
        return guard
    with _lock:
        follow_arena(device)
        guard = _guards.setdefault((device, tag), TagGuard(device, tag))
    _after_change(device, [tag])
    return guard


def is_left_unguarded(tag: str) -> bool:
    return any(fnmatch.fnmatchcase(tag, pattern) for pattern in unguarded_patterns)


def watch_read_only(address: int, size: int, *, is_watched: bool) -> None:
    """For streamed layers, and for memory that another process has shared."""
    _check_optimizers()
    _write_checks.watch_range(address, size, is_watched=is_watched)


def existing_guards(device: int, tags: Collection[str] | None = None) -> list[TagGuard]:
    if tags is None:
        return [guard for guard in list(_guards.values()) if guard.device == device]
    return [_guards[device, tag] for tag in dict.fromkeys(tags) if (device, tag) in _guards]


def guard_around(storage: torch.UntypedStorage) -> TagGuard | None:
    tag = segments.tag_around(storage)
    return None if tag is None else _guards.get((storage.device.index, tag))


@functools.cache
def follow_arena(device: int) -> None:
    """From now on each tag gets a guard by its next pause."""
    hooks = Hooks(
        functools.partial(_before_unmap, device),
        functools.partial(_after_change, device),
        functools.partial(_unused_blocks, device),
    )
    Arena.of_process(device)._set_front_end_hooks(hooks)
    # NCCL would register the buffers of a captured collective, and go on using their old memory.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    _check_optimizers()


def _before_unmap(device: int, tags: list[str]) -> None:
    guards = [
        guard_of(device, t) for t in tags if (device, t) in _guards or not is_left_unguarded(t)
    ]
    discovery.guard_new_storages(guards)
    for guard in guards:
        guard.begin_pause()


def _after_change(device: int, tags: list[str]) -> None:
    guards, arena = existing_guards(device, tags), Arena.of_process(device)
    for guard in guards:
        guard.end_change()
        if not guard.is_paused and not guard.storages and not arena.stats(guard.tag).live_buffers:
            guard.is_removed = guard.tag not in arena.tags()
        if arena.is_frozen(guard.tag) != ((device, guard.tag) in _frozen):
            _toggle_frozen(device, guard.tag)


def _toggle_frozen(device: int, tag: str) -> None:
    with _lock:
        _frozen.symmetric_difference_update({(device, tag)})
        _write_checks.watch_device(device, is_watched=any(device == each for each, _ in _frozen))


def _unused_blocks(device: int) -> list[tuple[int, int]]:
    is_wanted = any(guard.is_pausing for guard in existing_guards(device))
    return segments.unused_blocks() if is_wanted and allocator.try_install() else []


def _check_optimizers() -> None:
    writes.check_optimizers(_check_write, _may_refuse_a_write)


def _may_refuse_a_write() -> bool:
    return _write_checks.is_watching() or any(guard.is_on for guard in list(_guards.values()))


def _check_write(tensor: torch.Tensor) -> None:
    with tensors.without_subclass_overrides():
        storage = tensor.untyped_storage()
    if (refuser := refuser_of(tensor)) is not None and not refuser.wait_for([storage]):
        raise refuser.error()
    if any(
        each.is_read_only and each.covers(tensors.address_of(storage))
        for each in list(imports.guards)
    ):
        raise InvalidState("this tensor was shared read-only: its owner must pass writable=True")
    tag = segments.tag_around(storage)
    if (storage.device.index, tag) in _frozen:
        raise InvalidState(
            f'tag "{tag}" is frozen, so its tensors are read-only: '
            f'call vmm.torch.arena().unfreeze("{tag}") before you write to them'
        )


_write_checks = writes.WriteChecks(_check_write)
