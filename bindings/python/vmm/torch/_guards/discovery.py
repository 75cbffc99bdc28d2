"""Finds the storages in a tag that vmm was not shown: those of regions, graphs and DLPack."""

import dataclasses
import gc
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..._arena import Arena
from .._internals import _allocator, allocator, exports, search, segments, tensors
from .tag_guard import TagGuard

Range = tuple[int, int]


@dataclasses.dataclass
class _Findings:
    signature: object = None
    """While this stays the same, the tag has no new block and no new export."""
    unguarded: list[Range] = dataclasses.field(default_factory=list)
    """Live blocks that only compiled code has a tensor of."""
    may_have_aliases: bool = False
    """Other storages may lie in its blocks, or in buffers that come straight from the arena."""


class Found(NamedTuple):
    tensors: list[torch.Tensor]
    storages: list[torch.UntypedStorage]


_findings: weakref.WeakKeyDictionary[TagGuard, _Findings] = weakref.WeakKeyDictionary()


def findings_of(guard: TagGuard) -> _Findings:
    return _findings.setdefault(guard, _Findings())


def guard_new_storages(guards: list[TagGuard]) -> None:
    """Searches the process's objects only for a tag that has blocks with no known storage."""
    exported = exports.Users().addresses()
    signatures = {guard: _signature_of(guard, exported) for guard in guards}
    changed = [guard for guard in guards if signatures[guard] != findings_of(guard).signature]
    if changed:
        _list_unguarded(changed, exported)
    suspects = [
        guard
        for guard in guards
        if findings_of(guard).may_have_aliases
        or (guard in changed and findings_of(guard).unguarded)
    ]
    if suspects:
        search_and_guard(suspects, gc.get_objects())
    if (rest := [g for g in changed if findings_of(g).unguarded]) and search.has_frozen_objects():
        search_and_guard(rest, search.objects_including_frozen())
    for guard in changed:
        findings_of(guard).signature = signatures[guard]


def search_and_guard(guards: list[TagGuard], objects: Iterable[object]) -> dict[TagGuard, Found]:
    found = {guard: Found([], []) for guard in guards}
    by_place = {(guard.device, guard.tag): each for guard, each in found.items()}

    def place_of(storage: torch.UntypedStorage) -> Found | None:
        device = storage.device.index
        is_candidate = any(device == guard.device for guard in guards)
        return by_place.get((device, segments.tag_around(storage) or "")) if is_candidate else None

    on_gpus, storages = search.tensors_and_storages(objects)
    with tensors.without_subclass_overrides():
        owned = [(tensor, storage) for tensor in on_gpus for storage in tensors.storages_of(tensor)]
        places = {s: place_of(s) for s in (*storages, *(storage for _, storage in owned))}
        for storage, place in places.items():
            if place is not None:
                place.storages.append(storage)
        for tensor, storage in owned:
            if (place := places[storage]) is not None:
                place.tensors.append(tensor)
        for guard, each in found.items():
            guard.add(each.storages)
            known, findings = guard.storages.addresses(), findings_of(guard)
            findings.unguarded = [block for block in findings.unguarded if block[0] not in known]
    return found


def _signature_of(guard: TagGuard, exported: list[int]) -> object:
    buffers = Arena.of_process(guard.device).stats(guard.tag).live_buffers
    return _allocator.allocation_count_in_scopes(), buffers, exported


def _list_unguarded(guards: list[TagGuard], exported: list[int]) -> None:
    in_tags: dict[tuple[int, str | None], list[segments.Segment]] = {
        (guard.device, guard.tag): [] for guard in guards
    }
    can_list = allocator.try_install() and not segments.is_snapshot_slow()
    for segment in segments.snapshot() if can_list else ():
        if any(segment["device"] == guard.device for guard in guards):
            in_tags.get((segment["device"], segments.tag_of(segment)), []).append(segment)
    workspaces = _allocator.workspaces() if can_list else ()
    for guard in guards:
        own, findings = in_tags[guard.device, guard.tag], findings_of(guard)
        known = guard.storages.addresses().union(workspaces)
        findings.unguarded = [
            (address, size)
            for segment in own
            for address, size, is_live in segments.blocks_of(segment)
            if is_live and address not in known
        ]
        buffers = Arena.of_process(guard.device).stats(guard.tag).live_buffers
        findings.may_have_aliases = buffers > len(own) + len(guard.growing_storages) or any(
            segments.tag_at(guard.device, address) == guard.tag for address in exported
        )
