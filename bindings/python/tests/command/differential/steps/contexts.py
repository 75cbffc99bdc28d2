"""Contexts, threads and devices."""

from .. import buffers
from ..arguments import Answer, New, Struct, one_of
from ..deck import step
from ..objects import DEFAULT_STREAM, KIB, MIB, PAGE, Context, access, location
from . import pools
from .queries import ATTRIBUTES, ask_attribute


def ask_state(p, device):
    p.call("cuDevicePrimaryCtxGetState", device, Answer(), Answer())


def prepare_end(p, context):
    """Returns the buffers that end with the context."""
    buffers.destroy_graphs(p, lambda graph: graph.context is context)
    for buffer in [each for each in p.buffers if each.kind == "graphed"]:
        buffers.free(p, buffer)
    doomed = [buffer for buffer in p.buffers if buffer.context is context]
    for buffer in doomed:
        buffers.forget(p, buffer)
    p.settle()
    context.streams.clear()
    p.small_buffers = [each for each in p.small_buffers if each.context is not context]
    p.invite_sleep()
    return doomed


def check_end(p, doomed):
    """It must come before any allocation, which could get an old address."""
    for buffer in doomed[:3]:
        ask_attribute(p, buffer, 0, ATTRIBUTES["MEMORY_TYPE"])


def restart(p, context, doomed):
    p.invite_sleep()
    ask_state(p, context.device)
    check_end(p, doomed)
    if p.context is context:
        p.destroy("cuMemFree_v2", buffers.new_plain(p, 4 * MIB))
    p.retain(context)
    p.forget_current_contexts()
    ask_state(p, context.device)
    for buffer in p.buffers:
        buffers.check(p, buffer)


@step(8)
def change_thread(p):
    p.caller = p.pick(p.threads)


@step(10)
def change_context(p):
    p.context = p.pick(p.primaries * 2 + p.created_contexts)
    p.call("cuCtxGetCurrent", Answer(one_of(*p.contexts)))
    p.call("cuCtxGetDevice", Answer())


@step(3)
def allocate_in_pushed_context(p):
    context = p.pick(p.contexts)
    p.settle()
    with p.only_if(p.call("cuCtxPushCurrent_v2", context)):
        before, p.caller.context = p.caller.context, context
        with p.using(context=context):
            buffer = buffers.fill(p, buffers.new_plain(p, buffers.any_size(p)))
            p.settle()
            p.call("cuCtxPopCurrent_v2", Answer(one_of(*p.contexts)))
        p.caller.context = before if p.caller.context is context else None
    p.call("cuCtxGetCurrent", Answer(one_of(*p.contexts)))
    buffers.keep(p, buffer)


@step(3)
def create_or_destroy_context(p):
    """There is at most one, since a context takes much of a GPU's memory."""
    if p.created_contexts:
        doomed = prepare_end(p, context := p.created_contexts.pop())
        p.destroy("cuCtxDestroy_v2", context)
        p.forget_current_contexts()
        p.context = p.primaries[context.device]
        check_end(p, doomed)
        return
    context = Context(p.name("context"), p.random.randrange(len(p.primaries)))
    with p.only_if(p.call("cuCtxCreate_v2", New(context), 0, context.device)):
        p.call("cuCtxPopCurrent_v2", Answer(one_of(context)))
    p.created_contexts.append(context)
    p.context = context


@step(1)
def reset(p):
    doomed = prepare_end(p, context := p.pick(p.primaries))
    p.call("cuDevicePrimaryCtxReset_v2", context.device)
    restart(p, context, doomed)


@step(1)
def release_last(p):
    doomed = prepare_end(p, context := p.pick(p.primaries))
    for _ in range(context.retains + 1):  # One too many.
        p.call("cuDevicePrimaryCtxRelease_v2", context.device)
    context.retains = 0
    restart(p, context, doomed)


@step(3)
def retain_and_release(p):
    context = p.pick(p.primaries)
    with p.only_if(p.call("cuDevicePrimaryCtxRetain", Answer(one_of(context)), context.device)):
        p.call("cuDevicePrimaryCtxRelease_v2", context.device)
    ask_state(p, context.device)


def two_primaries(p):
    return p.random.sample(p.primaries, 2) if len(p.primaries) == 2 else (None, None)


def write_as_peer(p, user, buffer, is_allowed):
    p.invite_sleep()
    with p.using(context=user):
        for name in ("DEVICE_POINTER", "ACCESS_FLAGS", "DEVICE_ORDINAL"):
            ask_attribute(p, buffer, 0, ATTRIBUTES[name])
        with p.only_if(is_allowed):
            buffers.set_bytes(p, buffer.at(), min(buffer.size, KIB))
    buffers.check(p, buffer)


@step(4)
def enable_peer_access(p):
    """It covers buffers from before and from after."""
    user, owner = two_primaries(p)
    if user is None:
        return
    with p.using(context=owner), buffers.scratch(p, "plain", 3 * MIB) as early:
        with p.using(context=user):
            p.call("cuDeviceCanAccessPeer", Answer(), user.device, owner.device)
            is_enabled = p.call("cuCtxEnablePeerAccess", owner, 0)
            p.call("cuCtxEnablePeerAccess", owner, 0)
        with buffers.scratch(p, "plain", buffers.any_size(p)) as late:
            for buffer in (early, late):
                write_as_peer(p, user, buffer, is_enabled)
        with p.using(context=user):
            for _ in range(2):
                p.call("cuCtxDisablePeerAccess", owner)
        write_as_peer(p, user, early, is_allowed=False)


def copy_of_rows(target, source):
    """A CUDA_MEMCPY2D of 8 rows of 1000 bytes, between unified addresses."""
    side = "16xi4x8xQ8xQ"
    return Struct(side * 2 + "QQ", 4, source, 4 * KIB, 4, target, 2 * KIB, 1000, 8)


@step(2)
def copy_to_peer(p):
    """The driver copies plain memory between devices that have no access to each other."""
    first, second = two_primaries(p)
    if first is None:
        return
    size, stream = p.pick([64 * KIB, 3 * MIB]), DEFAULT_STREAM
    with (
        p.using(context=first),
        buffers.scratch(p, "plain", size) as source,
        p.using(context=second),
        buffers.scratch(p, "plain", size) as target,
    ):
        to, of = target.at(KIB), source.at()
        for call in [
            ("cuMemcpy", to, of, size - KIB),
            ("cuMemcpyDtoD_v2", to, of, size - KIB),
            ("cuMemcpyDtoDAsync_v2", to, of, size - KIB, stream),
            ("cuMemcpyPeer", to, second, of, first, size - KIB),
            ("cuMemcpy2D_v2", copy_of_rows(to, of)),
            ("cuMemcpy2DAsync_v2", copy_of_rows(to, of), stream),
        ]:
            with p.using(context=first):
                buffers.fill(p, source)
            with p.using(context=p.pick(p.primaries)):
                p.call(*call, on=stream)
            buffers.check(p, target)


@step(2)
def give_peer_a_mapping(p):
    user, owner = two_primaries(p)
    if user is None:
        return
    with p.using(context=owner), buffers.scratch(p, "mapped", PAGE) as buffer:
        p.settle()
        is_allowed = p.call("cuMemSetAccess", buffer, PAGE, access(user.device), 1)
        p.call("cuMemGetAccess", Answer(), location(user.device), buffer)
        write_as_peer(p, user, buffer, is_allowed)


@step(2)
def give_peer_a_pool(p):
    user, owner = two_primaries(p)
    if user is None:
        return
    with p.using(context=owner):
        pool = pools.new_pool(p)
        buffer = buffers.fill(p, buffers.new_pooled(p, buffers.any_size(p), pool))
        p.settle()
        is_allowed = p.call("cuMemPoolSetAccess", pool, access(user.device), 1)
        p.call("cuMemPoolGetAccess", Answer(), pool, location(user.device))
        write_as_peer(p, user, buffer, is_allowed)
        buffers.free(p, buffer)
        p.destroy("cuMemPoolDestroy", pool)


@step(2)
def allocate_on_stream_of_peer(p):
    """The memory is on the stream's device, whichever context is current."""
    user, owner = two_primaries(p)
    if user is None:
        return
    with p.using(context=owner):
        stream = buffers.new_stream(p)
    with p.using(context=user):
        buffer = buffers.Buffer(
            p.name("pooled"), MIB, owner.device, pool=p.current_pools[owner.device]
        )
        p.call("cuMemAllocAsync", New(buffer), MIB, stream)
    with p.using(context=owner):
        for name in ("DEVICE_ORDINAL", "MEMPOOL_HANDLE"):
            ask_attribute(p, buffer, 0, ATTRIBUTES[name])
        buffers.fill(p, buffer, stream)
        buffers.destroy_stream(p, stream)
    buffers.keep(p, buffer)
