"""Keeps a tag's storages forbidden while it is paused, is on its way back, or lacks a lease."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Protocol

import torch

from ..._arena import Arena
from ..._errors import InvalidState
from .._internals import scope, tensors
from .._internals.storage_table import StorageTable
from .module_guards import ModuleGuards
from .waiters import Waiters


class Wake(Protocol):
    """A `Transfer`, or a streamed `Lease`."""

    def block(self, stream: int, data: int, size: int, /) -> None: ...
    def wait(self) -> object: ...


class TagGuard:
    def __init__(self, device: int, tag: str) -> None:
        self.device = device
        self.tag = tag
        self.storages = StorageTable(f'tag "{tag}"', self)
        self.order_of_use: list[weakref.ref[torch.UntypedStorage]] = []
        """The storages of adopted objects, in the order in which layers are declared."""
        self.growing_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.is_on = False
        """Whether it refuses use, for any reason."""
        self.is_removed = False
        """Whether the arena has forgotten the tag."""
        self.is_pausing = False
        self.is_paused = Arena.of_process(device).is_paused(tag)
        self.model: str | None = None
        """The residency's model that the tag belongs to."""
        self._acquire: Callable[[], contextlib.AbstractContextManager[None]] | None = None
        self._leases = 0
        self._lock = threading.RLock()
        self._modules = ModuleGuards(self.before_use)
        self._wake: Wake | None = None
        self._changes = 0
        self._waiters = Waiters(self)
        self._update()

    # What it guards.

    def add(self, storages: Iterable[torch.UntypedStorage]) -> None:
        with self._lock:
            self.storages.add(storages)
            if self.is_on:
                self.storages.forbid()

    def add_modules(self, top_modules: list[torch.nn.Module], all_: list[torch.nn.Module]) -> None:
        with self._lock:
            self._modules.add(top_modules, all_)
            if self.is_on:
                self._modules.put_on()

    # Changes of state.

    def begin_pause(self) -> None:
        with self._lock:
            self.is_pausing = True
            self._changes += 1
            self._end_wake()
            self._update()

    def end_change(self) -> None:
        """After a wake that has failed, the waiters stay, and raise its error."""
        with self._lock:
            self.is_pausing = False
            self.is_paused = Arena.of_process(self.device).is_paused(self.tag)
            self._changes += 1
            if self.is_on and self.is_paused:
                self.storages.forbid()
            self._update()

    def catch_up(self) -> None:
        """In case a signal has cut the end of a resume short."""
        with self._lock:
            if self.is_on and not self.is_pausing:
                self.is_paused = Arena.of_process(self.device).is_paused(self.tag)
                self._update()

    def set_model(
        self,
        model: str | None,
        acquire: Callable[[], contextlib.AbstractContextManager[None]] | None = None,
    ) -> None:
        with self._lock:
            self.model, self._acquire = model, acquire
            self._update()

    def count_leases(self, change: int) -> None:
        with self._lock:
            self._leases += change
            if self.lacks_lease():
                self._end_wake()
            self._update()

    def begin_wake(
        self, wake: Wake, waiting: Iterable[torch.Tensor], modules: Iterable[torch.nn.Module]
    ) -> None:
        """From now on these wait for their bytes. Other uses of the storages raise meanwhile."""
        with self._lock:
            if self.is_on:
                self._wake = wake
                self._waiters.put_on(waiting, modules)

    # Uses.

    def lacks_lease(self) -> bool:
        return self.model is not None and self._leases == 0

    def is_being_woken(self) -> bool:
        return self._wake is not None

    def is_being_woken_by_lease(self) -> bool:
        return self._leases > 0 and self.is_being_woken()

    def before_use(self) -> None:
        """Returns once all of the tag can be used, or raises."""
        if self.is_on and not self.wait_for(None):
            raise self.error()

    def wait_for(self, storages: list[torch.UntypedStorage] | None) -> bool:
        """None stands for all. It waits on the host, so every stream may use them afterwards."""
        with self._lock:
            wake, changes = self._wake, self._changes
        if wake is None:
            return not self.is_on
        if storages is None or scope.is_capturing(self.device):
            wake.wait()
            return not self.is_on
        self.wait_for_ranges(wake, [(tensors.address_of(s), s.nbytes()) for s in storages])
        with self._lock:
            if changes != self._changes:
                return not self.is_on
            self.storages.allow(storages)
        return True

    def wait_for_ranges(self, wake: Wake, ranges: list[tuple[int, int]]) -> None:
        stream = torch.cuda.Stream(self.device)
        for address, size in ranges:
            wake.block(stream.cuda_stream, address, size)
        stream.synchronize()

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the CPU, from the backup if the tag is paused."""
        if self.is_paused and self._wake is None:
            try:
                return tensors.copy_on_cpu(tensor, Arena.of_process(self.device).read_backup)
            except InvalidState:
                if self._acquire is None:  # Otherwise another thread may have just woken it.
                    raise
        with self._acquire() if self._acquire else contextlib.nullcontext():
            self.before_use()
            return tensor.cpu()

    def error(self) -> Exception:
        if self.lacks_lease():
            return InvalidState(
                f'tag "{self.tag}" can be evicted at any time: use its tensors only '
                f'inside `with residency.acquire("{self.model}")`'
            )
        if self._wake is not None or not self.is_on:
            return InvalidState(
                f'tag "{self.tag}" is being resumed: wait for that before you use this tensor'
            )
        return InvalidState(f'tag "{self.tag}" is paused: resume it before you use its tensors')

    def _update(self) -> None:
        should_be_on = self.is_pausing or self.is_paused or self.lacks_lease()
        if should_be_on and not self.is_on:
            self._turn_on()
        elif self.is_on and not should_be_on:
            self._turn_off()

    def _turn_on(self) -> None:
        self.is_on = True
        self.storages.forbid()
        self._modules.put_on()

    def _turn_off(self) -> None:
        self.storages.allow()
        self._modules.take_off()
        self._waiters.take_off_all()
        self._wake, self.is_on = None, False

    def _end_wake(self) -> None:
        if self._wake is not None:
            self._waiters.take_off_all()
            self._wake = None
            self.storages.forbid()
