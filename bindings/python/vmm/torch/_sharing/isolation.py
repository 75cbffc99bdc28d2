"""A receiver maps whole segments, so those must hold nothing but what is shared, now and later."""

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from ..._arena import Arena
from ..._errors import InvalidArgument, InvalidState
from .. import _contents, _entry, _pausing
from .._adoption import moving
from .._guards import tags
from .._internals import _allocator, segments, tensors

Names = dict[torch.UntypedStorage, str]
Range = tuple[int, int]


def check_whole_storages(shared: Mapping[str, torch.Tensor]) -> None:
    """A storage cannot be moved in part, so the tensors must show all of theirs."""
    views: defaultdict[torch.UntypedStorage, list[tuple[int, int]]] = defaultdict(list)
    names: Names = {}
    for name, tensor in shared.items():
        if tensor.numel() != 0:
            names.setdefault(tensor.untyped_storage(), name)
            views[tensor.untyped_storage()] += _dense_range_of(tensor)
    for storage, ranges in views.items():
        end = 0
        for offset, size in sorted(ranges):
            end = max(end, offset + size) if offset <= end else end
        if end < storage.nbytes():
            raise InvalidArgument(
                f"{names[storage]!r} is a part of a larger tensor, all of which a receiver could "
                f"map. Share that whole tensor too, or a clone of the part"
            )


def _dense_range_of(tensor: torch.Tensor) -> list[Range]:
    """Its offset and size in its storage. Empty if it skips elements."""
    elements = 1
    for step, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if step > elements and count > 1:
            return []
        elements += (count - 1) * step
    return [(tensor.storage_offset() * tensor.itemsize, elements * tensor.itemsize)]


def isolate(device: int, shared: Names, companions: list[torch.UntypedStorage]) -> None:
    """`companions` belong to the same module. They may stay beside storages that cannot move."""
    by_tag: defaultdict[str, Names] = defaultdict(dict)
    for storage, name in shared.items():
        by_tag[segments.tag_around(storage) or ""][storage] = name
    for tag, storages in by_tag.items():
        tags.guard_of(device, tag).before_use()
        tags.guard_of(device, tag).add(storages)
        _isolate_in_tag(device, tag, storages, companions)


def _isolate_in_tag(
    device: int, tag: str, shared: Names, companions: list[torch.UntypedStorage]
) -> None:
    allowed = sorted(map(_range_of, shared))
    allowed_if_need_be = sorted([*allowed, *map(_range_of, companions)])
    with moving.mover(device) as mover:
        crowded = []
        for segment, storages in _close_segments(shared):
            if _holds_only(segment, allowed):
                continue
            obstacles = {s: reason for s in storages if (reason := mover.obstacle(s))}
            if not obstacles:
                crowded += storages
            elif not _holds_only(segment, allowed_if_need_be):
                storage, reason = obstacles.popitem()
                raise InvalidState(
                    f"{shared[storage]!r} lies beside tensors that are not shared, and cannot be "
                    f"moved away from them: {reason}. Share it earlier, or share those too"
                )
        if crowded:
            with _writable(device, tag):
                _move_to_new_segments(mover, crowded, device, tag)
    gaps: list[Range] = []
    for segment, _ in _close_segments(shared):
        allowed = sorted(map(_range_of, (*shared, *companions)))
        if not _holds_only(segment, allowed):
            raise InvalidState(f'another thread made a tensor in tag "{tag}" while it was shared')
        gaps += _gaps_in(segment, allowed)
    _clear(device, tag, gaps)


def _move_to_new_segments(
    mover: moving.Mover, storages: list[torch.UntypedStorage], device: int, tag: str
) -> None:
    _allocator.retire_pools_of_tag(device, tag)
    keeps_contents = _contents.was_made_to_discard(device, tag)
    try:
        mover.move(
            storages, _entry.enter_tag(device, tag, {})._replace(keeps_contents=keeps_contents)
        )
    finally:
        tags.guard_of(device, tag).add(s for s in storages if segments.tag_around(s) == tag)
    _pausing.trim(device, [tag])


def _close_segments(shared: Names) -> list[tuple[segments.Segment, list[torch.UntypedStorage]]]:
    """Lists PyTorch's segments around the storages, once those can get no further tensor."""
    for _ in range(2):  # The second listing has what was made before the pools were retired.
        index = segments.SegmentIndex()
        found: dict[int, tuple[segments.Segment, list[torch.UntypedStorage]]] = {}
        for storage in shared:
            if (segment := index.around(storage)) is not None:
                found.setdefault(segment["address"], (segment, []))[1].append(storage)
        for pool in {segment["segment_pool_id"] for segment, _ in found.values()}:
            _allocator.retire_pool(pool)
    return list(found.values())


def _holds_only(segment: segments.Segment, allowed: list[Range]) -> bool:
    """The free blocks of a graph's pool are its working memory."""

    def has_allowed(address: int, size: int) -> bool:
        index = bisect.bisect_left(allowed, (address, 0))
        return index < len(allowed) and allowed[index][0] < address + size

    return not segments.is_in_private_pool(segment) and all(
        has_allowed(address, size)
        for address, size, is_live in segments.blocks_of(segment)
        if is_live
    )


def _gaps_in(segment: segments.Segment, allowed: list[Range]) -> Iterator[Range]:
    """Free blocks, and the ends of blocks that are larger than their storages."""
    sizes = dict(allowed)
    for address, size, is_live in segments.blocks_of(segment):
        used = sizes.get(address, size) if is_live else 0
        if used < size:
            yield address + used, size - used


def _clear(device: int, tag: str, gaps: list[Range]) -> None:
    """They may still hold the bytes of tensors that have died."""
    torch.cuda.synchronize(device)
    views = [
        tensors.empty_tensor(torch.uint8, device).set_(tensors.storage_on(None, *gap, device))
        for gap in gaps
    ]
    if dirty := [view for view in views if view.cpu().count_nonzero()]:
        with _writable(device, tag):
            for view in dirty:
                view.copy_(torch.zeros_like(view, device="cpu"))


@contextlib.contextmanager
def _writable(device: int, tag: str) -> Iterator[None]:
    arena = Arena.of_process(device)
    if not arena.is_frozen(tag):
        yield
        return
    arena.unfreeze(tag)
    try:
        yield
    finally:
        arena.freeze(tag)


def _range_of(storage: torch.UntypedStorage) -> Range:
    return tensors.address_of(storage), storage.nbytes()
