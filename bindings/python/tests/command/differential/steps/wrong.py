"""Calls with wrong arguments, for which the driver returns a status.

Each has objects of its own, so that a call which is wrongly accepted spoils no later step.
"""

from .. import buffers
from ..arguments import Answer, Checksum, Named, New, Output, Struct
from ..callers import ByValue
from ..deck import step, step_for_each
from ..objects import (
    DEFAULT_STREAM,
    DESCRIPTOR,
    KIB,
    MIB,
    NO_ACCESS,
    NULL,
    ON_DEVICE,
    PAGE,
    READ,
    Buffer,
    access,
    handle_properties,
    location,
    pool_properties,
)
from ..program import NO_CONTEXT
from . import pools, sharing
from .queries import ATTRIBUTES, IN_A_LIST, ask_attribute, ask_attributes, ask_range

HUGE, LARGEST = Named("HUGE", 1 << 50), Named("LARGEST", 2**64 - 1)
NOWHERE, NO_DEVICE = Named("NOWHERE", 0x1000), Named("NO_DEVICE", 99)
STREAM = DEFAULT_STREAM
MADE = object()  # Stands for the place of a result.

# By name: the function and its arguments. One that is callable gets the program.
BAD_ARGUMENTS = {
    "allocate_nothing": ("cuMemAlloc_v2", MADE, 0),
    "allocate_huge": ("cuMemAlloc_v2", MADE, HUGE),
    "allocate_largest": ("cuMemAlloc_v2", MADE, LARGEST),
    "allocate_to_null": ("cuMemAlloc_v2", NULL, PAGE),
    "pitch_of_no_width": ("cuMemAllocPitch_v2", MADE, MADE, 0, 8, 4),
    "pitch_of_no_height": ("cuMemAllocPitch_v2", MADE, MADE, 8, 0, 4),
    "pitch_of_odd_element": ("cuMemAllocPitch_v2", MADE, MADE, 4096, 1024, 3),
    "pitch_huge": ("cuMemAllocPitch_v2", MADE, MADE, 1 << 20, 1 << 30, 4),
    "pitch_to_null": ("cuMemAllocPitch_v2", MADE, NULL, 4096, 1024, 4),
    "manage_nothing": ("cuMemAllocManaged", MADE, 0, 1),
    "manage_with_flags": ("cuMemAllocManaged", MADE, KIB, 8),
    "order_nothing": ("cuMemAllocAsync", MADE, 0, STREAM),
    "order_huge": ("cuMemAllocAsync", MADE, HUGE, STREAM),
    "order_to_null": ("cuMemAllocAsync", NULL, PAGE, STREAM),
    "order_from_null": ("cuMemAllocFromPoolAsync", MADE, PAGE, NULL, STREAM),
    "free_null": ("cuMemFree_v2", NULL),
    "free_nowhere": ("cuMemFree_v2", NOWHERE),
    "free_null_in_order": ("cuMemFreeAsync", NULL, STREAM),
    "free_nowhere_in_order": ("cuMemFreeAsync", NOWHERE, STREAM),
    "create_nothing": ("cuMemCreate", MADE, 0, handle_properties(0), 0),
    "create_ragged": ("cuMemCreate", MADE, PAGE + 4 * KIB, handle_properties(0), 0),
    "create_huge": ("cuMemCreate", MADE, HUGE, handle_properties(0), 0),
    "create_with_flags": ("cuMemCreate", MADE, PAGE, handle_properties(0), 1),
    "create_on_no_device": ("cuMemCreate", MADE, PAGE, handle_properties(NO_DEVICE), 0),
    "create_of_no_type": ("cuMemCreate", MADE, PAGE, Struct("iiii16x", 0, 0, ON_DEVICE, 0), 0),
    "create_for_windows": ("cuMemCreate", MADE, PAGE, handle_properties(0, export=2), 0),
    "create_with_null": ("cuMemCreate", MADE, PAGE, NULL, 0),
    "create_to_null": ("cuMemCreate", NULL, PAGE, handle_properties(0), 0),
    "release_null": ("cuMemRelease", NULL),
    "reserve_nothing": ("cuMemAddressReserve", MADE, 0, 0, 0, 0),
    "reserve_misaligned": ("cuMemAddressReserve", MADE, PAGE, 3 * PAGE, 0, 0),
    "retain_nowhere": ("cuMemRetainAllocationHandle", MADE, NOWHERE),
    "pool_on_no_device": ("cuMemPoolCreate", MADE, pool_properties(NO_DEVICE)),
    "pool_of_no_device": ("cuDeviceGetDefaultMemPool", MADE, NO_DEVICE),
    "destroy_default_pool": ("cuMemPoolDestroy", lambda p: p.default_pools[0]),
    "ask_pool_nonsense": ("cuMemPoolGetAttribute", lambda p: p.default_pools[0], 99, MADE),
    "set_used": ("cuMemPoolSetAttribute", lambda p: p.default_pools[0], 7, Struct("Q", 0)),
    "set_peak": ("cuMemPoolSetAttribute", lambda p: p.default_pools[0], 8, Struct("Q", 1)),
    "shut_out_owner": ("cuMemPoolSetAccess", lambda p: p.default_pools[0], access(0, NO_ACCESS), 1),
    "export_default_pool": (
        "cuMemPoolExportToShareableHandle",
        MADE,
        lambda p: p.default_pools[0],
        DESCRIPTOR,
        0,
    ),
    "share_nowhere": ("cuIpcGetMemHandle", Output(64), NOWHERE),
    "open_zeros": ("cuIpcOpenMemHandle_v2", MADE, Named("zeros", ByValue(64)), 1),
    "close_nowhere": ("cuIpcCloseMemHandle", NOWHERE),
    "size_of_no_device": ("cuDeviceTotalMem_v2", MADE, NO_DEVICE),
    "retain_no_device": ("cuDevicePrimaryCtxRetain", MADE, NO_DEVICE),
    "release_no_device": ("cuDevicePrimaryCtxRelease_v2", NO_DEVICE),
    "reset_no_device": ("cuDevicePrimaryCtxReset_v2", NO_DEVICE),
    "context_on_no_device": ("cuCtxCreate_v2", MADE, 0, NO_DEVICE),
    "destroy_null_context": ("cuCtxDestroy_v2", NULL),
    "be_own_peer": ("cuCtxEnablePeerAccess", lambda p: p.context, 0),
    "capture_legacy_stream": ("cuStreamBeginCapture_v2", Named("STREAM_LEGACY", 1), 0),
    "end_no_capture": ("cuStreamEndCapture", STREAM, MADE),
}


@step_for_each(BAD_ARGUMENTS)
def wrong(p, case):
    def argument(each):
        if each is MADE:
            return Answer(lambda value: "some" if value else "null")
        return each(p) if callable(each) else each

    p.call(*(argument(each) for each in case))


def free_twice(p, buffer):
    address = buffer + 0
    p.settle()
    p.destroy("cuMemFree_v2", buffer)
    p.call("cuMemFree_v2", address)
    p.call("cuMemGetAddressRange_v2", Output(8), Output(8), address)
    p.call("cuPointerGetAttribute", Output(8), ATTRIBUTES["MEMORY_TYPE"], address)


def try_to_end(p, buffer, *call, on=None):
    """If the call is accepted the memory may have gone, so nothing uses it again."""
    p.settle()
    if p.call(*call, on=on):
        buffer.value = None


def free_inside(p, buffer):
    try_to_end(p, buffer, "cuMemFree_v2", buffer + 256)
    try_to_end(p, buffer, "cuMemFreeAsync", buffer + 256, STREAM, on=STREAM)


def free_as_other_kind(p, buffer):
    for function in ("cuMemFreeHost", "cuMemHostUnregister", "cuIpcCloseMemHandle"):
        try_to_end(p, buffer, function, buffer)


def treat_as_mapping(p, buffer):
    p.settle()
    handle = Named(p.name("handle"))
    p.call("cuMemRetainAllocationHandle", New(handle), buffer)
    p.destroy("cuMemRelease", handle)
    p.call("cuMemGetAccess", Answer(), location(p.device), buffer)
    p.call("cuMemSetAccess", buffer, buffer.size, access(p.device), 1)
    try_to_end(p, buffer, "cuMemAddressFree", buffer, buffer.size)


def unmap_buffer(p, buffer):
    try_to_end(p, buffer, "cuMemUnmap", buffer, buffer.size)


def ask_wrongly(p, buffer):
    p.call("cuPointerGetAttribute", Answer(), 99, buffer)
    p.call("cuPointerGetAttribute", NULL, ATTRIBUTES["RANGE_SIZE"], buffer)
    p.call("cuPointerSetAttribute", Struct("Q", 1), ATTRIBUTES["RANGE_SIZE"], buffer)
    p.call("cuMemGetAddressRange_v2", NULL, NULL, buffer)


def export_wrongly(p, buffer):
    p.call("cuMemPoolExportPointer", Output(64), buffer)
    handle = sharing.get_ipc_handle(p, buffer)
    p.destroy("cuIpcCloseMemHandle", sharing.open_ipc_handle(p, handle, buffer))


def read_past_end(p, buffer):
    place = buffer.at(buffer.size - KIB)
    p.call("cuMemcpyAsync", Output(2 * KIB), place, 2 * KIB, STREAM, on=STREAM, waits=True)


MISUSES = {
    f"{misuse.__name__}:{kind}": (misuse, kind)
    for misuse, kinds in {
        free_twice: ["plain"],
        free_inside: ["plain", "pooled", "mapped"],
        free_as_other_kind: ["plain", "pooled", "mapped"],
        treat_as_mapping: ["plain"],
        unmap_buffer: ["plain"],
        ask_wrongly: ["plain", "pooled", "mapped"],
        export_wrongly: ["plain", "pooled", "mapped", "managed"],
        read_past_end: ["plain"],
    }.items()
    for kind in kinds
}


@step_for_each(MISUSES)
def misuse(p, case):
    function, kind = case
    with buffers.scratch(p, kind, p.pick([64 * KIB, 3 * MIB, 4 * MIB])) as buffer:
        function(p, buffer)
        buffers.check(p, buffer)


# By name: the call, from a reservation of 8 pages, a handle of 2 that is mapped at its start,
# and the device.
BAD_MAPPINGS = {
    "map_over": lambda at, handle, _: ("cuMemMap", at, 2 * PAGE, 0, handle, 0),
    "map_half_over": lambda at, handle, _: ("cuMemMap", at + PAGE, 2 * PAGE, 0, handle, 0),
    "map_part": lambda at, handle, _: ("cuMemMap", at + 4 * PAGE, PAGE, 0, handle, 0),
    "map_more": lambda at, handle, _: ("cuMemMap", at + 4 * PAGE, 3 * PAGE, 0, handle, 0),
    "map_offset": lambda at, handle, _: ("cuMemMap", at + 4 * PAGE, PAGE, PAGE, handle, 0),
    "map_nothing": lambda at, handle, _: ("cuMemMap", at + 4 * PAGE, 0, 0, handle, 0),
    "map_misaligned": lambda at, handle, _: ("cuMemMap", at + 9 * MIB, 2 * PAGE, 0, handle, 0),
    "map_with_flags": lambda at, handle, _: ("cuMemMap", at + 4 * PAGE, 2 * PAGE, 0, handle, 1),
    "map_at_null": lambda _, handle, __: ("cuMemMap", NULL, 2 * PAGE, 0, handle, 0),
    "unmap_part": lambda at, *_: ("cuMemUnmap", at, PAGE),
    "unmap_end": lambda at, *_: ("cuMemUnmap", at + PAGE, PAGE),
    "unmap_nothing": lambda at, *_: ("cuMemUnmap", at, 0),
    "unmap_gap": lambda at, *_: ("cuMemUnmap", at + 4 * PAGE, PAGE),
    "allow_part": lambda at, _, device: ("cuMemSetAccess", at, PAGE, access(device), 1),
    "allow_gap": lambda at, _, device: ("cuMemSetAccess", at, 3 * PAGE, access(device, READ), 1),
    "allow_no_device": lambda at, *_: ("cuMemSetAccess", at, 2 * PAGE, access(NO_DEVICE), 1),
    "allow_nonsense": lambda at, _, device: ("cuMemSetAccess", at, 2 * PAGE, access(device, 2), 1),
    "allow_nobody": lambda at, _, device: ("cuMemSetAccess", at, 2 * PAGE, access(device), 0),
    "ask_gap": lambda at, _, device: ("cuMemGetAccess", Answer(), location(device), at + 4 * PAGE),
    "retain_gap": lambda at, *_: ("cuMemRetainAllocationHandle", Output(8), at + 4 * PAGE),
    "free_mapped": lambda at, *_: ("cuMemAddressFree", at, 8 * PAGE),
    "free_part": lambda at, *_: ("cuMemAddressFree", at + 4 * PAGE, 4 * PAGE),
    "export": lambda _, handle, __: ("cuMemExportToShareableHandle", Output(8), handle, 1, 0),
    "describe_to_null": lambda _, h, __: ("cuMemGetAllocationPropertiesFromHandle", NULL, h),
}


@step_for_each(BAD_MAPPINGS)
def wrong_mapping(p, case):
    reservation, handle = buffers.reserve(p, 8 * PAGE), buffers.new_handle(p, 2 * PAGE)
    with p.only_if(p.call("cuMemMap", reservation, 2 * PAGE, 0, handle, 0)):
        p.call("cuMemSetAccess", reservation, 2 * PAGE, access(p.device), 1)
        p.call(*case(reservation, handle, p.device))
        p.call("cuMemGetAccess", Answer(), location(p.device), reservation)
        p.call("cuMemUnmap", reservation, 2 * PAGE)
    buffers.release(p, handle)
    p.destroy("cuMemAddressFree", reservation, 8 * PAGE)


@step(1)
def write_read_only(p):
    with buffers.scratch(p, "mapped", PAGE) as buffer:
        p.settle()
        with p.only_if(p.call("cuMemSetAccess", buffer, PAGE, access(p.device, READ), 1)):
            buffers.set_bytes(p, buffer.at(), KIB)
        p.call("cuMemcpyAsync", Checksum(KIB), buffer.at(), KIB, STREAM, on=STREAM, waits=True)


@step(1)
def ask_about_nowhere(p):
    nowhere = Buffer("NOWHERE", 1, 0)
    nowhere.value = NOWHERE.value
    ask_range(p, nowhere, 0)
    ask_attribute(p, nowhere, 0, ATTRIBUTES["MEMORY_TYPE"])
    for attribute in IN_A_LIST:
        ask_attributes(p, nowhere, 0, [attribute])


@step(2)
def call_with_no_context(p):
    size, device = p.pick([KIB, 4 * MIB]), p.device
    plain, pooled = (Buffer(p.name(kind), size, device, p.context) for kind in ("plain", "pooled"))
    old, handle = buffers.new_plain(p, size), Named(p.name("handle"))
    with p.using(context=NO_CONTEXT):
        p.call("cuMemAlloc_v2", New(plain), size)
        p.call("cuMemAllocAsync", New(pooled), size, STREAM)
        p.call("cuMemGetInfo_v2", Output(8), Output(8))
        p.call("cuMemCreate", New(handle), PAGE, handle_properties(device), 0)
        p.destroy("cuMemRelease", handle)
        threshold = pools.ATTRIBUTES["RELEASE_THRESHOLD"]
        p.call("cuMemPoolGetAttribute", p.default_pools[device], threshold, Answer())
        p.destroy("cuMemFree_v2", old)
    for buffer in (plain, pooled, old):
        p.destroy("cuMemFree_v2", buffer)
