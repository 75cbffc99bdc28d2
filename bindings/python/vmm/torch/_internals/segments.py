"""What PyTorch's allocator holds, and which of it is worth giving back.

A segment is one buffer of the arena, which PyTorch cuts into blocks. It frees an empty segment of a
pool only once the pool is retired, and that strands the free blocks of the pool's other segments
until their neighbours die. So a pool is retired only when the gain is worth that loss.
"""

import bisect
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..._arena import Arena
from . import _allocator, tensors

Segment = dict[str, Any]
PoolId = tuple[int, int]

_MEDIUM_SEGMENT = 20 << 20  # What PyTorch takes for a tensor of 1 to 10 MiB.

room_makers: dict[int, Callable[[int], int]] = {}
"""By device: `make_room` of the residency that it has."""


@dataclass
class _Pool:
    id: PoolId
    device: int
    tag: str
    is_large: bool
    is_retired: bool
    empty_bytes: int = 0
    """In segments that hold no tensor. Retiring gives these back."""
    free_bytes: int = 0
    """In the other segments. Retiring strands these."""


Policy = Callable[[_Pool, int], bool]
"""Whether to retire a pool that has empty segments, given what its tag has stranded so far."""


def if_cheap(pool: _Pool, stranded: int) -> bool:
    """For calls that may come in every cycle. A tag never wastes over a quarter of the gain."""
    allowance = max(pool.empty_bytes // 4, _MEDIUM_SEGMENT if pool.is_large else 0)
    return pool.free_bytes == 0 or stranded + pool.free_bytes <= allowance


def unless_wasteful(pool: _Pool, stranded: int) -> bool:
    """For `trim`. It stops once earlier calls have stranded more than this one would gain."""
    return pool.free_bytes == 0 or stranded <= pool.empty_bytes


def snapshot() -> list[Segment]:
    return list(torch.cuda.memory_snapshot(**_without_traces()))


@functools.cache
def _without_traces() -> dict[str, bool]:
    can_leave_out = "include_traces" in inspect.signature(torch.cuda.memory_snapshot).parameters
    return {"include_traces": False} if can_leave_out else {}


class SegmentIndex:
    """Finds the segment around a storage, among those that there are when it is made."""

    def __init__(self) -> None:
        self._segments = sorted(snapshot(), key=lambda segment: segment["address"])
        self._starts = [segment["address"] for segment in self._segments]

    def around(self, storage: torch.UntypedStorage) -> Segment | None:
        address = tensors.address_of(storage)
        index = bisect.bisect_right(self._starts, address) - 1
        is_inside = (
            index >= 0 and address < self._starts[index] + self._segments[index]["total_size"]
        )
        return self._segments[index] if is_inside else None


def allocated_bytes(device: int) -> int:
    """As `torch.cuda.memory_allocated`, which takes several times as long."""
    return int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"])


def is_snapshot_slow() -> bool:
    """With memory history on, PyTorch spends seconds on the stack trace of each block."""
    return bool(torch._C._cuda_isHistoryEnabled())


def blocks_of(segment: Segment) -> Iterator[tuple[int, int, bool]]:
    """The address and size of each block, and whether a tensor has it."""
    address = segment["address"]
    for block in segment["blocks"]:
        yield address, block["size"], block["state"] == "active_allocated"
        address += block["size"]


def tag_at(device: int, address: int) -> str | None:
    found = Arena.of_process(device).find(address)
    return found and found.tag


def tag_around(storage: torch.UntypedStorage) -> str | None:
    return tag_at(storage.device.index, tensors.address_of(storage))


def tag_of(segment: Segment) -> str | None:
    return tag_at(segment["device"], segment["address"])


def is_in_private_pool(segment: Segment) -> bool:
    """That of a graph or of a `MemPool`, rather than the default one or a tag's."""
    pool = tuple(segment["segment_pool_id"])
    return pool != (0, 0) and pool[1] < _allocator.FIRST_TAG_POOL


def unused_blocks() -> list[tuple[int, int]]:
    """The free blocks of tags' pools. Those of a graph's pool are its working memory."""
    if is_snapshot_slow():
        return []
    return [
        (address, size)
        for segment in _segments_of_tag_pools()
        if segment["allocated_size"] != segment["total_size"]
        for address, size, is_live in blocks_of(segment)
        if not is_live
    ]


def retire(policy: Policy, device: int | None = None, tags: Collection[str] | None = None) -> bool:
    """Returns whether `empty_cache` would now free any segment of the tags."""
    if _allocator.current_pools() is None or (policy is if_cheap and is_snapshot_slow()):
        return False
    pools = _measure_pools()
    stranded: defaultdict[tuple[int, str], int] = defaultdict(int)
    for pool in pools:
        stranded[pool.device, pool.tag] += pool.free_bytes if pool.is_retired else 0
    can_free = False
    for pool in pools:
        is_wanted = device in (None, pool.device) and (tags is None or pool.tag in tags)
        if not is_wanted or not pool.empty_bytes:
            continue
        if not pool.is_retired and policy(pool, stranded[pool.device, pool.tag]):
            _allocator.retire_pool(pool.id)
            pool.is_retired = True
            stranded[pool.device, pool.tag] += pool.free_bytes
        can_free |= pool.is_retired
    return can_free


def retire_if_cheap() -> bool:
    """Called by `torch.cuda.empty_cache`, and when an allocation runs out of memory."""
    return retire(if_cheap)


def retire_to_fit(device: int, size: int) -> bool:
    """The last resort for `size` bytes. It strands nothing for a request that still cannot fit."""
    if _allocator.current_pools() is None:
        return False
    pools = [pool for pool in _measure_pools() if pool.device == device and pool.empty_bytes]
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    shortfall = size - min(free, allowed - torch.cuda.memory_reserved(device))
    if shortfall > sum(pool.empty_bytes for pool in pools):
        return False
    is_shortfall_known = shortfall > 0  # If not, a quota or a margin is what refused.
    for pool in sorted(pools, key=lambda pool: pool.free_bytes / pool.empty_bytes):
        _allocator.retire_pool(pool.id)
        shortfall -= pool.empty_bytes
        if is_shortfall_known and shortfall <= -_MEDIUM_SEGMENT:  # Segments are rounded up.
            break
    return bool(pools)


def evict_to_fit(device: int, size: int) -> bool:
    """Called when a tensor outside the tags still has no room. Returns whether any was made."""
    make_room = room_makers.get(device)
    return make_room is not None and make_room(size + _MEDIUM_SEGMENT) > 0


def _segments_of_tag_pools() -> Iterator[Segment]:
    return (each for each in snapshot() if each["segment_pool_id"][1] >= _allocator.FIRST_TAG_POOL)


def _measure_pools() -> list[_Pool]:
    """Leaves out those whose segments a capture forbids to free."""
    is_held_back = dict(_allocator.current_pools() or ())
    pools: dict[PoolId, _Pool] = {}
    for segment in _segments_of_tag_pools():
        pool_id = segment["segment_pool_id"]
        if is_held_back.get(pool_id):
            continue
        if pool_id not in pools:
            pools[pool_id] = _Pool(
                pool_id,
                segment["device"],
                tag_of(segment) or "",
                is_large=segment["segment_type"] == "large",
                is_retired=pool_id not in is_held_back,
            )
        if segment["allocated_size"] == 0:
            pools[pool_id].empty_bytes += segment["total_size"]
        else:
            pools[pool_id].free_bytes += segment["total_size"] - segment["allocated_size"]
    return list(pools.values())
