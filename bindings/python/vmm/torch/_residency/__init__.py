"""More modules than fit, on the library's residency."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

import torch

from ... import _captures, _residency
from ..._arena import Arena
from ..._durations import Duration
from ..._errors import Error, InvalidArgument, InvalidState
from ..._options import ModelOptions, TagOptions, Tags, names, native_tag_options
from ..._results import ModelStats
from .. import _adoption, _contents, _entry
from .._adoption import owners
from .._adoption.inventory import Inventory, Storages, modules_among_attributes
from .._guards import tags as guarded_tags
from .._internals import segments, tensors
from .._internals.scope import scope_of
from .model import Lease, Model, Request

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Lease", "Residency"]


class _AddOptions(ModelOptions, TagOptions, total=False):
    pass


class Residency:
    """Serves more modules than fit on a device, which has one residency at a time.

    Using a model without a lease raises an error that names its tag.
    """

    def __init__(self, device: torch.types.Device = None) -> None:
        self._device = _entry.enter(device)
        self._residency = _residency.Residency(Arena.of_process(self._device))
        self._models: dict[str, Model] = {}
        self._parts: dict[str, Model] = {}  # What models share. Users do not see these.
        self._lock = threading.RLock()
        segments.room_makers[self._device] = _room_maker(self._residency)
        weakref.finalize(self, _forget, self._models, self._parts).atexit = False

    def add(
        self,
        model: str,
        module: object = None,
        *,
        tags: Tags = None,
        **options: Unpack[_AddOptions],
    ) -> None:
        """Adopts a module or a pipeline into the model's first tag, by default of the same name.

        One that is on the CPU goes straight into the tag, and idle models make room for it.
        The options are those of a model, and those of that tag.
        """
        _entry.enter(self._device)
        listed = [model] if tags is None else names(tags) or []
        of_tag = cast(
            TagOptions, {k: v for k, v in options.items() if k in TagOptions.__annotations__}
        )
        of_model = cast(ModelOptions, {k: v for k, v in options.items() if k not in of_tag})
        native_tag_options(of_tag)  # Refuses wrong ones before anything has changed.
        with self._lock:
            self._models[model] = added = self._create(model, listed, of_model)
            try:
                for tag in listed:
                    _entry.enter_tag(self._device, tag, of_tag if tag == listed[0] else {})
                    _choose_fast_options(self._device, tag)
                if module is not None:
                    self._take_in(added, module, of_tag)
            except BaseException:
                self.remove(model)
                raise

    def configure(self, model: str, **options: Unpack[ModelOptions]) -> None:
        """Changes the options that are given, at any time, and keeps the rest."""
        self._find(model)
        self._residency.configure(model, **(self._residency.options(model) | options))

    def remove(self, model: str) -> None:
        """Forgets a model that nobody has or waits for. Its tags stay as they are."""
        with self._lock:
            found = self._find(model)
            if user := next(
                (m for m in self._models.values() if found in _needed_by([m]) - {m}), None
            ):
                raise InvalidState(f'model "{user.name}" uses the tensors of model "{model}"')
            self._residency.remove(model)
            self._models.pop(model).forget()
            for part in set(self._parts.values()) - _needed_by(self._models.values()):
                self._residency.remove(part.name)
                self._parts.pop(part.name).forget()

    def models(self) -> list[str]:
        return [name for name in self._residency.models() if name not in self._parts]

    def acquire(self, model: str, *, timeout: Duration = 300, streamed: bool = False) -> Lease:
        """With `streamed` the block starts at once, and each layer waits for its own tensors."""
        return Lease(self._find(model), Request(timeout, streamed))

    def prefetch(self, model: Tags) -> None:
        """Returns at once, and wakes each model in its turn if idle ones can make the room."""
        self._residency.prefetch([each.name for each in _needed_by(self._find_all(model))])

    def sleep(self, model: Tags) -> None:
        """Evicts each model, even a pinned one, apart from what it shares with an awake one."""
        found = self._find_all(model)
        awake = [m for m in self._models.values() if m not in found and self.stats(m.name).is_awake]
        parts = (_needed_by(found) - _needed_by(awake)).intersection(self._parts.values())
        self._residency.sleep([each.name for each in (*found, *parts)])

    def stats(self, model: str) -> ModelStats:
        return self._residency.stats(model)

    def close(self) -> None:
        """Waits for a wake that is running, and leaves every tag as it is."""
        _entry.enter(self._device)
        self._residency.close()
        _forget(self._models, self._parts)

    def _find(self, model: str) -> Model:
        _entry.enter(self._device)
        if model not in self._models:
            raise InvalidArgument(f'there is no model "{model}"')
        return self._models[model]

    def _find_all(self, models: Tags) -> list[Model]:
        listed = names(models)
        return list(map(self._find, list(self._models) if listed is None else listed))

    def _create(self, name: str, tags: list[str], options: ModelOptions) -> Model:
        self._residency.add(name, tags, **options)
        return Model(self._residency, name, tags)

    def _take_in(self, model: Model, owner: object, options: TagOptions) -> None:
        tag = model.guards[0].tag
        inventory = Inventory([owner], with_modules={id(owner)})
        shared = self._share_with_others(model, inventory)
        own = [p for m in inventory.top_modules for p in m.parameters() if not _is_among(p, shared)]
        with Lease(model, Request()), torch.cuda.device(self._device):
            if all(parameter.is_cpu for parameter in own):
                with scope_of(_entry.enter_tag(self._device, tag, options)):
                    _move_to_gpu(owner, torch.device("cuda", self._device))
            needed = [guard.tag for each in _needed_by(model.needs) for guard in each.guards]
            _adoption.adopt(owner, tag, options, leave_in=needed)

    def _share_with_others(self, model: Model, inventory: Inventory) -> Storages:
        """Makes it need the models that have some of its storages, and returns those storages."""
        by_model: defaultdict[Model, Storages] = defaultdict(dict)
        for storage, held in inventory.storages_by_device().get(self._device, {}).items():
            guard = guarded_tags.guard_around(storage)
            if guard is not None and guard.model not in (None, model.name):
                by_model[(self._models | self._parts)[guard.model or ""]][storage] = held
        for other, storages in by_model.items():
            is_all_of_it = len(storages) >= sum(len(guard.storages) for guard in other.guards)
            if is_all_of_it or not self._split_off(other, storages, inventory, model):
                model.needs.append(other)
        return {storage: held for each in by_model.values() for storage, held in each.items()}

    def _split_off(
        self, other: Model, shared: Storages, inventory: Inventory, model: Model
    ) -> bool:
        """Moves them into a part of their own. False if any stays, as when `other` is in use."""
        name = f"{other.name}+{model.name}"
        with Lease(other, Request()), _captures.excluded(self._device), other.lock:
            if other.leases > 1 or name in self._parts:
                return False
            self._parts[name] = part = self._create(name, [name], {})
            other.needs.append(part)
            model.needs.append(part)
            target = _entry.enter_tag(self._device, name, {})
            _choose_fast_options(self._device, name)
            theirs = {id(m) for g in other.guards for m in owners.inventory_of(g.tag).modules}
            with Lease(part, Request()):
                for module in inventory.modules:
                    if id(module) in theirs and owners.find(module) is None:
                        owners.remember(module, name, keeps_contents=True)
                try:
                    _adoption.move_in(shared, target)
                finally:
                    moved = [s for s in shared if segments.tag_around(s) == name]
                    part.guards[0].add(moved)
        return len(moved) == len(shared)


def _choose_fast_options(device: int, tag: str) -> None:
    """An eviction then copies only what has changed, and a wake loads packed bytes.

    Options that anybody has given the tag stay as they are.
    """
    arena, named = Arena.of_process(device), _contents.named_options(device, tag)
    now: dict[str, Any] = dict(arena.options(tag))
    is_configured = any(
        now[name] and name not in named for name in ("retain", "detect_changes", "pack")
    )
    if is_configured or now["storage"] != "host" or not _contents.is_kept(now["contents"]):
        return
    has_kernels, may_retain = arena.device.has_kernels, now["retain"] or "retain" not in named
    wanted = {
        "retain": True,
        "detect_changes": has_kernels and may_retain and now["contents"] == "keep",
        "pack": has_kernels,
    }
    arena.update(tag, **cast(TagOptions, {k: v for k, v in wanted.items() if k not in named}))


def _move_to_gpu(owner: Any, device: torch.device) -> None:
    if hasattr(owner, "to"):
        owner.to(device)
        return
    for _, module in modules_among_attributes(owner):
        module.to(device)
    if isinstance(vars(owner).get("device"), torch.device):  # Where a pipeline puts its inputs.
        owner.device = device


def _is_among(tensor: torch.Tensor, storages: Storages) -> bool:
    return any(storage in storages for storage in tensors.storages_of(tensor))


def _needed_by(models: Iterable[Model]) -> set[Model]:
    """With the models themselves."""
    return {each for model in list(models) for each in (model, *_needed_by(model.needs))}


def _room_maker(residency: _residency.Residency) -> Callable[[int], int]:
    reference = weakref.ref(residency)

    def make_room(size: int) -> int:
        with contextlib.suppress(Error):  # It is closed, or PyTorch's own error says enough.
            if (alive := reference()) is not None:
                return alive.make_room(size)
        return 0

    return make_room


def _forget(*groups: dict[str, Model]) -> None:
    for models in groups:
        while models:
            models.popitem()[1].forget()
