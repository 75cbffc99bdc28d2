"""What a pause would leave on the GPU, and why."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from ..._arena import Arena
from ..._sizes import format_size
from .._internals import _allocator, allocator, captures, imports, segments, tensors
from . import guards_to_prepare, later_tensors, moving
from .inventory import Inventory
from .owners import inventory_of

_NAMES_SHOWN = 3
_REASONS = {
    "tensors": "in no tag: adopt their owner, or make them in a region",
    "captured tensors": "a graph may use their addresses: adopt before you capture",
    "other tags": "not among the tags that were given",
    "PyTorch's cache": "free, but in segments that other tensors keep",
    "cuBLAS workspaces": "one for each thread and stream that has multiplied",
    "compiled graphs": "the pool of torch.compile's graphs: torch.compiler.reset() frees it",
    "graphs and MemPools": "capture with vmm.torch.graph",
    "context": "with libraries and other processes: pause(deep=True) gives back our own",
    "NCCL and context": "with other processes: destroy_process_group() frees NCCL's part",
}


class AuditRow(NamedTuple):
    kind: str
    size: int
    reason: str
    names: tuple[str, ...]
    """Of the tensors or tags, where they are known, largest first."""


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """Prints as a table."""

    rows: tuple[AuditRow, ...]
    """Largest first. A kind that has no bytes has no row."""

    def __repr__(self) -> str:
        total = sum(row.size for row in self.rows)
        lines = [f"A pause would leave {format_size(total)} on the GPU:"]
        for row in self.rows:
            lines.append(f"{format_size(row.size):>12}  {row.kind:<21}{row.reason}")
            if row.names:
                more = len(row.names) - _NAMES_SHOWN
                shown = ", ".join(row.names[:_NAMES_SHOWN])
                lines.append(f"{'':35}{shown}" + (f" and {more} more" if more > 0 else ""))
        return "\n".join(lines)


def audit(owners: list[Any], device: int, tags: Collection[str] | None) -> Audit:
    sizes: defaultdict[str, Counter[str]] = defaultdict(Counter)  # By kind, and then by name.
    known = _Tensors(owners, device, tags)
    untagged_bytes = 0
    for segment in segments.snapshot():
        if segment["device"] != device or segments.tag_of(segment) is not None:
            continue
        untagged_bytes += segment["total_size"]
        if not segments.is_in_private_pool(segment):
            for kind, name, size in known.left_in(segment):
                sizes[kind][name] += size
        elif captures.is_pool_of_compiler(segment["segment_pool_id"], device):
            sizes["compiled graphs"][""] += segment["total_size"]
        else:
            sizes["graphs and MemPools"][""] += segment["total_size"]

    arena = Arena.of_process(device)
    for tag in () if tags is None else set(arena.tags()).difference(tags):
        sizes["other tags"][tag] = arena.stats(tag).resident_bytes
    free, total = arena.device.memory_info()
    rest = total - free - untagged_bytes - arena.stats().resident_bytes
    sizes["NCCL and context" if imports.uses_nccl() else "context"][""] = rest

    rows = [
        AuditRow(kind, by_name.total(), _REASONS[kind], _largest_first(by_name))
        for kind, by_name in sizes.items()
        if by_name.total() > 0
    ]
    return Audit(tuple(sorted(rows, key=lambda row: -row.size)))


class _Tensors:
    """What is known of the blocks outside tags, by address."""

    def __init__(self, owners: list[Any], device: int, tags: Collection[str] | None) -> None:
        self._workspaces = set(_allocator.workspaces() if allocator.try_install() else ())
        self._moved_by_pause: set[int] = set()
        self._captured: set[int] = set()
        self._names: dict[int, str] = {}
        mover = moving.Mover()
        inventories = [Inventory(owners, with_modules=set(map(id, owners)))]
        for guard in guards_to_prepare(device, None):
            inventories.append(inventory_of(guard.tag))
            if tags is None or guard.tag in tags:
                movable = (
                    s for s in later_tensors(guard, inventories[-1]) if not mover.obstacle(s)
                )
                self._moved_by_pause.update(map(tensors.address_of, movable))
        for held in (held for inventory in inventories for held in inventory.tensors):
            for storage in held.storages:
                self._names.setdefault(tensors.address_of(storage), held.name)
                if captures.may_use(storage):
                    self._captured.add(tensors.address_of(storage))

    def left_in(self, segment: segments.Segment) -> list[tuple[str, str, int]]:
        """The kind, name and size of each part. PyTorch gives back a segment that is empty."""
        parts = [
            (self._kind_at(address), self._names.get(address, ""), size)
            for address, size, is_live in segments.blocks_of(segment)
            if is_live and address not in self._moved_by_pause
        ]
        if parts and not segment["is_expandable"]:
            parts.append(("PyTorch's cache", "", segment["total_size"] - sum(p[2] for p in parts)))
        return parts

    def _kind_at(self, address: int) -> str:
        if address in self._workspaces:
            return "cuBLAS workspaces"
        return "captured tensors" if address in self._captured else "tensors"


def _largest_first(by_name: Counter[str]) -> tuple[str, ...]:
    return tuple(name for name, size in by_name.most_common() if name and size)
