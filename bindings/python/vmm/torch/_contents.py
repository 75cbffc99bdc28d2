"""Applies the keyword options of a call to its tag, and marks the data that must outlast them.

`contents` is an option of a whole tag. Where a call makes a tag discard, marks keep what was there
before, and what later calls put there without asking for that.
"""

import contextlib
import json
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._arena import Arena
from .._errors import InvalidArgument, InvalidState
from .._options import Contents, TagOptions, native_tag_options
from ._internals import _allocator, segments, tensors
from ._internals.scope import Kind, Target

_UNNAMED_TAG = "default"
_ALIGNMENT = 256

Place = tuple[int, str]
"""A device and a tag."""

_lock = threading.RLock()
_named_options: defaultdict[Place, set[str]] = defaultdict(set)
_made_to_discard: set[Place] = set()
_contents_of_one_call: dict[Place, Contents] = {}
"""Contents that later calls do not inherit: those from a graph, or of the unnamed tag."""
_kept: defaultdict[int, dict[tuple[int, int], weakref.ref[Any] | None]] = defaultdict(dict)
"""By device, and then by address and size. None for a mark that stays until its segment goes."""


def is_kept(contents: Contents) -> bool:
    return contents in ("keep", "frozen")


def is_kept_by(target: Target) -> bool:
    return target.keeps_contents or is_kept(Arena.of_process(target.device).contents(target.tag))


def apply(device: int, tag: str, options: TagOptions, kind: Kind) -> bool:
    """Returns whether the call's tensors must keep their contents although the tag discards."""
    arena, place = Arena.of_process(device), (device, tag)
    if "contents" not in options:
        if options:
            arena.update(tag, **options)
            _named_options[place].update(options)
        return keeps_by_default(device, tag, kind)

    native_tag_options(options)  # Refuses wrong ones before anything has changed.
    contents = options["contents"]
    before = arena.contents(tag)
    if (before, contents) == ("zero", "discard") and arena.stats(tag).live_buffers:
        options = {**options, "contents": (contents := "zero")}  # Older tensors were promised that.
    starts_to_discard = not is_kept(contents) and (
        is_kept(before) or (before, contents) == ("zero", "poison")
    )
    if starts_to_discard:
        _protect_present_data(device, tag)
    arena.update(tag, **options)
    _named_options[place].update(options)
    if is_kept(contents) or (kind != Kind.CAPTURE and tag != _UNNAMED_TAG):
        _contents_of_one_call.pop(place, None)
    elif starts_to_discard or place in _contents_of_one_call:
        _contents_of_one_call[place] = contents
    return False


def keeps_by_default(device: int, tag: str, kind: Kind) -> bool:
    """Whether a call that names no contents keeps its tensors although the tag discards."""
    contents = _contents_of_one_call.get((device, tag))
    if contents is None or (kind == Kind.CAPTURE and tag != _UNNAMED_TAG):
        return False
    return contents == Arena.of_process(device).contents(tag)


def named_options(device: int, tag: str) -> set[str]:
    """Those that calls have given the tag so far."""
    return _named_options[device, tag]


def was_made_to_discard(device: int, tag: str) -> bool:
    """Whether a call has made the tag discard, and it still does."""
    is_candidate = (device, tag) in _made_to_discard
    return is_candidate and not is_kept(Arena.of_process(device).contents(tag))


def end_protection(device: int, tag: str, storages: Iterable[torch.UntypedStorage]) -> None:
    """Ends the protection of storages for which a call has asked that they be discarded."""
    if not was_made_to_discard(device, tag):
        return
    _allocator.retire_pools_of_tag(device, tag)  # No later tensor may get one of their blocks.
    for storage in storages:
        block = tensors.address_of(storage), storage.nbytes()
        if block not in _kept[device]:
            Arena.of_process(device).mark(*block, "inherit")


def keep(device: int, storage: torch.UntypedStorage) -> None:
    block = tensors.address_of(storage), storage.nbytes()
    with _lock:
        Arena.of_process(device).mark(*block, "keep")
        # A storage that cannot be resized is an alias, as from DLPack, which the block may outlive.
        _kept[device][block] = weakref.ref(storage) if storage.resizable() else None


def follow_moved(device: int) -> None:
    """Marks the kept storages again that have moved within the tags."""
    with _lock:
        for (address, _), reference in list(_kept[device].items()):
            storage = reference and reference()
            has_moved = storage is not None and tensors.address_of(storage) != address
            if has_moved and segments.tag_around(storage) is not None:
                keep(device, storage)


def unmark_dead(device: int) -> None:
    """The mark of a kept tensor must not pass to the next tensor in the same block."""
    arena = Arena.of_process(device)
    with _lock:
        kept = _kept[device]
        live = {block for block, storage in kept.items() if _has(storage, block[0])}
        for block in kept.keys() - live:
            found = arena.find(block[0])
            if found and (arena.is_paused(found.tag) or arena.is_frozen(found.tag)):
                continue  # Marks cannot change now, so a later call does it.
            if found and not _lies_in_protected_segment(device, block[0]):
                with contextlib.suppress(InvalidArgument):  # Its segment has been replaced.
                    for gap in _uncovered(*block, live):
                        arena.mark(*gap, "inherit")
            del kept[block]


def _protect_present_data(device: int, tag: str) -> None:
    arena = Arena.of_process(device)
    if arena.stats(tag).live_buffers:
        if arena.is_paused(tag):
            raise InvalidState(f'tag "{tag}" is paused')
        if arena.is_frozen(tag):
            arena.unfreeze(tag)
    unmark_dead(device)  # Later, that would take the new marks off their blocks' present tensors.
    _made_to_discard.add((device, tag))
    _allocator.keep_in_open_scopes(device, tag)
    _allocator.retire_pools_of_tag(device, tag)  # Later tensors get segments with no mark.
    if arena.stats(tag).live_buffers:
        for address, size in _live_ranges(arena, tag):
            with contextlib.suppress(InvalidArgument):  # Another thread has just freed it.
                arena.mark(address, size, "keep")


def _live_ranges(arena: Arena, tag: str) -> Iterator[tuple[int, int]]:
    """Each lies in one buffer."""
    regions = (
        each["regions"] for each in json.loads(arena.to_json())["tags"] if each["name"] == tag
    )
    for region in next(regions, ()):
        for run in (run for run in region["runs"] if run["state"] == "live"):
            address = int(region["address"], 16) + run["offset"]
            end = address + run["size"]
            while address < end:
                found = arena.find(address)
                size = min(found.data + found.size, end) - address if found else 0
                if size > 0:
                    yield address, size
                address += max(size + -size % _ALIGNMENT, _ALIGNMENT)


def _lies_in_protected_segment(device: int, address: int) -> bool:
    """Such a segment is marked as a whole, for the tensors that it gets later too."""
    pools = _allocator.pools_that_keep()
    return bool(pools) and any(
        segment["segment_pool_id"] in pools
        and 0 <= address - segment["address"] < segment["total_size"]
        for segment in segments.snapshot()
        if segment["device"] == device
    )


def _has(reference: weakref.ref[Any] | None, address: int) -> bool:
    storage = None if reference is None else reference()
    return reference is None or (storage is not None and tensors.address_of(storage) == address)


def _uncovered(address: int, size: int, blocks: set[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """The parts of a dead block that no newer kept tensor lies in."""
    end = address + size
    for begin, length in sorted(b for b in blocks if b[0] < end and b[0] + b[1] > address):
        yield address, max(begin - address, 0)
        address = begin + length
    yield address, max(end - address, 0)
