"""Virtual memory management."""

from .. import buffers
from ..arguments import Answer, Fields, New, one_of
from ..deck import step, step_for_each
from ..objects import (
    DESCRIPTOR,
    KIB,
    NO_ACCESS,
    NOT_EXPORTABLE,
    ON_HOST_NUMA,
    PAGE,
    READ,
    Handle,
    Memory,
    access,
    handle_properties,
    location,
)
from .queries import ATTRIBUTES, any_offset, ask_attribute, ask_range

MAX_HANDLES = 6


def mapped_buffers(p):
    return [buffer for buffer in buffers.local_buffers(p) if buffer.kind == "mapped"]


def keep_handle(p, handle):
    p.handles.append(handle)
    if len(p.handles) > MAX_HANDLES:
        release_handle(p)


def ask_properties(p, handle):
    p.call("cuMemGetAllocationPropertiesFromHandle", Fields("iiiiQBBH4x"), handle)


@step(10)
def create_handle(p):
    size, export = PAGE * p.random.randint(1, 3), p.pick([NOT_EXPORTABLE, DESCRIPTOR])
    keep_handle(p, buffers.new_handle(p, size, export=export))


@step(5)
def release_handle(p):
    if handle := p.pick(p.handles):
        p.handles.remove(handle)
        buffers.release(p, handle)


@step(10)
def map_handles(p):
    """They may be mapped elsewhere too."""
    local = {each.memory: each for each in p.handles if each.memory.device == p.device}
    if handles := p.random.sample(list(local.values()), min(len(local), p.random.randint(1, 2))):
        buffers.keep(p, buffers.map_handles(p, handles))


@step(4)
def retain_handle(p):
    if buffer := p.pick(mapped_buffers(p)):
        offset, mapped = p.pick(buffers.pieces_of(buffer))
        handle = Handle(p.name("handle"), mapped.memory)
        address = buffer + (offset + p.pick([0, mapped.memory.size - 1]))
        is_retained = p.call("cuMemRetainAllocationHandle", New(handle), address)
        p.observe("retained_handle", one_of(mapped)(handle.value) if is_retained else None)
        keep_handle(p, handle)


@step(3)
def ask_about_handle(p):
    if handle := p.pick(p.handles):
        ask_properties(p, handle)
    p.call("cuMemGetAllocationGranularity", Answer(), handle_properties(p.device), p.pick([0, 1]))


@step(4)
def restrict_access(p):
    if buffer := p.pick(mapped_buffers(p)):
        p.settle()
        rights = p.pick([READ, NO_ACCESS])
        p.call("cuMemSetAccess", buffer, buffer.size, access(p.device, rights), 1)
        p.invite_sleep()
        p.call("cuMemGetAccess", Answer(), location(p.device), buffer + any_offset(p, buffer))
        ask_attribute(p, buffer, 0, ATTRIBUTES["ACCESS_FLAGS"])
        if rights is READ:
            buffers.check(p, buffer)
        p.call("cuMemSetAccess", buffer, buffer.size, access(p.device), 1)
        buffers.check(p, buffer)


@step(2)
def map_again(p):
    """One address holds first one handle, then nothing, then another handle."""
    handles = [buffers.new_handle(p, PAGE) for _ in range(2)]
    first, second = (buffers.map_handles(p, [handle]) for handle in handles)
    buffers.unmap(p, first)
    ask_range(p, first, 0)
    for name in ("MAPPED", "MEMORY_TYPE", "RANGE_START_ADDR", "RANGE_SIZE"):
        ask_attribute(p, first, KIB, ATTRIBUTES[name])
    with p.only_if(p.call("cuMemMap", first, PAGE, 0, handles[1], 0)):
        p.call("cuMemGetAccess", Answer(), location(p.device), first)
        with p.only_if(p.call("cuMemSetAccess", first, PAGE, access(p.device), 1)):
            buffers.check(p, first)
    for buffer, handle in zip((first, second), handles, strict=True):
        buffers.release(p, handle)
        buffers.free(p, buffer)


@step_for_each({"compressed": {"compression": 1}, "rdma": {"rdma": 1}, "host": {}})
def map_special_memory(p, case):
    handle = Handle(p.name("handle"), Memory(PAGE, p.device))
    properties = (
        handle_properties(p.device, **case) if case else handle_properties(0, kind=ON_HOST_NUMA)
    )
    p.call("cuMemCreate", New(handle), PAGE, properties, 0)
    ask_properties(p, handle)
    buffer = buffers.map_handles(p, [handle])
    for name in ("MEMORY_TYPE", "IS_GPU_DIRECT_RDMA_CAPABLE"):
        ask_attribute(p, buffer, 0, ATTRIBUTES[name])
    p.settle()
    buffers.check(p, buffer)
    buffers.release(p, handle)
    buffers.free(p, buffer)
