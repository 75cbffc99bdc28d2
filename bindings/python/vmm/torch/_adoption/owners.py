"""The objects that have been adopted. None is kept alive."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..._errors import InvalidArgument
from .inventory import Inventory, Storages


class Owner(NamedTuple):
    reference: weakref.ref[Any]
    tag: str
    keeps_contents: bool
    """It was adopted to be kept, whatever later calls say of the tag."""


_owners: dict[int, Owner] = {}
"""By id."""


def listed(owner: Any) -> list[Any]:
    """A container cannot be remembered without keeping it alive, so its items are."""
    if isinstance(owner, dict | list | tuple | set | Iterator):
        items = owner.values() if isinstance(owner, dict) else owner
        return [each for item in items for each in listed(item)]
    try:
        weakref.ref(owner)
    except TypeError:
        raise InvalidArgument(
            f"adopt takes a module, an optimizer, a tensor, an object that has tensors, or a "
            f"list of those, and not {type(owner).__name__}"
        ) from None
    return [owner]


def remember(owner: object, tag: str, *, keeps_contents: bool) -> None:
    key = id(owner)
    _owners[key] = Owner(weakref.ref(owner, lambda _: _owners.pop(key, None)), tag, keeps_contents)


def find(owner: object) -> Owner | None:
    return _owners.get(id(owner))


def adopted_tags() -> list[str]:
    return list(dict.fromkeys(owner.tag for owner in list(_owners.values())))


def of_other_tags(tag: str) -> set[int]:
    return {key for key, owner in list(_owners.items()) if owner.tag != tag}


def inventory_of(tag: str) -> Inventory:
    own = {key: owner for key, owner in list(_owners.items()) if owner.tag == tag}
    kept = {key for key, owner in own.items() if owner.keeps_contents}
    return Inventory(_alive(own.values()), of_other_tags(tag), kept)


def storages_to_keep(device: int, apart_from: Iterable[object] = ()) -> Storages:
    """Those of the owners, of any tag, that were adopted to be kept."""
    kept = {key: owner for key, owner in list(_owners.items()) if owner.keeps_contents}
    others = _owners.keys() - kept.keys() | set(map(id, apart_from))
    inventory = Inventory(_alive(kept[key] for key in kept.keys() - others), others, kept)
    return inventory.storages_by_device().get(device, {})


def _alive(owners: Iterable[Owner]) -> list[Any]:
    return [each for owner in owners if (each := owner.reference()) is not None]
