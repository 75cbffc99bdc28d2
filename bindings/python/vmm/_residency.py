from __future__ import annotations

from typing import TYPE_CHECKING, cast

from ._arena import Arena
from ._buffer import Buffer, Order, range_of
from ._durations import Duration, seconds_of
from ._library import native
from ._options import ModelOptions, Size, Tags, native_model_options, native_tags
from ._results import ModelStats
from ._sizes import parse_size
from ._text import text

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Lease:
    """Keeps a model awake until its `with` block is left, `end` is called or it is dropped."""

    def __init__(self, handle: native.Lease) -> None:
        self._handle = handle

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *exception: object) -> None:
        self._handle.end(None)

    def block(self, stream: int, data: Buffer | int, size: Size | None = None) -> None:
        """For a streamed lease: as `Transfer.block`."""
        self._handle.block(stream, *range_of(data if size is None else (data, size)))

    def wait(self) -> None:
        """For a streamed lease: waits for all of the model, and raises if its wake has failed."""
        self._handle.wait()

    def end(self, stream: int | None = None) -> None:
        """With `stream`, the model counts as in use until that has done the work it holds now."""
        self._handle.end(stream)


class Residency:
    """Serves more models than fit, by deciding which are awake.

    A model is some tags of the arena, and its memory may be used only under a lease. Calls are
    thread-safe. A time is seconds, text such as "30s", or a `timedelta`.
    """

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._handle = native.create_residency(arena._handle)

    def add(self, model: str, tags: Tags, **options: Unpack[ModelOptions]) -> None:
        """The tags need not exist yet. A tag can belong to one model only."""
        self._handle.add(text(model), native_tags(tags), native_model_options(options))

    def configure(self, model: str, **options: Unpack[ModelOptions]) -> None:
        """Replaces all of a model's options, at any time."""
        self._handle.configure(text(model), native_model_options(options))

    def options(self, model: str) -> ModelOptions:
        """Its times are in seconds."""
        return cast(ModelOptions, self._handle.options(text(model)))

    def remove(self, model: str) -> None:
        """Forgets a model that nobody has or waits for. Its tags stay as they are."""
        self._handle.remove(text(model))

    def models(self) -> list[str]:
        return self._handle.models()

    def acquire(
        self,
        model: str,
        *,
        timeout: Duration = 300,
        streamed: bool = False,
        order: Order = (),
    ) -> Lease:
        """Wakes the model if need be, after waiting in order for room. Ctrl-C ends the wait.

        With `streamed` it returns while the contents may still be on their way, first those in
        `order`. Call `Lease.block` for each buffer before work uses it, or else `Lease.wait`.
        """
        seconds = seconds_of("timeout", timeout)
        return Lease(self._handle.acquire(text(model), streamed, seconds, map(range_of, order)))

    def prefetch(self, model: Tags) -> None:
        """Returns at once, and wakes each model in its turn if idle ones can make the room.

        It takes one name, several, or None for all.
        """
        self._handle.prefetch(native_tags(model))

    def sleep(self, model: Tags) -> None:
        """Evicts all of each model, even a pinned one. If one is leased, it evicts none.

        It takes one name, several, or None for all.
        """
        self._handle.sleep(native_tags(model))

    def make_room(self, size: Size) -> int:
        """Evicts idle models until the device has `size` free for memory outside the arena.

        Returns the bytes given back. It evicts nothing if that would not be enough, waits for no
        lease, and returns 0 in a callback.
        """
        return self._handle.make_room(parse_size(size))

    def stats(self, model: str) -> ModelStats:
        return ModelStats(**self._handle.stats(text(model)))

    def close(self) -> None:
        """Waits for a wake that is running, and leaves every model as it is. Leases live on."""
        self._handle.finish()
