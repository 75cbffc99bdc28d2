"""Keeps every layer's storages forbidden, except those of the one layer that is in use.

Nothing here refers to a tensor or a module, because their storages keep these objects alive.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator

import torch

from ..._errors import InvalidState
from ..._weight_streamer import LayerUse, WeightStreamer
from .._guards import tags
from .._internals import autograd, tensors
from .._internals.storage_table import StorageTable, table_of


class Uses:
    """One thread at a time has the streamer, and the latest of its open requests is in force.

    So a layer that calls another gives way to it, and gets its bytes back afterwards.
    """

    def __init__(self, streamer: WeightStreamer, device: int) -> None:
        self.streamer = streamer
        self.device = device
        self.tag_guard = tags.guard_of(device, streamer.tag)
        self.begun = 0
        """How many uses have begun so far."""
        self._lock = threading.RLock()
        self._is_free = threading.Condition(self._lock)
        self._thread = 0
        self._requests: dict[object, tuple[Layer | None, int]] = {}
        """Each is for a layer on a stream, or for no layer."""
        self._layer: Layer | None = None
        self._stream = 0
        self._use: LayerUse | None = None

    def begin(self, key: object, layer: Layer | None) -> None:
        """Waits for other threads. `end(key)` must follow, even if this raises.

        In a backward pass it raises instead, since the other thread may be waiting for that pass.
        """
        thread = threading.get_ident()
        with self._lock:
            while self._requests and self._thread != thread:
                if autograd.is_in_backward_pass():
                    raise InvalidState(
                        f"the backward pass needs {layer or 'a streamed layer'}, but a layer of "
                        "that model is in use outside the pass"
                    )
                self._is_free.wait()
            self._thread = thread
            self._requests[key] = layer, tensors.current_stream(self.device)
            self._switch(*self._requests[key])

    def end(self, key: object) -> None:
        with self._lock:
            if self._requests.pop(key, None) is None:
                return
            if self._requests:
                self._switch(*next(reversed(self._requests.values())))
            else:
                self._is_free.notify_all()
                self._switch(None, 0)

    @contextlib.contextmanager
    def of(self, layer: Layer | None) -> Iterator[None]:
        """With None it only keeps other threads out."""
        key = object()
        try:
            self.begin(key, layer)
            yield
        finally:
            self.end(key)

    def begin_in_backward_pass(self, layer: Layer) -> None:
        """It lasts until the pass reaches another layer, or ends."""
        key = autograd.current_pass()
        with self._lock:
            if key not in self._requests:
                autograd.after_current_pass(functools.partial(self.end, key))
            self.begin(key, layer)

    def layer_of_this_thread(self) -> Layer | None:
        with self._lock:
            return self._layer if self._thread == threading.get_ident() else None

    def _switch(self, layer: Layer | None, stream: int) -> None:
        if layer is self._layer and stream == self._stream:
            return
        if self._layer is not None and self._use is not None:
            self._layer.storages.forbid()
            use, self._use, self._layer = self._use, None, None
            use.end()
        if layer is not None:
            self.tag_guard.before_use()
            self._use = self.streamer.use(stream, layer.index)
            self._layer, self._stream = layer, stream
            self.begun += 1
            layer.storages.allow()


class Layer:
    """The memory of one layer, and the refuser of its storages."""

    def __init__(self, uses: Uses, index: int, name: str, size: int) -> None:
        self.uses = uses
        self.index = index
        self._name = name
        self._address, self._size = uses.streamer.data(index), size
        self.storages = StorageTable(str(self), weakref.proxy(self), is_permanent=True)
        tags.watch_read_only(self._address, size, is_watched=True)
        stop_watching = functools.partial(tags.watch_read_only, is_watched=False)
        weakref.finalize(self, stop_watching, self._address, size).atexit = False

    def __str__(self) -> str:
        return f'the streamed layer "{self._name}" of tag "{self.uses.streamer.tag}"'

    def storage_at(self, offset: int, size: int) -> torch.UntypedStorage:
        """It is allowed until the next `storages.forbid()`."""
        storage = tensors.storage_on(self, self._address + offset, size, self.uses.device)
        self.storages.add([storage])
        return storage

    def covers(self, address: int) -> bool:
        return 0 <= address - self._address < self._size

    def wait_for(self, storages: list[torch.UntypedStorage]) -> bool:
        return False

    def error(self) -> Exception:
        if self.uses.tag_guard.is_on:
            return self.uses.tag_guard.error()
        return InvalidState(
            f"the weights of {self} can be read only while that layer is called, or inside "
            "`with streamed.use(layer)`. They cannot be written to even then: change them before "
            "stream_weights, or leave the layer out of `layers`"
        )

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the CPU. While the tag can be used, the GPU unpacks it, which is faster."""
        if not self.uses.tag_guard.is_on:
            with self.uses.of(self):
                return tensor.cpu()
        return tensors.copy_on_cpu(tensor, self._read_bytes)

    def _read_bytes(self, address: int, size: int) -> bytearray:
        return self.uses.streamer.read(self.index, address - self._address, size)


def is_streamed(storage: torch.UntypedStorage) -> bool:
    return (table := table_of(storage)) is not None and table.is_permanent
