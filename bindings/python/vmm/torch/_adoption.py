"""Objects whose tensors belong in a tag: those that they have now, and those that come later."""

import contextlib
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from .._arena import Arena
from .._errors import InvalidArgument, InvalidState
from .._options import TagOptions
from .._sizes import format_size
from . import _captured, _ddp, _devices, _gradients, _moving, _scope, _segments
from ._inventory import Held, Inventory
from ._pausing import Names
from ._tag_guard import TagGuard

Storages = dict[torch.UntypedStorage, Held]
"""Each with the first tensor that has it."""

_owners: dict[int, tuple[weakref.ref[Any], str]] = {}
"""By id, each with its tag."""
_guards: dict[tuple[int, str], TagGuard] = {}


def adopt(owner: object, tag: str, options: TagOptions) -> int:
    owners = _owners_in(owner)
    current_device = _devices.ordinal_of(None)
    _moving.bring_back_from_host()
    inventory = Inventory(owners, _owners_of_other_tags(tag).difference(map(id, owners)))
    by_device = _storages_by_device(inventory)
    for device, storages in (by_device or {current_device: {}}).items():
        _devices.configure(device, tag, {})
        _check_can_move(storages, device, tag)
    for device in by_device or [current_device]:
        _devices.configure(device, tag, options)

    _captured.watch(_untagged_storages)
    for each in owners:
        key = id(each)
        _owners[key] = weakref.ref(each, lambda _, key=key: _owners.pop(key, None)), tag  # type: ignore[misc]
        _ddp.put_buckets_in_tag(each, _tag_of_owner)
    moved = 0
    for device, storages in by_device.items():
        outside = {s: held for s, held in storages.items() if tag_around(s) != tag}
        moved += _move(outside, device, tag, warns=True)
    torch.cuda.empty_cache()  # What other tags had.
    return moved


def guard_of(device: int, tag: str) -> TagGuard:
    if (device, tag) not in _guards:
        _guards.setdefault((device, tag), TagGuard(device, tag))
    return _guards[device, tag]


def guards_of(device: int, tags: Names) -> list[TagGuard]:
    """Of those among the tags that something was adopted into."""
    adopted = dict.fromkeys(tag for _, tag in list(_owners.values()))
    return [guard_of(device, tag) for tag in adopted if tags is None or tag in tags]


@contextlib.contextmanager
def around_pause(device: int, tags: Names) -> Iterator[None]:
    """The arena refuses to pause a leased tag, so such a one is left alone."""
    guards, pause = [each for each in guards_of(device, tags) if not each.is_leased], object()
    try:
        for guard in guards:
            guard.pauses.add(pause)
            guard.wake = None
            prepare_for_pause(guard)
        yield
    finally:
        for guard in guards:
            guard.pauses.discard(pause)
            guard.take_off_if_usable()


@contextlib.contextmanager
def around_resume(device: int, tags: Names) -> Iterator[None]:
    try:
        yield
    finally:
        for guard in guards_of(device, tags):
            guard.take_off_if_usable()


def prepare_for_pause(guard: TagGuard) -> None:
    """For a tag that nobody uses now: moves new tensors into it, and guards them all."""
    inventory = inventory_of(guard.tag)
    storages = _storages_by_device(inventory).get(guard.device, {})
    tags = {storage: tag_around(storage) for storage in storages}
    new = movable_by_pause({s: storages[s] for s, tag in tags.items() if tag is None}, guard)
    try:
        _move(new, guard.device, guard.tag, warns=False)
    except torch.OutOfMemoryError as error:
        warnings.warn(f"some tensors stay on the GPU: {error}", RuntimeWarning, stacklevel=1)
    finally:
        tags.update((storage, tag_around(storage)) for storage in new)
        inside = {storage: held for storage, held in storages.items() if tags[storage] == guard.tag}
        in_order = sorted(inside, key=lambda storage: inside[storage].is_gradient)
        guard.storages = list(map(weakref.ref, in_order))
        tensors = [h.tensor for h in inventory.tensors if not inside.keys().isdisjoint(h.storages)]
        guard.put_on(tensors, inventory.modules)


def movable_by_pause(untagged: Storages, guard: TagGuard) -> Storages:
    if not untagged or guard.is_paused() or _scope.is_capturing(guard.device):
        return {}
    if Arena.of_process(guard.device).contents(guard.tag) == "frozen":
        return {}  # What came later is likely to be written to.
    return {s: held for s, held in untagged.items() if not _captured.may_be_captured(s)}


def order_of_use(guards: list[TagGuard]) -> list[tuple[int, int]]:
    """The address and size of each storage that is still there."""
    storages = [reference() for guard in guards for reference in guard.storages]
    return [(each.data_ptr(), each.nbytes()) for each in storages if each is not None]


def inventory_of(tag: str) -> Inventory:
    owners = [reference() for reference, own in list(_owners.values()) if own == tag]
    return Inventory([each for each in owners if each is not None], _owners_of_other_tags(tag))


def tag_around(storage: torch.UntypedStorage) -> str | None:
    return _segments.tag_at(storage.device.index, storage.data_ptr())


def _owners_in(owner: Any) -> list[Any]:
    """A container cannot be remembered without keeping it alive, so its items are."""
    if isinstance(owner, dict | list | tuple | set | Iterator):
        items = owner.values() if isinstance(owner, dict) else owner
        return [each for item in items for each in _owners_in(item)]
    try:
        weakref.ref(owner)
    except TypeError:
        raise InvalidArgument(
            f"adopt takes a module, an optimizer, a tensor, an object that has tensors, or a "
            f"list of those, and not {type(owner).__name__}"
        ) from None
    return [owner]


def _tag_of_owner(owner: object) -> str | None:
    return _owners.get(id(owner), (None, None))[1]


def _owners_of_other_tags(tag: str) -> set[int]:
    return {key for key, (_, own) in list(_owners.items()) if own != tag}


def _storages_by_device(inventory: Inventory) -> dict[int, Storages]:
    by_device: defaultdict[int, Storages] = defaultdict(dict)
    for held in inventory.tensors:
        for storage in held.storages:
            by_device[storage.device.index].setdefault(storage, held)
    return dict(by_device)


def _untagged_storages() -> list[torch.UntypedStorage]:
    owners = [reference() for reference, _ in list(_owners.values())]
    return [s for held in Inventory(owners).tensors for s in held.storages if not tag_around(s)]


def _check_can_move(storages: Storages, device: int, tag: str) -> None:
    if _scope.is_capturing(device):
        raise InvalidState("tensors cannot be adopted while a graph is being captured")
    sources = {tag_around(storage) for storage in storages}
    for each in filter(None, {tag, *sources}):
        guard_of(device, each).check_lease()
        if guard_of(device, each).is_paused():
            raise InvalidState(f'tag "{each}" is paused')
    if sources - {tag} and Arena.of_process(device).is_frozen(tag):
        raise InvalidState(f'tag "{tag}" is frozen')


def _move(storages: Storages, device: int, tag: str, *, warns: bool) -> int:
    """Returns the bytes that it has moved."""
    if not storages:
        return 0
    segments = _moving.Segments()
    obstacles = {s: reason for s in storages if (reason := segments.obstacle(s))}
    if obstacles and warns:
        first, reason = next(iter(obstacles.items()))
        size = format_size(sum(storage.nbytes() for storage in obstacles))
        problem = f'{size} stays outside tag "{tag}". The first is {storages[first].name}: {reason}'
        warnings.warn(problem, RuntimeWarning, stacklevel=4)
    movable = [storage for storage in storages if storage not in obstacles]
    # Gradients go last, so that they get segments of their own, which are freed when they die.
    movable.sort(key=lambda storage: storages[storage].is_gradient)
    if movable:
        _moving.move(movable, segments, device, tag)
        gradients = [storage for storage in movable if storages[storage].is_gradient]
        _gradients.empty_cache_after(gradients, guard_of(device, tag))
    return sum(storage.nbytes() for storage in movable)
