"""A wake in the background: the order in which tensors arrive, and who waits for them."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from .._arena import Arena
from .._transfer import Transfer
from ._adoption import owners
from ._guards import discovery, tags
from ._guards.discovery import Range
from ._guards.tag_guard import TagGuard, Wake
from ._internals import exports, tensors

W = TypeVar("W", bound=Wake)


def start(guards: list[TagGuard], begin: Callable[[list[Range]], W], order: list[Range]) -> W:
    """`begin` starts the wake, and takes the ranges to load first.

    Memory that can be reached with no guard in between comes first, and this waits for it.
    """
    paused = [guard for guard in guards if guard.is_paused]
    discovery.guard_new_storages(paused)
    first = [each for guard in paused for each in _unguarded_ranges(guard)]
    wake = begin([*first, *order, *(each for guard in paused for each in _order_of_use(guard))])
    for guard in guards:
        if guard.is_on and guard.is_paused and not guard.is_being_woken_by_lease():
            _make_users_wait(guard, wake)
    return wake


def start_transfer(
    device: int,
    names: list[str] | None,
    begin: Callable[[list[Range]], Transfer],
    order: list[Range],
) -> Transfer:
    """For the process's arenas."""
    arena = Arena.of_process(device)
    for tag in filter(arena.is_paused, arena.tags() if names is None else names):
        tags.guard_of(device, tag)  # Even an engine's own tag: it does not wake those this way.
    return start(tags.existing_guards(device, names), begin, order)


def _make_users_wait(guard: TagGuard, wake: Wake) -> None:
    inventory, users = owners.inventory_of(guard.tag), exports.Users()
    inside = guard.storages.addresses()
    held = [
        each
        for each in inventory.tensors
        if any(tensors.address_of(s) in inside for s in each.storages)
    ]
    waiting, storages = [each.tensor for each in held], {s for each in held for s in each.storages}
    if (
        len(guard.storages) > len(storages)
        or discovery.findings_of(guard).may_have_aliases
        or any(map(users.outside_pytorch, storages))
    ):
        found = discovery.search_and_guard([guard], gc.get_objects())[guard]
        waiting += found.tensors
        storages.update(found.storages)
    guard.begin_wake(wake, waiting, inventory.modules)
    exported = [_range_of(s) for s in storages if users.outside_pytorch(s)]
    if ranges := _unguarded_ranges(guard) + _in_tag(guard, exported):
        guard.wait_for_ranges(wake, ranges)


def _unguarded_ranges(guard: TagGuard) -> list[Range]:
    return _in_tag(guard, discovery.findings_of(guard).unguarded)


def _order_of_use(guard: TagGuard) -> list[Range]:
    storages = (reference() for reference in guard.order_of_use)
    inside = guard.storages.addresses()
    ranges = (_range_of(storage) for storage in storages if storage is not None)
    return [each for each in ranges if each[0] in inside]


def _in_tag(guard: TagGuard, ranges: list[Range]) -> list[Range]:
    """The parts of them that the tag still has."""
    arena = Arena.of_process(guard.device)
    return [
        (address, min(size, found.data + found.size - address))
        for address, size in ranges
        if (found := arena.find(address)) is not None and found.tag == guard.tag
    ]


def _range_of(storage: torch.UntypedStorage) -> Range:
    return tensors.address_of(storage), storage.nbytes()
