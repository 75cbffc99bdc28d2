"""One model of a residency, and the leases on it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from concurrent.futures import Future
from typing import NamedTuple

import torch

from ... import _captures, _residency
from ..._durations import Duration
from ..._errors import Error
from ..._threads import run_on_new_thread
from .. import _adoption, _contents, _entry, _pausing, _waking
from .._adoption import moving
from .._guards import tags
from .._internals import _allocator, scope, segments


class Request(NamedTuple):
    timeout: Duration = 300
    streamed: bool = False


class Model:
    """Keeps its tags' storages forbidden unless it has a lease."""

    def __init__(self, residency: _residency.Residency, name: str, own_tags: list[str]) -> None:
        self.name = name
        self.device = residency.arena.device.ordinal
        self.guards = [tags.guard_of(self.device, tag) for tag in own_tags]
        self.needs: list[Model] = []
        """Those that hold tensors which it shares with other models. Its lease covers them."""
        self.lock = threading.RLock()
        self.leases = 0
        self._residency = residency
        self._allocations_before = 0
        self._has_lost_tensors = False
        self._settled_bytes: int | None = None
        """PyTorch's bytes in use after the last walk."""
        for guard in self.guards:
            guard.set_model(name, lambda: Lease(self, Request()))

    def forget(self) -> None:
        for guard in self.guards:
            guard.set_model(None)

    def begin(self, request: Request) -> _residency.Lease:
        """It counts from before the wake, so that the tags' `after_remap` hooks can use them."""
        with self.lock:
            if self.leases == 0:
                self._allocations_before = _allocator.allocation_count()
            self._count(1)
        try:
            if any(guard.is_paused for guard in self.guards):
                return self._wake(request)
            return self._acquire(request._replace(streamed=False), [])
        except BaseException:
            with self.lock:
                self._count(-1)
            raise

    def end(self, lease: _residency.Lease, request: Request) -> None:
        with lease:
            if request.streamed:
                with contextlib.suppress(Error):  # Whoever uses a tensor hears of it.
                    lease.wait()
            try:
                if self.leases == 1 and self._may_have_other_tensors():
                    self._settle()
            finally:
                with self.lock:
                    self._count(-1)

    def _count(self, change: int) -> None:
        self.leases += change
        for guard in self.guards:
            guard.count_leases(change)

    def _wake(self, request: Request) -> _residency.Lease:
        with torch.cuda.device(self.device):
            _pausing.empty_cache_if_short(self.device, [guard.tag for guard in self.guards])
            if not request.streamed:
                return self._acquire(request, [])
            return _waking.start(self.guards, functools.partial(self._acquire, request), [])

    def _acquire(self, request: Request, order: list[tuple[int, int]]) -> _residency.Lease:
        acquire = functools.partial(
            self._residency.acquire,
            self.name,
            timeout=request.timeout,
            streamed=request.streamed,
            order=order,
        )
        return _pausing.with_room(acquire, [self.device])

    def _may_have_other_tensors(self) -> bool:
        """Finding out for sure means a walk over all modules, which takes milliseconds."""
        if _allocator.allocation_count() == self._allocations_before:
            return False
        for guard in self.guards:
            self._has_lost_tensors |= guard.storages.forget_lost()
        return (
            self._has_lost_tensors or segments.allocated_bytes(self.device) != self._settled_bytes
        )

    def _settle(self) -> None:
        """Moves new tensors into the tags, and gives back the memory of those that have died."""
        if scope.is_capturing(self.device):
            return
        with _captures.excluded(self.device), self.lock:
            if self.leases != 1:
                return
            has_moved = sum(map(_adoption.take_in_later_tensors, self.guards)) > 0
            if self._has_lost_tensors or has_moved:
                _contents.unmark_dead(self.device)
                _pausing.trim(self.device, [guard.tag for guard in self.guards])
            self._has_lost_tensors = False
            self._settled_bytes = segments.allocated_bytes(self.device)


class Lease:
    """Wakes a model when `with` or `async with` enters it, and keeps it awake until it is left."""

    def __init__(self, model: Model, request: Request) -> None:
        self._model = model
        self._request = request
        self._entered: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        self._entered.append(self._acquire())

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().close()

    async def __aenter__(self) -> None:
        acquiring = run_on_new_thread(self._acquire)
        try:
            self._entered.append(await asyncio.wrap_future(acquiring))
        except asyncio.CancelledError:
            acquiring.add_done_callback(_end_unwanted)
            raise

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()

    def _acquire(self) -> contextlib.ExitStack:
        _entry.enter(self._model.device)
        with contextlib.ExitStack() as leases:
            self._acquire_with_needs(self._model, leases, set())
            moving.bring_back_from_host()
            return leases.pop_all()

    def _acquire_with_needs(
        self, model: Model, leases: contextlib.ExitStack, had: set[Model]
    ) -> None:
        """What it needs comes first, so that the model's own wake cannot evict that."""
        if model in had:
            return
        had.add(model)
        for needed in list(model.needs):
            self._acquire_with_needs(needed, leases, had)
        leases.callback(model.end, model.begin(self._request), self._request)
        for needed in list(model.needs):  # Another model may have been added meanwhile.
            self._acquire_with_needs(needed, leases, had)


def _end_unwanted(acquiring: Future[contextlib.ExitStack]) -> None:
    if not acquiring.cancelled() and acquiring.exception() is None:
        acquiring.result().close()
