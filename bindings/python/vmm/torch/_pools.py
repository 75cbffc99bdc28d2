"""The pools of PyTorch's caching allocator that stand between tensors and tags.

A pool keeps the blocks of dead tensors, and would hand them out while they are unmapped. So a pause
retires a tag's pools: nothing is allocated from them again, their empty segments go back, and their
other dead blocks need no backup.
"""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._arena import Arena
from .._errors import InvalidState, Unavailable

if torch.__version__ < "2.11":  # Earlier ones route nested pools wrongly, or abort in ~MemPool.
    raise Unavailable(f"vmm needs PyTorch 2.11 or later, and this is {torch.__version__}")

PoolId = tuple[int, int]


class Pool:
    """A reference to a pool. Once it is gone, `empty_cache` frees the pool's empty segments.

    A `MemPool` object cannot serve: its destructor aborts if any pool is in use at the time.
    """

    def __init__(self, device: int, allocator: Any = None) -> None:
        with torch.cuda.device(device):
            maker = torch.cuda.MemPool(allocator and allocator.allocator())
        self.device = device
        self.id: PoolId = maker.id
        torch._C._cuda_beginAllocateCurrentThreadToPool(device, self.id)  # Takes the reference.
        torch._C._cuda_endAllocateToPool(device, self.id)
        self.release = weakref.finalize(self, torch._C._cuda_releasePool, device, self.id)
        self.release.atexit = False

    def route_this_thread(self) -> None:
        torch._C._cuda_beginAllocateCurrentThreadToPool(self.device, self.id)

    def route_all_threads(self) -> None:
        torch._C._cuda_beginAllocateToPool(self.device, self.id)

    def stop_routing(self) -> None:
        torch._C._cuda_endAllocateToPool(self.device, self.id)
        torch._C._cuda_releasePool(self.device, self.id)


@dataclass
class _Route:
    pool: Pool
    allocator: Any
    tag: str | None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.routes: list[_Route] = []  # The innermost is last, and PyTorch prefers it.
        self.warm: set[tuple[int, int]] = set()


_thread = _Thread()
_lock = threading.RLock()
_idle: defaultdict[tuple[int, str], list[Pool]] = defaultdict(list)  # A pool serves one route.
_retired: defaultdict[int, dict[PoolId, str]] = defaultdict(dict)
_shared: weakref.WeakValueDictionary[tuple[int, str, PoolId], Pool] = weakref.WeakValueDictionary()
_graphs: weakref.WeakKeyDictionary[Any, Pool] = weakref.WeakKeyDictionary()


def is_capturing(device: int) -> bool:
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


@contextlib.contextmanager
def region(device: int, tag: str, allocator: Any) -> Iterator[None]:
    """Takes this thread's tensors from a pool of `tag`. The caller tells the allocator the tag."""
    if is_capturing(device):
        with scratch(device, allocator):
            yield
        return
    with _lock:
        if _is_closed(device, tag):  # By a call that did not come through here.
            _retire_idle(device, [tag])
        idle = _idle[device, tag]
        route = _Route(idle.pop() if idle else Pool(device, allocator), allocator, tag)
    try:
        with _following(route):
            yield
    finally:
        with _lock:
            _idle[device, tag].append(route.pool)


@contextlib.contextmanager
def scratch(device: int, allocator: Any = None) -> Iterator[None]:
    """Takes this thread's tensors from a pool that is used only once."""
    pool = Pool(device, allocator)
    if is_capturing(device):
        pool.release.detach()  # The graph will use its blocks, for nobody knows how long.
    try:
        with _following(_Route(pool, allocator, None)):
            yield
    finally:
        pool.release()


@contextlib.contextmanager
def capture(
    graph: Any, tag: str, allocator: Any, pool: PoolId | None, stream: Any, mode: str
) -> Iterator[None]:
    """`torch.cuda.graph`, with a pool of `tag`. Graphs share one if they name the same `pool`."""
    device = capture_device(stream)
    if _is_closed(device, tag):
        raise InvalidState(f'tag "{tag}" is paused or frozen')
    with _lock:
        own = (pool and _shared.get((device, tag, pool))) or Pool(device, allocator)
        _shared[device, tag, own.id] = _shared[device, tag, pool or own.id] = _graphs[graph] = own
    with suspended():
        context = torch.cuda.graph(graph, pool=own.id, stream=stream, capture_error_mode=mode)
        with torch.cuda.stream(context.capture_stream):
            make_blas_workspaces(device)
        with context:
            yield


def capture_device(stream: Any) -> int:
    return int(torch.cuda.current_device() if stream is None else stream.device.index)


def make_blas_workspaces(device: int) -> None:
    """PyTorch makes them at a stream's first product, and they would be paused with that tag."""
    key = device, torch.cuda.current_stream(device).cuda_stream
    if key in _thread.warm or is_capturing(device):
        return
    with scratch(device), torch.cuda.device(device):
        torch.cuda.current_blas_handle()
        square = torch.empty(16, 16, dtype=torch.float16, device=torch.device("cuda", device))
        torch.addmm(square[0], square, square)  # With a bias, it goes through cuBLASLt.
    _thread.warm.add(key)


@contextlib.contextmanager
def suspended() -> Iterator[list[_Route]]:
    """Steps out of this thread's regions. `empty_cache` does little inside one."""
    routes, _thread.routes = _thread.routes, []
    for route in routes:
        route.pool.stop_routing()
    try:
        yield routes
    finally:
        _thread.routes = routes
        for route in routes:
            route.pool.route_this_thread()


def retire(device: int, tags: Collection[str] | None) -> None:
    """Leaves the tags with no cached block that can be handed out, or that would be backed up.

    That excludes the pools of graphs, and of regions that other threads are inside.
    """
    if is_capturing(device):
        raise InvalidState("memory cannot be given back while a graph is being captured")
    with suspended() as routes:
        with _lock:
            _retire_idle(device, tags)
            for route in routes:
                tag = route.tag
                if tag is not None and route.pool.device == device and _is_among(tag, tags):
                    _retired[device][route.pool.id] = tag
                    route.pool.release()
                    route.pool = Pool(device, route.allocator)
        torch.cuda.empty_cache()
    _skip_dead_blocks(device, tags)


def segments(device: int) -> list[dict[str, Any]]:
    return [s for s in torch.cuda.memory_snapshot(include_traces=False) if s["device"] == device]


@contextlib.contextmanager
def _following(route: _Route) -> Iterator[None]:
    route.pool.route_this_thread()
    _thread.routes.append(route)
    try:
        yield
    finally:
        _thread.routes.remove(route)
        route.pool.stop_routing()


def _is_among(tag: str, tags: Collection[str] | None) -> bool:
    return tags is None or tag in tags


def _is_closed(device: int, tag: str) -> bool:
    arena = Arena.of_process(device)
    return arena.is_paused(tag) or arena.is_frozen(tag)


def _retire_idle(device: int, tags: Collection[str] | None) -> None:
    for (where, tag), pools in _idle.items():
        while pools and where == device and _is_among(tag, tags):
            pool = pools.pop()
            _retired[device][pool.id] = tag
            pool.release()


def _skip_dead_blocks(device: int, tags: Collection[str] | None) -> None:
    with _lock:
        retired = dict(_retired[device])
    if not retired:
        return
    arena = Arena.of_process(device)
    emptied = set(retired)
    for segment in segments(device):
        emptied.discard(segment["segment_pool_id"])
        tag = retired.get(segment["segment_pool_id"])
        if tag is None or not _is_among(tag, tags) or _is_closed(device, tag):
            continue
        if segment["allocated_size"] == segment["total_size"]:
            continue
        address = segment["address"]
        owner = arena.find(address)
        for block in segment["blocks"]:
            if block["state"] != "active_allocated" and owner and owner.tag == tag:
                arena.mark(address, block["size"], "skip")
            address += block["size"]
    with _lock:
        for pool in emptied:
            _retired[device].pop(pool, None)
