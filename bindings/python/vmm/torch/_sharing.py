"""Tensors that another process uses with no copy."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Iterator, Mapping
from multiprocessing import connection, reduction
from typing import Any, NamedTuple

import torch

from .._arena import Arena
from .._errors import Damaged, InvalidArgument, InvalidState
from .._imported_buffer import ImportedBuffer
from .._options import Access
from . import _devices, _share_server, _views
from ._guards import Guard


class _Layout(NamedTuple):
    segment: int | None
    """Its place among those that are shared. None for a tensor with no bytes."""
    storage_begin: int
    storage_size: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _UnmappedGuard(Guard):
    def before_use(self, tensors: list[torch.Tensor] | None) -> None:
        raise InvalidState("these shared tensors are paused: resume them before you use them")


class SharedTensors:
    """What `share` returns. Send it to processes of this machine in any way that pickles it."""

    def __init__(
        self, offer: _share_server.Offer, layouts: dict[str, _Layout], access: Access
    ) -> None:
        self._offer, self._layouts, self._access = offer, layouts, access
        self._lock = threading.RLock()
        self._guard = _UnmappedGuard()
        self._imports: list[ImportedBuffer] = []
        self._tensors: dict[str, torch.Tensor] | None = None
        self._is_paused = False

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedTensors, (self._offer, self._layouts, self._access)

    def open(self, device: torch.types.Device = None) -> dict[str, torch.Tensor]:
        """Maps the owner's memory, whose tags must be resident. Later calls give the same tensors.

        The owner cannot pause those tags until `pause` is called here, or the tensors are gone.
        """
        with self._lock:
            if self._tensors is None:
                ordinal = _devices.ordinal_of(device)
                arena = Arena.of_process(ordinal)
                count = len({layout.segment for layout in self._layouts.values()} - {None})
                imports: list[ImportedBuffer] = []
                try:
                    with self._exports() as exports:
                        while len(imports) < count:
                            imports.append(arena.import_buffer(exports, self._access))
                except BaseException:
                    imports.clear()  # The traceback would keep them mapped.
                    raise
                self._imports = imports
                self._tensors = self._make_tensors(ordinal)
            return dict(self._tensors)

    def pause(self) -> None:
        """Waits for the device and lets go of the memory, so that the owner can pause it."""
        with self._lock:
            self._is_paused = self._tensors is not None
            self._guard.put_on((self._tensors or {}).values())
            for imported in self._imports:
                imported.unmap()

    def resume(self) -> None:
        """Maps the memory at the same addresses again. After a failure it is all still paused."""
        with self._lock:
            if not self._is_paused:
                return
            self.pause()  # In case that failed halfway.
            try:
                with self._exports() as exports:
                    for imported in self._imports:
                        imported.remap(exports)
            except BaseException:
                self.pause()
                raise
            self._is_paused = False
            self._guard.take_off_all()

    @contextlib.contextmanager
    def _exports(self) -> Iterator[socket.socket]:
        try:
            with connection.Client(self._offer.address, authkey=self._offer.key) as owner:
                owner.send(self._offer.number)
                with socket.socket(fileno=reduction.recv_handle(owner)) as exports:
                    try:
                        yield exports
                    except Damaged:  # The owner has closed the socket, and says why.
                        exports.close()
                        raise owner.recv() from None
        except (FileNotFoundError, ConnectionError, EOFError) as error:
            raise InvalidState("the process that shared these tensors has gone") from error

    def _make_tensors(self, device: int) -> dict[str, torch.Tensor]:
        storages: dict[tuple[int, int], torch.UntypedStorage] = {}
        tensors = {}
        for name, layout in self._layouts.items():
            tensors[name] = tensor = _views.empty_tensor(layout.dtype, device)
            if layout.segment is None:
                tensor.resize_(layout.shape)
                continue
            imported, place = self._imports[layout.segment], (layout.segment, layout.storage_begin)
            if place not in storages:
                address = imported.data + layout.storage_begin
                storages[place] = _views.storage_on(imported, address, layout.storage_size, device)
            tensor.set_(storages[place], layout.offset, layout.shape, layout.strides)
        return tensors


def share(tensors: Mapping[str, torch.Tensor], access: Access) -> SharedTensors:
    devices = {_devices.ordinal_of(tensor.device) for tensor in tensors.values()}
    if len(devices) != 1:
        raise InvalidArgument(f"share takes tensors of one GPU, and these are on {len(devices)}")
    device = devices.pop()
    segments: dict[int, int] = {}
    layouts, storages = {}, []
    for name, tensor in tensors.items():
        if hasattr(tensor, "__tensor_flatten__") or tensor.layout != torch.strided:
            raise InvalidArgument(f"{name!r} cannot be shared, since it is no plain, dense tensor")
        storage, segment, begin = tensor.untyped_storage(), None, 0
        if tensor.numel() != 0:
            found = Arena.of_process(device).find(storage.data_ptr())
            if found is None:
                raise InvalidArgument(f"{name!r} cannot be shared, since it is in no tag")
            segment = segments.setdefault(found.data, len(segments))
            begin = storage.data_ptr() - found.data
            storages.append(storage)
        view = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        layouts[name] = _Layout(segment, begin, storage.nbytes(), *view)
    torch.cuda.synchronize(device)
    return SharedTensors(_share_server.offer(device, list(segments), storages), layouts, access)
