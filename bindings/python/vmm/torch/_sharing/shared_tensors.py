"""What the owner hands out, and what a receiver does with it."""

from __future__ import annotations

import contextlib
import errno
import functools
import socket
import threading
import weakref
from collections.abc import Iterator, Mapping
from multiprocessing import connection, reduction
from typing import Any, NamedTuple

import torch

from ..._arena import Arena
from ..._errors import Damaged, Error, InvalidArgument, InvalidState
from ..._imported_buffer import ImportedBuffer
from ..._options import Access
from .. import _entry, _streaming
from .._adoption.inventory import Inventory
from .._guards import tags
from .._guards.imports import ImportGuard
from .._internals import segments as torch_segments
from .._internals.tensors import address_of, empty_tensor, storage_on
from . import isolation, server


class _Layout(NamedTuple):
    segment: int | None
    """Its place among those that are shared. None for a tensor with no bytes."""
    storage_begin: int
    storage_size: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class SharedTensors:
    """What `share` returns. Send it to processes of this machine in any way that pickles it."""

    def __init__(
        self, offer: server.Offer, layouts: dict[str, _Layout], access: Access, tag_names: list[str]
    ) -> None:
        self._offer, self._layouts, self._access = offer, layouts, access
        self._tag_names = tag_names
        self._lock = threading.RLock()
        self._guard: ImportGuard | None = None
        self._imports: list[ImportedBuffer] = []
        self._tensors: dict[str, torch.Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedTensors, (self._offer, self._layouts, self._access, self._tag_names)

    def open(self, device: torch.types.Device = None) -> dict[str, torch.Tensor]:
        """Maps the owner's memory, whose tags must be resident. Later calls give the same tensors.

        The owner cannot pause those tags until `pause` is called here, or the tensors are gone.
        """
        with self._lock:
            if self._tensors is None:
                ordinal = _entry.enter(device)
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
                ranges = [(imported.data, imported.size) for imported in imports]
                self._guard = ImportGuard(
                    ordinal, self._tag_names, ranges, self._tensors.values(), self._access
                )
                for imported in imports if self._access == "read" else ():
                    _refuse_writes(imported)
            return dict(self._tensors)

    def pause(self) -> None:
        """Waits for the device and lets go of the memory, so that the owner can pause it."""
        with self._lock:
            if self._guard is None:
                return
            _entry.enter(self._guard.device)
            self._guard.turn_on()
            for imported in self._imports:
                imported.unmap()

    def resume(self) -> None:
        """Maps the memory at the same addresses again. After a failure it is all still paused."""
        with self._lock:
            if self._guard is None or not self._guard.is_on:
                return
            self.pause()  # In case that failed halfway.
            try:
                with self._exports() as exports:
                    for imported in self._imports:
                        imported.remap(exports)
            except BaseException:
                self.pause()
                raise
            self._guard.turn_off()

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
            tensors[name] = tensor = empty_tensor(layout.dtype, device)
            if layout.segment is None:
                tensor.resize_(layout.shape)
                continue
            imported, place = self._imports[layout.segment], (layout.segment, layout.storage_begin)
            if place not in storages:
                address = imported.data + layout.storage_begin
                storages[place] = storage_on(imported, address, layout.storage_size, device)
            tensor.set_(storages[place], layout.offset, layout.shape, layout.strides)
        return tensors


def _refuse_writes(imported: ImportedBuffer) -> None:
    watch = functools.partial(tags.watch_read_only, imported.data, imported.size)
    watch(is_watched=True)
    weakref.finalize(imported, watch, is_watched=False).atexit = False


def share(owner: torch.nn.Module | Mapping[str, torch.Tensor], access: Access) -> SharedTensors:
    is_module = isinstance(owner, torch.nn.Module)
    tensors = owner.state_dict() if isinstance(owner, torch.nn.Module) else owner
    if not isinstance(tensors, Mapping):
        raise InvalidArgument(
            f"share takes a module or a dictionary of tensors, and not {type(owner).__name__}"
        )
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise InvalidArgument(f"{name!r} cannot be shared, since it is no tensor")
    devices = {_entry.enter(tensor.device) for tensor in tensors.values()}
    if len(devices) != 1:
        raise InvalidArgument(f"share takes tensors of one GPU, and these are on {len(devices)}")
    device, names = devices.pop(), _names_of_storages(tensors)
    if not is_module:
        isolation.check_whole_storages(tensors)
    _check_exports(device, names)
    companions = Inventory([owner] if is_module else []).storages_by_device().get(device, {})
    isolation.isolate(device, names, list(companions))

    found = {storage: Arena.of_process(device).find(address_of(storage)) for storage in names}
    buffers = list(dict.fromkeys(filter(None, found.values())))
    numbers = {buffer: number for number, buffer in enumerate(buffers)}
    layouts = {}
    for name, tensor in tensors.items():
        storage, segment, begin = tensor.untyped_storage(), None, 0
        if tensor.numel() != 0 and (buffer := found[storage]) is not None:
            segment, begin = numbers[buffer], address_of(storage) - buffer.data
        view = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        layouts[name] = _Layout(segment, begin, storage.nbytes(), *view)
    torch.cuda.synchronize(device)
    offer = server.offer(device, [buffer.data for buffer in buffers], list(names))
    return SharedTensors(offer, layouts, access, sorted({buffer.tag for buffer in buffers}))


def _check_exports(device: int, names: isolation.Names) -> None:
    """Tries the exports that could be refused, so that the owner hears of it and not a receiver.

    PyTorch's segments of one tag are all alike, so one of them stands for the rest.
    """
    samples = {
        torch_segments.tag_around(storage) if storage.resizable() else storage: storage
        for storage in names
    }
    arena = Arena.of_process(device)
    for storage in samples.values():
        buffer = arena.find(address_of(storage))
        assert buffer is not None
        tags.guard_of(device, buffer.tag).before_use()
        sender, receiver = socket.socketpair()
        receiver.close()  # So an export that passes its checks goes no further.
        with sender:
            try:
                arena.export_buffer(buffer.data, sender)
            except InvalidState as error:
                raise InvalidState(f"{names[storage]!r} cannot be shared: {error}") from None
            except Error as error:
                if error.code != errno.EPIPE:
                    raise


def _names_of_storages(tensors: Mapping[str, torch.Tensor]) -> isolation.Names:
    names: isolation.Names = {}
    for name, tensor in tensors.items():
        if hasattr(tensor, "__tensor_flatten__") or tensor.layout != torch.strided:
            raise InvalidArgument(f"{name!r} cannot be shared, since it is no plain, dense tensor")
        if tensor.numel() != 0:
            if torch_segments.tag_around(tensor.untyped_storage()) is None:
                raise InvalidArgument(f"{name!r} cannot be shared, since it is in no tag")
            if _streaming.is_streamed(tensor.untyped_storage()):
                raise InvalidArgument(f"{name!r} cannot be shared, since it is streamed")
            names.setdefault(tensor.untyped_storage(), name)
    return names
