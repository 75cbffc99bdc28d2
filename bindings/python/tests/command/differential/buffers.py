"""Makes, fills, reads and frees buffers of every kind, for the steps."""

import contextlib
import ctypes
import mmap

from .arguments import Answer, Checksum, Named, New
from .objects import (
    DEFAULT_STREAM,
    HOST_KINDS,
    KIB,
    MIB,
    ORDERED_KINDS,
    PAGE,
    Buffer,
    Handle,
    Memory,
    access,
    handle_properties,
)

MAX_BUFFERS = 24


def any_size(p):
    """Around the sizes at which allocators change their ways."""
    size = p.random.choice([1, 256, 4 * KIB, 64 * KIB, MIB, MIB, PAGE, PAGE, 3 * MIB, 4 * MIB])
    return max(1, size + p.random.choice([0, 0, -1, 1, p.random.randrange(size)]))


def any_range(p, buffer, most=256 * KIB):
    size = p.random.randint(1, min(buffer.size, most))
    last = buffer.size - size
    return p.random.choice([0, last, p.random.randint(0, last)]), size


def new_plain(p, size):
    buffer = Buffer(p.name("plain"), size, p.device, p.context)
    p.call("cuMemAlloc_v2", New(buffer, 256), size)
    return buffer


def new_pitched(p, size):
    width = p.random.choice([1, 500, 512, 513, 4000])
    height = max(1, size // (width + 512))
    buffer = Buffer(p.name("pitched"), width * height, p.device, p.context)
    element = p.random.choice([4, 8, 16])
    p.call("cuMemAllocPitch_v2", New(buffer, 256), Answer(), width, height, element)
    return buffer


def new_managed(p, size):
    buffer = Buffer(p.name("managed"), min(size, 64 * KIB), p.device, p.context)
    p.call("cuMemAllocManaged", New(buffer, 256), buffer.size, 1)
    return buffer


def new_pinned(p, size):
    buffer = Buffer(p.name("pinned"), min(size, MIB), p.device, p.context)
    p.call("cuMemHostAlloc", New(buffer, 256), buffer.size, p.random.choice([0, 1, 2, 3]))
    return buffer


def new_registered(p, size):
    size = -(-min(size, MIB) // mmap.PAGESIZE) * mmap.PAGESIZE
    buffer = Buffer(p.name("registered"), size, p.device, p.context)
    p.host_pages.append(pages := mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    address = Named(buffer.name, ctypes.addressof(ctypes.c_char.from_buffer(pages)))
    if p.call("cuMemHostRegister_v2", address, size, 3):
        buffer.value = address.value
    return buffer


def new_pooled(p, size, pool=None, stream=None):
    stream = stream or p.any_stream()
    buffer = Buffer(p.name("pooled"), size, p.device, pool=pool or p.current_pools[p.device])
    if pool:
        p.call("cuMemAllocFromPoolAsync", New(buffer, 256), size, pool, stream, on=stream)
    else:
        p.call("cuMemAllocAsync", New(buffer, 256), size, stream, on=stream)
    return buffer


def new_handle(p, size, **properties):
    handle = Handle(p.name("handle"), Memory(-(-size // PAGE) * PAGE, p.device))
    p.call(
        "cuMemCreate", New(handle), handle.memory.size, handle_properties(p.device, **properties), 0
    )
    return handle


def reserve(p, size):
    buffer = Buffer(p.name("mapped"), size, p.device)
    p.call("cuMemAddressReserve", New(buffer, PAGE), size, p.random.choice([0, PAGE]), 0, 0)
    return buffer


def pieces_of(buffer):
    offset = 0
    for handle in buffer.handles:
        yield offset, handle
        offset += handle.memory.size


def map_handles(p, handles):
    """Side by side in a new reservation. Memory that was mapped before keeps its bytes."""
    buffer = reserve(p, sum(handle.memory.size for handle in handles))
    buffer.handles = handles
    are_mapped = [
        p.call("cuMemMap", buffer + offset, handle.memory.size, 0, handle, 0)
        for offset, handle in pieces_of(buffer)
    ]
    with p.only_if(all(are_mapped)):
        is_usable = p.call("cuMemSetAccess", buffer, buffer.size, access(p.device), 1)
    with p.only_if(is_usable):
        for offset, handle in pieces_of(buffer):
            if not handle.memory.was_mapped:
                handle.memory.was_mapped = True
                handle.memory.is_filled = set_bytes(p, buffer + offset, handle.memory.size)
    buffer.is_filled = is_usable and all(handle.memory.is_filled for handle in handles)
    return buffer


def release(p, handle):
    """The handle keeps its value, by which `cuMemRetainAllocationHandle` is described."""
    p.call("cuMemRelease", handle)


def new_mapped(p, size):
    buffer = map_handles(p, [handle := new_handle(p, size)])
    release(p, handle)
    return buffer


MAKERS = {
    "plain": new_plain,
    "pitched": new_pitched,
    "managed": new_managed,
    "pinned": new_pinned,
    "registered": new_registered,
    "pooled": new_pooled,
    "mapped": new_mapped,
}


def set_bytes(p, address, size, stream=None):
    stream = stream or (p.context.streams or [DEFAULT_STREAM])[-1]
    return p.call("cuMemsetD8Async", address, p.random.randrange(256), size, stream, on=stream)


def fill(p, buffer, stream=None):
    if buffer.kind != "mapped":
        buffer.is_filled = set_bytes(p, buffer, buffer.size, stream)
    return buffer


def read(p, address, size, stream=DEFAULT_STREAM):
    p.call("cuMemcpyAsync", Checksum(size), address, size, stream, on=stream, waits=True)


def check(p, buffer):
    """Reads all of it."""
    if buffer.kind in HOST_KINDS:
        p.settle()
    with p.using(context=home_of(p, buffer)):
        read(p, buffer.at(), buffer.size)


def home_of(p, buffer):
    """A context in which work can use the buffer."""
    if buffer.context is not None:
        return buffer.context
    return p.context if p.device == buffer.device else p.primaries[buffer.device]


def local_buffers(p):
    return [buffer for buffer in p.buffers if home_of(p, buffer) is p.context]


def destroy_graphs(p, is_doomed):
    for graph in [graph for graph in p.graphs if is_doomed(graph)]:
        p.graphs.remove(graph)
        p.settle()
        p.destroy("cuGraphExecDestroy", graph)


def forget(p, buffer):
    destroy_graphs(p, lambda graph: buffer in graph.buffers)
    if buffer in p.buffers:
        p.buffers.remove(buffer)


def unmap(p, buffer):
    p.settle()
    if p.random.random() < 0.5:
        p.call("cuMemUnmap", buffer, buffer.size)
    else:
        for offset, handle in pieces_of(buffer):
            p.call("cuMemUnmap", buffer + offset, handle.memory.size)


def chance_of_ordered_free(p, buffer):
    if buffer.pool is not None:
        return 0.2 if buffer.pool in p.uncounted_pools else 1
    return {"graphed": 0.5, "plain": 0.1}.get(buffer.kind, 0)


def free(p, buffer):
    forget(p, buffer)
    if buffer.kind == "mapped":
        unmap(p, buffer)
        p.destroy("cuMemAddressFree", buffer, buffer.size)
    elif buffer.kind in HOST_KINDS:
        p.settle()
        p.destroy("cuMemFreeHost" if buffer.kind == "pinned" else "cuMemHostUnregister", buffer)
    elif p.random.random() < chance_of_ordered_free(p, buffer):
        with p.using(context=home_of(p, buffer)):
            stream = p.any_stream()
            p.destroy("cuMemFreeAsync", buffer, stream, on=stream)
    else:
        if buffer.kind in ORDERED_KINDS or buffer.context is not p.context:
            p.settle()
        p.destroy("cuMemFree_v2", buffer)


def keep(p, buffer):
    """Leaves it to later steps."""
    p.buffers.append(buffer)
    if len(p.buffers) > MAX_BUFFERS:
        check(p, oldest := p.pick(p.buffers[:8]))
        free(p, oldest)


@contextlib.contextmanager
def scratch(p, kind, size=4 * MIB):
    """A filled buffer that no other step knows."""
    buffer = fill(p, MAKERS[kind](p, size))
    yield buffer
    free(p, buffer)


def new_crowd(p):
    """An allocator may treat the first small buffers in another way than those after these."""
    return [new_plain(p, size) for size in [MIB] * 16 + [256 * KIB] * 4 + [KIB]]


@contextlib.contextmanager
def crowded(p):
    crowd = new_crowd(p)
    yield
    for buffer in crowd:
        p.destroy("cuMemFree_v2", buffer)


def new_stream(p, flags=1):
    p.call("cuStreamCreate", New(stream := Named(p.name("stream"))), flags)
    return stream


def destroy_stream(p, stream):
    p.settle()
    p.destroy("cuStreamDestroy_v2", stream)
