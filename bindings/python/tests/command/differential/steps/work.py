"""Fills, copies, kernels and streams."""

import ctypes

from .. import buffers
from ..arguments import Answer, Bytes, Checksum, Named, New, Struct, one_of
from ..deck import step
from ..objects import DEFAULT_STREAM, HOST_KINDS, KIB, NULL

USLEEP = Named("usleep", ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value)

# Inverts one byte in each block of the grid.
KERNEL = b"""
.version 7.0
.target sm_52
.address_size 64
.visible .entry invert(.param .u64 bytes) {
  .reg .b16 %byte;
  .reg .b32 %block;
  .reg .b64 %address, %offset;
  ld.param.u64 %address, [bytes];
  mov.u32 %block, %ctaid.x;
  cvt.u64.u32 %offset, %block;
  add.u64 %address, %address, %offset;
  ld.u8 %byte, [%address];
  not.b16 %byte, %byte;
  st.u8 [%address], %byte;
  ret;
}
\0"""


def device_buffers(p):
    return [each for each in buffers.local_buffers(p) if each.kind not in HOST_KINDS]


def queue_fill(p, stream):
    """Returns the buffers that it uses, as does the next."""
    if not (buffer := p.pick(device_buffers(p))):
        return []
    offset, size = buffers.any_range(p, buffer)
    buffers.set_bytes(p, buffer.at(offset), size, stream)
    return [buffer]


def queue_copy(p, stream):
    first = p.pick(device_buffers(p))
    second = first and p.pick(b for b in buffers.local_buffers(p) if not b.overlaps(first))
    if not second:
        return []
    source, target = p.random.sample([first, second], 2)
    offset, size = buffers.any_range(p, source, min(target.size, 4096 * KIB))
    place = target.at(p.random.randint(0, target.size - size))
    p.call("cuMemcpyAsync", place, source.at(offset), size, stream, on=stream)
    return [source, target]


@step(16)
def fill(p):
    queue_fill(p, p.any_stream())


@step(16)
def copy(p):
    queue_copy(p, p.any_stream())


@step(12)
def write(p):
    if buffer := p.pick(device_buffers(p)):
        offset, size = buffers.any_range(p, buffer)
        data, stream = Bytes("random", p.random.randbytes(size)), p.any_stream()
        p.call("cuMemcpyAsync", buffer.at(offset), data, size, stream, on=stream, waits=True)


@step(24)
def read(p):
    if buffer := p.pick(p.buffers):
        buffers.check(p, buffer)


@step(4)
def use_blocking_calls(p):
    with buffers.scratch(p, p.random.choice(["plain", "pooled", "mapped"]), 64 * KIB) as buffer:
        stream, data = DEFAULT_STREAM, Bytes("random", p.random.randbytes(KIB))
        p.call("cuMemsetD32_v2", buffer.at(4 * KIB), p.random.getrandbits(32), 64, on=stream)
        p.call("cuMemsetD2D8_v2", buffer.at(8 * KIB), 512, 7, 100, 5, on=stream)
        p.call("cuMemcpyHtoD_v2", buffer.at(), data, KIB, on=stream)
        p.call("cuMemcpyDtoD_v2", buffer.at(32 * KIB), buffer.at(), 16 * KIB, on=stream)
        p.call("cuMemcpyDtoH_v2", Checksum(64 * KIB), buffer.at(), 64 * KIB, on=stream)


@step(8)
def copy_between_contexts(p):
    """Also between devices that have no access to each other."""
    plain = [each for each in p.buffers if each.kind in ("plain", "pitched")]
    source = p.pick(plain)
    if target := source and p.pick(each for each in plain if each.context is not source.context):
        size, stream = min(source.size, target.size), p.any_stream()
        if p.random.random() < 0.5:
            p.call("cuMemcpyAsync", target.at(), source.at(), size, stream, on=stream)
        else:
            places = target.at(), target.context, source.at(), source.context
            p.call("cuMemcpyPeerAsync", *places, size, stream, on=stream)
        buffers.check(p, target)


@step(8)
def delay(p):
    """So that the next steps, and any sleep, meet work that has not finished."""
    stream = p.any_stream()
    p.call("cuLaunchHostFunc", stream, USLEEP, p.random.choice([500, 3000]), on=stream)


@step(2)
def run_kernel(p):
    """Twice, so that later steps read the same bytes from a driver that runs no kernels."""
    if not (buffer := p.pick(device_buffers(p))):
        return
    module, kernel = Named(p.name("module")), Named(p.name("kernel"))
    p.call("cuModuleLoadData", New(module), Bytes("ptx", KERNEL))
    p.call("cuModuleGetFunction", New(kernel), module, Bytes("invert", b"invert\0"))
    offset, size = buffers.any_range(p, buffer, 4 * KIB)
    for _ in range(2):
        stream, parameters = p.any_stream(), Struct("Q", Struct("Q", buffer.at(offset)))
        grid = size, 1, 1, 1, 1, 1
        with p.only_if(
            p.call("cuLaunchKernel", kernel, *grid, 0, stream, parameters, NULL, on=stream)
        ):
            buffers.read(p, buffer.at(offset), size)
    p.settle()
    p.destroy("cuModuleUnload", module)


@step(8)
def renew_stream(p):
    streams = p.context.streams
    streams.append(buffers.new_stream(p, p.random.randrange(2)))
    if len(streams) > 3:
        buffers.destroy_stream(p, streams.pop(p.random.randrange(3)))


@step(6)
def synchronize(p):
    stream, event = p.any_stream(), Named(p.name("event"))
    p.call("cuEventCreate", New(event), 0)
    p.call("cuEventRecord", event, stream, on=stream)
    waits = [("cuEventSynchronize", event), ("cuStreamSynchronize", stream), ("cuCtxSynchronize",)]
    with p.only_if(p.call(*p.random.choice(waits))):
        p.call("cuEventQuery", event)
    p.destroy("cuEventDestroy_v2", event)
    p.call("cuStreamGetCtx", stream, Answer(one_of(*p.contexts)))
