"""Moves storages into a tag. Each keeps its identity, so every tensor and view of it follows."""

import bisect
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import torch

from . import _allocator, _scope, _segments
from ._out_of_memory import OutOfMemory

Storage: TypeAlias = torch.UntypedStorage

_BATCHES_IN_FOOTPRINT = 50  # So memory in use rises by about 2%, or else by one segment.

_lock = threading.RLock()
_on_host: list[tuple[Storage, Storage]] = []
"""Storages that have given up their device memory for the moment, each with its bytes."""


class Segments:
    """Finds PyTorch's segment around a storage."""

    def __init__(self) -> None:
        self._segments = sorted(_segments.snapshot(), key=lambda segment: segment["address"])
        self._starts = [segment["address"] for segment in self._segments]

    def around(self, storage: Storage) -> _segments.Segment | None:
        index = bisect.bisect_right(self._starts, storage.data_ptr()) - 1
        is_inside = (
            index >= 0
            and storage.data_ptr() < self._starts[index] + self._segments[index]["total_size"]
        )
        return self._segments[index] if is_inside else None

    def obstacle(self, storage: Storage) -> str | None:
        """Why the storage cannot be moved, if it cannot."""
        segment = self.around(storage)
        if segment is None or not storage.resizable():
            return "PyTorch does not own its memory"
        if _segments.is_in_private_pool(segment):
            return "it is in the pool of a graph, or in a MemPool"
        return None


def move(storages: Iterable[Storage], segments: Segments, device: int, tag: str) -> None:
    """It keeps to their order as far as it can. After a failure each is whole, wherever it is."""
    with _lock, torch.cuda.device(device):
        torch.cuda.synchronize()
        _allocator.empty_cache()
        try:
            for batch in _batches(storages, segments):
                _move_batch(batch, device, tag)
                _allocator.empty_cache()
        finally:
            bring_back_from_host()
            torch.cuda.synchronize()


def bring_back_from_host() -> None:
    """Gives device memory, outside any tag, to the storages that a failed move has left without."""
    with _lock:
        try:
            while _on_host:
                target = _scope.Target(_scope.Kind.NONE, _on_host[-1][0].device.index)
                with _scope.Scope(lambda target=target: target):  # type: ignore[misc]
                    _restore_last()
        except torch.OutOfMemoryError as error:
            raise OutOfMemory(
                f"{len(_on_host)} tensors are held in host memory, because the GPU memory that "
                "they had has been taken. Make room and call adopt again before you use them"
            ) from error


def _batches(storages: Iterable[Storage], segments: Segments) -> Iterator[list[Storage]]:
    """Each has whole segments, since only those can be given back."""
    limit = torch.cuda.memory_reserved() // _BATCHES_IN_FOOTPRINT
    batch: list[Storage] = []
    by_segment: defaultdict[int, list[Storage]] = defaultdict(list)
    for storage in storages:
        by_segment[id(segments.around(storage))].append(storage)
    for neighbours in by_segment.values():
        if batch and _size_of(batch + neighbours) > limit:
            yield batch
            batch = []
        batch += neighbours
    if batch:
        yield batch


def _size_of(storages: list[Storage]) -> int:
    return sum(storage.nbytes() for storage in storages)


def _move_batch(batch: list[Storage], device: int, tag: str) -> None:
    """On the device while there is ample room, and else through host memory."""
    with _scope.Scope(lambda: _scope.Target(_scope.Kind.REGION, device, tag)):
        has_room = _size_of(batch) <= torch.cuda.mem_get_info()[0] // 2
        while has_room and batch:
            try:
                _move_on_device(batch[0])
                del batch[0]
            except torch.OutOfMemoryError:  # There is a quota, or somebody else was quicker.
                has_room = False
        if batch:
            _move_through_host(batch, tag)


def _move_on_device(storage: Storage) -> None:
    # The old block may be another stream's, which must not get it back before the copy is done.
    alias = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    alias.record_stream(torch.cuda.current_stream())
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
    if storage.nbytes() == 0:
        storage.resize_(saved.nbytes())
    storage.copy_(saved)
    _on_host.pop()
