"""Memory that a second process uses too. It has a context on the first device."""

import os

from .. import buffers
from ..arguments import Answer, Bytes, Named, New, Output, inside
from ..callers import ByValue, Descriptor
from ..deck import step, step_for_each
from ..objects import DESCRIPTOR, KIB, MIB, PAGE, Buffer, Handle, Pool
from . import pools
from .mappings import ask_properties
from .queries import ATTRIBUTES, ask_attribute, ask_range


def get_ipc_handle(p, address):
    p.call("cuIpcGetMemHandle", handle := Output(64), address)
    return Named("ipc_handle", handle.data and ByValue(handle.data))


def open_ipc_handle(p, handle, original):
    buffer = Buffer(p.name("opened"), original.size, p.device, p.context)
    p.call("cuIpcOpenMemHandle_v2", New(buffer), handle, 1)
    buffer.is_filled = original.is_filled
    return buffer


def export(p, function, target):
    is_exported = p.call(function, number := Answer(lambda _: "some"), target, DESCRIPTOR, 0)
    return Named("descriptor", Descriptor(number.value) if is_exported else None)


def close(descriptor):
    if descriptor.value is not None:
        os.close(descriptor.value)


def exchange(p, *sides):
    """A side is a buffer with the means to reach it. Each reads what the last has written."""
    p.invite_sleep()
    for buffer, reach in sides * 2:
        size = min(buffer.size, 4 * KIB)
        with reach():
            buffers.read(p, buffer.at(buffer.size - size), size)
            buffers.set_bytes(p, buffer.at(buffer.size - size), size)
    p.settle()


def share_plain(p, owner, user, size):
    with owner():
        original = buffers.fill(p, buffers.new_plain(p, size))
        handle = get_ipc_handle(p, original)
    with user():
        opened = open_ipc_handle(p, handle, original)
        ask_range(p, opened, size - 1)
        for name in ("MEMORY_TYPE", "DEVICE_ORDINAL", "RANGE_START_ADDR", "CONTEXT"):
            ask_attribute(p, opened, 0, ATTRIBUTES[name])
        with p.only_if(p.call("cuIpcOpenMemHandle_v2", Answer(inside(opened)), handle, 1)):
            p.call("cuIpcCloseMemHandle", opened)
    exchange(p, (opened, user), (original, owner))
    with user():
        p.destroy("cuIpcCloseMemHandle", opened)
    with owner():
        p.destroy("cuMemFree_v2", original)


def here(p):
    return lambda caller=p.caller: p.using(caller, p.primaries[0])


SIZES = {"small": 64 * KIB, "large": 3 * MIB}


@step_for_each(SIZES)
def lend(p, case):
    share_plain(p, here(p), p.in_second_process, case)


@step_for_each(SIZES)
def borrow(p, case):
    share_plain(p, p.in_second_process, here(p), case)


@step(1)
def lend_one_of_many(p):
    with here(p)(), buffers.crowded(p):
        share_plain(p, here(p), p.in_second_process, 512 * KIB)


@step(1)
def export_large_handle(p):
    handle = buffers.new_handle(p, 258 * MIB, export=DESCRIPTOR)
    close(export(p, "cuMemExportToShareableHandle", handle))
    buffers.release(p, handle)


@step(2)
def lend_old_buffer(p):
    """It has been through sleeps, and goes on being used."""
    plain = (each for each in p.buffers if each.kind == "plain" and each.size >= PAGE)
    if original := p.pick(each for each in plain if each.context is p.primaries[0]):
        reach = here(p)
        with reach():
            handle = get_ipc_handle(p, original)
        with p.in_second_process():
            opened = open_ipc_handle(p, handle, original)
        exchange(p, (opened, p.in_second_process), (original, reach))
        with p.in_second_process():
            p.destroy("cuIpcCloseMemHandle", opened)


@step_for_each({"second_process": True, "same_process": False})
def export_handle(p, case):
    owner = here(p)
    user = p.in_second_process if case else owner
    with owner():
        handle = buffers.new_handle(p, 2 * PAGE, export=DESCRIPTOR)
        original = buffers.map_handles(p, [handle])
        descriptor = export(p, "cuMemExportToShareableHandle", handle)
        buffers.release(p, handle)
    with user():
        imported = Handle(p.name("imported"), handle.memory)
        p.call("cuMemImportFromShareableHandle", New(imported), descriptor, DESCRIPTOR)
        close(descriptor)
        ask_properties(p, imported)
        alias = buffers.map_handles(p, [imported])
        buffers.release(p, imported)
    exchange(p, (alias, user), (original, owner))
    with owner():
        buffers.free(p, original)
    with user():
        buffers.read(p, alias.at(alias.size - KIB), KIB)
        buffers.free(p, alias)


@step(1)
def export_pool(p):
    owner = here(p)
    with owner():
        pool = pools.new_pool(p, export=DESCRIPTOR)
        descriptor = export(p, "cuMemPoolExportToShareableHandle", pool)
        original = buffers.fill(p, buffers.new_pooled(p, buffers.any_size(p), pool))
    with p.in_second_process():
        imported = Pool(p.name("imported_pool"), 0)
        p.call("cuMemPoolImportFromShareableHandle", New(imported), descriptor, DESCRIPTOR, 0)
        close(descriptor)
    with owner():
        p.call("cuMemPoolExportPointer", data := Output(64), original)
    with p.in_second_process():
        alias = Buffer(p.name("imported"), original.size, 0)
        p.call("cuMemPoolImportPointer", New(alias), imported, Bytes("export_data", data.data))
        alias.is_filled = original.is_filled
    exchange(p, (alias, p.in_second_process), (original, owner))
    with p.in_second_process():
        p.destroy("cuMemFree_v2", alias)
        p.destroy("cuMemPoolDestroy", imported)
    with owner():
        buffers.free(p, original)
        p.destroy("cuMemPoolDestroy", pool)
