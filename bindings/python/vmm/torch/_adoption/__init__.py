"""Objects whose tensors belong in a tag: those that they have now, and those that come later."""

import contextlib
import warnings
import weakref
from collections.abc import Collection

import torch

from ..._arena import Arena
from ..._errors import InvalidState
from ..._options import TagOptions
from ..._sizes import format_size
from .. import _contents, _entry, _pausing
from .._guards import tags
from .._guards.tag_guard import TagGuard
from .._internals import captures, ddp, exports, scope, segments, tensors
from .._internals.scope import Kind, Target
from . import gradients, moving, owners
from .inventory import Inventory, Storages

_left_for_graphs: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
"""What `adopt` could not move while a graph lived, each with its tag."""


def adopt(owner: object, tag: str, options: TagOptions, leave_in: Collection[str] = ()) -> int:
    """Storages that are in one of the tags `leave_in` stay there."""
    listed, current_device = owners.listed(owner), _entry.enter(None)
    moving.bring_back_from_host()
    others = owners.of_other_tags(tag).difference(map(id, listed))
    is_kept = _will_be_kept(current_device, tag, options)
    inventory = Inventory(listed, others, with_modules=set(map(id, listed)) if is_kept else ())
    by_device = inventory.storages_by_device() or {current_device: {}}
    for device, storages in by_device.items():
        # What it shares with an object that is kept is not discarded with it.
        for storage in () if is_kept else owners.storages_to_keep(device, apart_from=listed):
            storages.pop(storage, None)
        for storage in [each for each in storages if segments.tag_around(each) in leave_in]:
            del storages[storage]
        check_can_move(storages, device, tag)
    targets = [_entry.enter_tag(device, tag, options) for device in by_device]

    for each in listed:
        owners.remember(each, tag, keeps_contents=_contents.is_kept_by(targets[0]))
        ddp.put_buckets_in_tag(each, _target_of_owner)
    if inventory.opaque:
        name = inventory.opaque[0].name
        _warn(f'{name} stays outside tag "{tag}": vmm cannot find the memory that it wraps')
    moved = 0
    for target, storages in zip(targets, by_device.values(), strict=True):
        inside = [storage for storage in storages if segments.tag_around(storage) == tag]
        if inside and not _contents.is_kept(options.get("contents", "keep")):
            _contents.end_protection(target.device, tag, inside)
        try:
            moved += move_in(storages, target)
        finally:
            _guard_inventory(tags.guard_of(target.device, tag), inventory)
        _pausing.empty_cache(target.device)  # What other tags had.
    return moved


def check_can_move(storages: Storages, device: int, tag: str) -> None:
    arena = Arena.of_process(device)
    if scope.is_capturing(device):
        raise InvalidState("tensors cannot be adopted while a graph is being captured")
    sources = {segments.tag_around(storage) for storage in storages}
    for each in filter(None, {tag, *sources}):
        for guard in tags.existing_guards(device, [each]):
            guard.before_use()
        if arena.is_paused(each):
            raise InvalidState(f'tag "{each}" is paused')
    if sources - {tag} and arena.is_frozen(tag):
        raise InvalidState(f'tag "{tag}" is frozen')


def move_in(storages: Storages, target: Target) -> int:
    """Moves those that are outside the tag, warns of what stays, and returns the bytes moved."""
    outside = {s: held for s, held in storages.items() if segments.tag_around(s) != target.tag}
    obstacles = _move(outside, target)
    if obstacles:
        first, reason = next(iter(obstacles.items()))
        size = format_size(sum(storage.nbytes() for storage in obstacles))
        name = storages[first].name
        _warn(f'{size} stays outside tag "{target.tag}". The first is {name}: {reason}')
        _left_for_graphs.update((s, target.tag) for s in obstacles if captures.may_use(s))
    return sum(storage.nbytes() for storage in outside if storage not in obstacles)


def guards_to_prepare(device: int, names: _pausing.Names) -> list[TagGuard]:
    """Of those among the tags that something was adopted into."""
    adopted = (tag for tag in owners.adopted_tags() if names is None or tag in names)
    return [tags.guard_of(device, tag) for tag in adopted]


def take_in_later_tensors(guard: TagGuard) -> bool:
    """For a tag that nobody uses now. Returns whether it has moved any."""
    inventory = owners.inventory_of(guard.tag)
    new = later_tensors(guard, inventory)
    kept: Storages = {}
    if new and not _contents.is_kept(Arena.of_process(guard.device).contents(guard.tag)):
        kept = {s: new.pop(s) for s in owners.storages_to_keep(guard.device) if s in new}
        if not _contents.was_made_to_discard(guard.device, guard.tag):
            new |= _of_no_other_tag(kept, guard.tag)
            kept = {}
    try:
        if new or kept:
            target = _entry.enter_tag(guard.device, guard.tag, {})
            _move(kept, target._replace(keeps_contents=True))
            _move(new, target._replace(keeps_contents=False))
    except torch.OutOfMemoryError as error:
        warnings.warn(f"some tensors stay on the GPU: {error}", RuntimeWarning, stacklevel=1)
    finally:
        _guard_inventory(guard, inventory)
    return bool(new or kept)


def _of_no_other_tag(storages: Storages, tag: str) -> Storages:
    others = [owners.inventory_of(each) for each in owners.adopted_tags() if each != tag]
    theirs = {storage for each in others for held in each.tensors for storage in held.storages}
    return {storage: held for storage, held in storages.items() if storage not in theirs}


def later_tensors(guard: TagGuard, inventory: Inventory) -> Storages:
    """Those that are in no tag, and that a pause would move unless it finds an obstacle."""
    arena = Arena.of_process(guard.device)
    if guard.is_paused or scope.is_capturing(guard.device) or arena.is_frozen(guard.tag):
        return {}
    is_to_be_frozen = arena.contents(guard.tag) == "frozen"  # What came later is written to.
    inside, users = guard.storages.addresses(), exports.Users()
    return {
        storage: held
        for storage, held in inventory.storages_by_device().get(guard.device, {}).items()
        if tensors.address_of(storage) not in inside
        and (storage in _left_for_graphs or not is_to_be_frozen)
        and segments.tag_around(storage) is None
        and users.of(storage) is None
    }


def _take_in_before_capture(device: int) -> None:
    """A program that captures again after `adopt` has let go of the old graph by now."""
    free = [(s, tag) for s, tag in list(_left_for_graphs.items()) if not captures.may_use(s)]
    for tag in dict.fromkeys(tag for storage, tag in free if storage.device.index == device):
        guard = tags.guard_of(device, tag)
        if guard.is_on or Arena.of_process(device).is_frozen(tag) or scope.is_capturing(device):
            continue
        inventory = owners.inventory_of(tag)
        left = {
            s: held for s, held in later_tensors(guard, inventory).items() if s in _left_for_graphs
        }
        for storage in (storage for storage, own in free if own == tag):
            _left_for_graphs.pop(storage, None)
        target = _entry.enter_tag(device, tag, {})
        with contextlib.suppress(torch.OutOfMemoryError):  # `adopt` has said that they stay.
            _move(left, target._replace(keeps_contents=_contents.was_made_to_discard(device, tag)))
        _guard_inventory(guard, inventory)


captures.before_capture.append(_take_in_before_capture)


def _move(storages: Storages, target: Target) -> dict[torch.UntypedStorage, str]:
    """Returns those that cannot be moved, each with the reason."""
    if not storages:
        return {}
    with moving.mover(target.device) as mover:
        obstacles = {s: reason for s in storages if (reason := mover.obstacle(s))}
        movable = [storage for storage in storages if storage not in obstacles]
        # Gradients go last, so that they get segments of their own, which are freed when they die.
        movable.sort(key=lambda storage: storages[storage].is_gradient)
        if movable:
            mover.move(movable, target)
    moved_gradients = [storage for storage in movable if storages[storage].is_gradient]
    gradients.empty_cache_after(moved_gradients, tags.guard_of(target.device, target.tag))
    return obstacles


def _guard_inventory(guard: TagGuard, inventory: Inventory) -> None:
    storages, known = (
        inventory.storages_by_device().get(guard.device, {}),
        guard.storages.addresses(),
    )
    inside = [
        s for s in storages if tensors.address_of(s) in known or segments.tag_around(s) == guard.tag
    ]
    guard.add(inside)
    if inside:
        guard.add_modules(inventory.top_modules, inventory.modules)
    inside.sort(key=lambda storage: storages[storage].is_gradient)
    guard.order_of_use = list(map(weakref.ref, inside))


def _will_be_kept(device: int, tag: str, options: TagOptions) -> bool:
    if "contents" in options:
        return _contents.is_kept(options["contents"])
    keeps_contents = _contents.keeps_by_default(device, tag, Kind.REGION)
    return _contents.is_kept_by(Target(Kind.REGION, device, tag, keeps_contents=keeps_contents))


def _target_of_owner(item: object, device: int) -> Target | None:
    owner = owners.find(item)
    if owner is None:
        return None
    keeps_contents = owner.keeps_contents and _contents.was_made_to_discard(device, owner.tag)
    return Target(Kind.REGION, device, owner.tag, keeps_contents=keeps_contents)


def _warn(problem: str) -> None:
    warnings.warn(problem, RuntimeWarning, stacklevel=4)
