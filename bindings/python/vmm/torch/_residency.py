"""More modules than fit, on the library's residency."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

import torch

from .. import _residency
from .._arena import Arena
from .._errors import Error, InvalidArgument
from .._options import ModelOptions, Tags, names
from .._results import ModelStats
from .._threads import run_on_new_thread
from . import _adoption, _devices, _pausing, _scope

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Model:
    """Keeps a model's tensors guarded unless it has a lease."""

    def __init__(self, name: str, device: int, tags: list[str]) -> None:
        self.guards = [_adoption.guard_of(device, tag) for tag in tags]
        self._lock = threading.RLock()
        self._leases = 0
        for guard in self.guards:
            guard.model = name

    def begin(self, lease: _residency.Lease) -> None:
        with self._lock:
            self._leases += 1
            for guard in self.guards:
                guard.is_leased = True
                if not guard.take_off_if_usable():
                    guard.wake = lease

    def end(self, lease: _residency.Lease) -> None:
        with lease:
            if any(guard.wake is lease for guard in self.guards):
                with contextlib.suppress(Error):  # Whoever uses a tensor hears of it.
                    lease.wait()
            with self._lock:
                self._leases -= 1
                if self._leases == 0:
                    self.prepare_for_eviction()
                else:
                    for guard in self.guards:
                        guard.take_off_if_usable()

    def prepare_for_eviction(self) -> None:
        for guard in self.guards:
            guard.is_leased, guard.wake = False, None
        for guard in self.guards:
            _adoption.prepare_for_pause(guard)

    def forget(self) -> None:
        for guard in self.guards:
            guard.model = None
            guard.take_off_if_usable()


class Lease:
    """Wakes a model when `with` or `async with` enters it, and keeps it awake until it is left."""

    def __init__(self, model: _Model, acquire: Callable[[], _residency.Lease]) -> None:
        self._model = model
        self._acquire = acquire
        self._leases: list[_residency.Lease] = []

    def __enter__(self) -> None:
        self._begin(self._acquire())

    def __exit__(self, *exception: object) -> None:
        self._model.end(self._leases.pop())

    async def __aenter__(self) -> None:
        acquiring = run_on_new_thread(self._acquire)
        try:
            lease = await asyncio.wrap_future(acquiring)
        except asyncio.CancelledError:
            acquiring.add_done_callback(_end_unwanted)
            raise
        self._begin(lease)

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()

    def _begin(self, lease: _residency.Lease) -> None:
        self._leases.append(lease)
        self._model.begin(lease)


def _end_unwanted(acquiring: Future[_residency.Lease]) -> None:
    if not acquiring.cancelled() and acquiring.exception() is None:
        acquiring.result().end()


class Residency:
    """Serves more modules than fit on a device, which has one residency at a time.

    Using a model without a lease raises an error that names its tag. Times are in seconds.
    """

    def __init__(self, device: torch.types.Device = None) -> None:
        self._device = _devices.ordinal_of(device)
        self._residency = _residency.Residency(Arena.of_process(self._device))
        self._models: dict[str, _Model] = {}

    def add(
        self,
        model: str,
        module: torch.nn.Module | None = None,
        *,
        tags: Tags = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        """Adopts `module` into the model's first tag. By default its one tag has its name.

        A module that is on the CPU goes straight into the tag, and idle models make room for it.
        """
        listed = [model] if tags is None else names(tags) or []
        self._residency.add(model, listed, **options)
        self._models[model] = _Model(model, self._device, listed)
        try:
            if module is None:
                self._models[model].prepare_for_eviction()
                return
            with self.acquire(model):
                self._take_in(module, listed[0])
        except BaseException:
            self.remove(model)
            raise

    def configure(self, model: str, **options: Unpack[ModelOptions]) -> None:
        """Replaces all of a model's options, at any time."""
        self._residency.configure(model, **options)

    def remove(self, model: str) -> None:
        """Forgets a model that nobody has or waits for. Its tags stay as they are."""
        self._residency.remove(model)
        self._models.pop(model).forget()

    def models(self) -> list[str]:
        return self._residency.models()

    def acquire(self, model: str, *, timeout: float = 300, streamed: bool = False) -> Lease:
        """With `streamed` the block starts at once, and each layer waits for its own tensors."""
        if model not in self._models:
            raise InvalidArgument(f'there is no model "{model}"')
        guards = self._models[model].guards

        def acquire() -> _residency.Lease:
            order = _adoption.order_of_use(guards) if streamed else ()
            wake = functools.partial(
                self._residency.acquire, model, timeout=timeout, streamed=streamed, order=order
            )
            with torch.cuda.device(self._device):
                if not self.stats(model).is_awake:
                    _pausing.empty_cache_if_short(self._device, [guard.tag for guard in guards])
                return _pausing.with_room(wake, [self._device])

        return Lease(self._models[model], acquire)

    def prefetch(self, model: str) -> None:
        """Returns at once, and wakes the model in its turn if idle ones can make the room."""
        self._residency.prefetch(model)

    def sleep(self, model: str) -> None:
        """Evicts all of a model that is not leased, even a pinned one."""
        self._residency.sleep(model)

    def stats(self, model: str) -> ModelStats:
        return self._residency.stats(model)

    def close(self) -> None:
        """Waits for a wake that is running, and leaves every tag as it is."""
        self._residency.close()
        while self._models:
            self._models.popitem()[1].forget()

    def _take_in(self, module: torch.nn.Module, tag: str) -> None:
        _devices.configure(self._device, tag, {})
        with torch.cuda.device(self._device):
            if all(parameter.is_cpu for parameter in module.parameters()):
                with _scope.Scope(lambda: _scope.Target(_scope.Kind.REGION, self._device, tag)):
                    module.cuda()
            _adoption.adopt(module, tag, {})
