from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal, cast, get_args

from ._arena import Arena
from ._durations import Duration, seconds_of
from ._errors import InvalidArgument
from ._layers import StreamedLayer, native_layers
from ._library import native
from ._results import StreamingSpeeds, StreamingStats
from ._sizes import UNLIMITED, Size, parse_size
from ._text import text

# In the order of its enum in vmm.h.
LayerPlace = Literal["resident", "device", "host", "file"]


class LayerUse:
    """Lasts until its `with` block is left, `end` is called or it is dropped, on any thread."""

    def __init__(self, handle: native.LayerUse) -> None:
        self._handle = handle

    def __enter__(self) -> LayerUse:
        return self

    def __exit__(self, *exception: object) -> None:
        self._handle.end()

    def end(self) -> None:
        """It does not wait. If it raises, the use has ended all the same."""
        self._handle.end()


class WeightStreamer:
    """Runs a model that is larger than its device memory. For tensors, see `vmm.torch`.

    Each layer has addresses that never change, but its bytes are there only during a `use` of it,
    and cannot be written. Calls are thread-safe, and one that conflicts with another raises
    `InvalidState` instead of waiting.
    """

    def __init__(
        self,
        arena: Arena,
        tag: str,
        layers: Iterable[StreamedLayer],
        *,
        device_bytes: Size = UNLIMITED,
        host_bytes: Size = UNLIMITED,
        layer_seconds: Iterable[Duration] = (),
        speeds: StreamingSpeeds | None = None,
    ) -> None:
        """Copies `layers`, which are in the order of a pass, and stays within the budgets.

        A `device_bytes` of 0 stands for the least that works.
        """
        options = {
            "device_bytes": parse_size(device_bytes),
            "host_bytes": parse_size(host_bytes),
            "layer_seconds": _native_seconds(layer_seconds),
            "speeds": speeds or StreamingSpeeds(),
        }
        listed = list(layers)  # It keeps the parts' buffers alive while they are read.
        converted, files = native_layers(listed)
        self.arena = arena
        self.tag = tag
        self._sizes = [parse_size(layer.size) for layer in listed]
        self._handle = native.create_streamer(arena._handle, text(tag), converted, files, options)

    def layer_count(self) -> int:
        return len(self._sizes)

    def data(self, layer: int) -> int:
        """The layer's address, which never changes."""
        return self._handle.data(layer)

    def place(self, layer: int) -> LayerPlace:
        """Where the present plan keeps the layer's bytes."""
        return cast(LayerPlace, get_args(LayerPlace)[self._handle.place(layer)])

    def stats(self) -> StreamingStats:
        stats = self._handle.stats()
        return StreamingStats(speeds=StreamingSpeeds(*stats.pop("speeds")), **stats)

    def use(self, stream: int, layer: int) -> LayerUse:
        """Gives the layer its bytes for the work that is queued on `stream` until the use ends.

        Any order gives the right bytes. It can be captured, unless the layer's place is "file".
        """
        return LayerUse(self._handle.use(stream, layer))

    def use_in_replay(self, stream: int) -> LayerUse:
        """Put it around the launch of a graph that holds uses, to order that with other uses."""
        return LayerUse(self._handle.use_in_replay(stream))

    def read(self, layer: int, offset: Size = 0, size: Size | None = None) -> bytearray:
        """Copies some of a layer's bytes to the host. It needs no use, and works during any."""
        if not 0 <= layer < len(self._sizes):
            raise InvalidArgument(f"there is no layer {layer} among {len(self._sizes)}")
        whole, offset = self._sizes[layer], parse_size(offset)
        size = whole - offset if size is None else parse_size(size)
        if not 0 <= size <= whole - offset:
            raise InvalidArgument(f"{size} bytes at {offset} are not within {whole} bytes")
        result = bytearray(size)
        self._handle.read(layer, offset, result)
        return result

    def set_budget(self, device_bytes: Size, host_bytes: Size | None = None) -> None:
        """Plans anew, between passes. The host's budget stays as it is unless one is given."""
        host = None if host_bytes is None else parse_size(host_bytes)
        self._handle.set_budget(parse_size(device_bytes), host)

    def set_layer_seconds(self, seconds: Iterable[Duration]) -> None:
        """Plans anew for the time that the device works on each layer."""
        self._handle.set_layer_seconds(_native_seconds(seconds))

    def tune(self, one_pass: Callable[[], object]) -> None:
        """Calls `one_pass`, in which each use waits for its stream and is timed, and plans anew."""
        if not callable(one_pass):
            raise TypeError(f"one_pass must be callable, and {one_pass!r} is not")
        self._handle.tune(one_pass)

    def forget_graphs(self) -> None:
        """Says that no graph which has captured a use will run again, so the plan may change."""
        self._handle.forget_graphs()

    def close(self) -> None:
        """Frees the layers, as dropping the streamer does, once their uses have ended."""
        self._handle.close()


def _native_seconds(times: Iterable[Duration]) -> list[float]:
    return [seconds_of("layer_seconds", time) for time in times]
