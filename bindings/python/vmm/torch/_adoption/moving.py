"""Moves storages into a tag. Each keeps its identity, so every tensor and view of it follows."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import torch

from ... import _captures
from ..._errors import InvalidState
from .. import _contents
from .._internals import _allocator, exports, segments
from .._internals.scope import Kind, Target, scope_of
from .._internals.storage_table import StorageTable, table_of
from .._out_of_memory import OutOfMemory

Storage: TypeAlias = torch.UntypedStorage

_BATCHES_IN_FOOTPRINT = 50  # So memory in use rises by about 2%, or else by one segment.

_lock = threading.RLock()
_on_host: list[tuple[Storage, Storage]] = []
"""Storages that have given up their device memory for the moment, each with its bytes."""


class Mover:
    """Knows the segments and the users of addresses that there are when it is made."""

    def __init__(self) -> None:
        self._segments = segments.SegmentIndex()
        self._users = exports.Users()

    def obstacle(self, storage: Storage) -> str | None:
        """Why the storage cannot be moved, if it cannot."""
        segment = self._segments.around(storage)
        if segment is None or not storage.resizable():
            return "PyTorch does not own its memory"
        if segments.is_in_private_pool(segment):
            return "it is in the pool of a graph, or in a MemPool"
        return self._users.of(storage)

    def move(self, storages: Iterable[Storage], target: Target) -> None:
        """It keeps to their order as far as it can. After a failure each is still whole."""
        with _lock, torch.cuda.device(target.device):
            torch.cuda.synchronize()
            _allocator.empty_cache()
            try:
                for batch in self._batches(storages):
                    _move_batch(batch, target)
                    _allocator.empty_cache()
            finally:
                bring_back_from_host()
                torch.cuda.synchronize()
                _contents.follow_moved(target.device)

    def _batches(self, storages: Iterable[Storage]) -> Iterator[list[Storage]]:
        """Each has whole segments, since only those can be given back."""
        limit = torch.cuda.memory_reserved() // _BATCHES_IN_FOOTPRINT
        batch: list[Storage] = []
        by_segment: defaultdict[int, list[Storage]] = defaultdict(list)
        for storage in storages:
            by_segment[id(self._segments.around(storage))].append(storage)
        for neighbours in by_segment.values():
            if batch and _size_of(batch + neighbours) > limit:
                yield batch
                batch = []
            batch += neighbours
        if batch:
            yield batch


@contextlib.contextmanager
def mover(device: int) -> Iterator[Mover]:
    """No capture can begin meanwhile, so a storage that has no obstacle does not get one."""
    with _captures.excluded(device):
        yield Mover()


class _HeldOnHost:
    """Refuses the use of the storages that a failed move has left without device memory."""

    def __init__(self) -> None:
        self.storages = StorageTable("a tensor that is held in host memory", self)

    def error(self) -> Exception:
        return InvalidState(
            "this tensor is held in host memory, because its GPU memory was taken while it was "
            "being moved: make room, and call vmm.torch.resume or adopt"
        )

    def wait_for(self, storages: list[Storage]) -> bool:
        return False


def bring_back_from_host() -> None:
    """Gives device memory, outside any tag, to the storages that a failed move has left without."""
    if not _on_host:
        return
    with _lock:
        try:
            while _on_host:
                with scope_of(Target(Kind.NONE, _on_host[-1][0].device.index)):
                    _restore_last()
        except torch.OutOfMemoryError as error:
            held = _HeldOnHost().storages
            held.add(storage for storage, _ in _on_host)
            held.forbid()
            raise OutOfMemory(
                f"{len(_on_host)} tensors are held in host memory, because the GPU memory that "
                "they had has been taken. Make room, and call resume or adopt before you use them"
            ) from error


def _size_of(storages: list[Storage]) -> int:
    return sum(storage.nbytes() for storage in storages)


def _move_batch(batch: list[Storage], target: Target) -> None:
    """On the device while there is ample room, and else through host memory."""
    with scope_of(target):
        has_room = _size_of(batch) <= torch.cuda.mem_get_info()[0] // 2
        stream = torch.cuda.current_stream()
        while has_room and batch:
            try:
                _move_on_device(batch[0], stream)
                del batch[0]
            except torch.OutOfMemoryError:  # There is a quota, or somebody else was quicker.
                has_room = False
        if batch:
            _move_through_host(batch, target.tag)


def _move_on_device(storage: Storage, stream: torch.cuda.Stream) -> None:
    # The old block may be another stream's, which must not get it back before the copy is done.
    alias = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    alias.record_stream(stream)
    storage.resize_(storage.nbytes())  # This allocates and copies even if the size is the same.


def _move_through_host(batch: list[Storage], tag: str) -> None:
    _on_host.extend([(storage, storage.cpu()) for storage in reversed(batch)])
    for storage in batch:
        storage.resize_(0)
    torch.cuda.empty_cache()
    try:
        while _on_host:
            _restore_last()
    except torch.OutOfMemoryError as error:
        raise OutOfMemory(f'there is no room to move the tensors into tag "{tag}"') from error


def _restore_last() -> None:
    storage, saved = _on_host[-1]
    if (table := table_of(storage)) is not None:
        table.remove(storage)
    if storage.nbytes() == 0:
        storage.resize_(saved.nbytes())
    storage.copy_(saved)
    _on_host.pop()
