"""Allocates and frees."""

from .. import buffers
from ..arguments import Answer, Checksum, Named, New, Struct
from ..deck import step, step_for_each
from ..objects import KIB, MIB
from .captures import capture, instantiate, launch
from .queries import ATTRIBUTES, ask_attribute, ask_range
from .work import USLEEP


@step_for_each({kind: kind for kind in ("plain", "pooled")}, cards=16)
@step_for_each({kind: kind for kind in ("pitched", "managed", "pinned", "registered", "mapped")}, 3)
def allocate(p, case):
    buffers.keep(p, buffers.fill(p, buffers.MAKERS[case](p, buffers.any_size(p))))


@step(30)
def free(p):
    if buffer := p.pick(p.buffers):
        if p.random.random() < 0.5:
            buffers.check(p, buffer)
        buffers.free(p, buffer)


@step(3)
def crowd_or_clear(p):
    if p.small_buffers:
        p.settle()
        while p.small_buffers:
            p.destroy("cuMemFree_v2", p.small_buffers.pop())
        return
    for context in p.primaries:
        with p.using(context=context):
            p.small_buffers += buffers.new_crowd(p)


@step(1)
def allocate_many_small(p):
    with p.using(context=p.primaries[p.device]), buffers.crowded(p):
        with buffers.scratch(p, "plain", p.pick([256 * KIB + 1, MIB])) as buffer:
            for attribute in ATTRIBUTES.values():
                ask_attribute(p, buffer, buffer.size - 1, attribute)
        free_under_work(p, "plain", 512 * KIB)


@step_for_each({kind: kind for kind in ("plain", "pooled", "mapped")})
def allocate_large(p, case):
    """Only the ends are written, since the stand-in's memory is the host's."""
    size = 258 * MIB
    if case == "mapped":
        buffer = buffers.reserve(p, size)
        buffer.handles = [handle := buffers.new_handle(p, size)]
        with p.only_if(p.call("cuMemMap", buffer, size, 0, handle, 0)):
            is_usable = p.call("cuMemSetAccess", buffer, size, buffers.access(p.device), 1)
        buffers.release(p, handle)
    else:
        buffer = buffers.MAKERS[case](p, size)
        is_usable = True
    ends = (0, 256 * MIB - 2 * KIB, size - 4 * KIB)
    with p.only_if(is_usable):
        for offset in ends:
            buffers.set_bytes(p, buffer + offset, 4 * KIB)
        for offset in ends:
            ask_range(p, buffer, offset)
            for name in ("BUFFER_ID", "RANGE_START_ADDR", "RANGE_SIZE"):
                ask_attribute(p, buffer, offset, ATTRIBUTES[name])
            buffers.read(p, buffer + offset, 4 * KIB)
    buffers.free(p, buffer)
    if buffer.pool:
        p.call("cuCtxSynchronize")
        p.call("cuMemPoolTrimTo", buffer.pool, 0)


@step_for_each({kind: kind for kind in ("plain", "pooled")}, cards=3)
def free_under_work(p, case, size=None):
    """A stream has yet to read the buffer when another one asks for memory, and writes to it."""
    slow, fast, size = buffers.new_stream(p), buffers.new_stream(p), size or buffers.any_size(p)
    with buffers.scratch(p, "plain", size) as copy:
        old = buffers.fill(p, buffers.MAKERS[case](p, size))
        p.settle()
        p.call("cuLaunchHostFunc", slow, USLEEP, 10_000)
        p.call("cuMemcpyAsync", copy.at(), old.at(), size, slow)
        if case == "plain":
            p.destroy("cuMemFree_v2", old)
            new = buffers.new_plain(p, size)
        else:
            p.destroy("cuMemFreeAsync", old, slow)
            new = buffers.new_pooled(p, size, stream=fast)
        buffers.check(p, buffers.fill(p, new, fast))
        p.call("cuStreamSynchronize", slow)
        buffers.check(p, copy)
    buffers.free(p, new)
    for stream in (slow, fast):
        buffers.destroy_stream(p, stream)


@step(1)
def use_array(p):
    array, size = Named(p.name("array")), 4 * KIB
    p.call("cuArrayCreate_v2", New(array), Struct("QQii", size, 0, 1, 1))
    with buffers.scratch(p, "plain", size) as source:
        p.settle()
        with p.only_if(p.call("cuMemcpyDtoA_v2", array, 0, source.at(), size)):
            p.call("cuMemcpyAtoH_v2", Checksum(size), array, 0, size)
    p.destroy("cuArrayDestroy", array)


def churn(p, kinds):
    stream = buffers.new_stream(p)
    for _ in range(6):
        size = buffers.any_size(p)
        if p.random.choice(kinds) == "plain":
            buffer = buffers.fill(p, buffers.new_plain(p, size), stream)
            buffers.read(p, buffer.at(), size, stream)
            p.destroy("cuMemFree_v2", buffer)
        else:
            buffer = buffers.fill(p, buffers.new_pooled(p, size, stream=stream), stream)
            buffers.read(p, buffer.at(), size, stream)
            p.destroy("cuMemFreeAsync", buffer, stream, on=stream)
    buffers.destroy_stream(p, stream)


def keep_capturing(p, mode):
    stream = buffers.new_stream(p)
    buffer = buffers.fill(p, buffers.new_plain(p, MIB), stream)
    for _ in range(4):
        with capture(p, stream, mode) as graph:
            for _ in range(4):
                buffers.set_bytes(p, buffer.at(p.random.randrange(KIB)), KIB, stream)
        launch(p, executable := instantiate(p, graph, [buffer]), stream)
        buffers.read(p, buffer.at(), 2 * KIB, stream)
        p.destroy("cuGraphExecDestroy", executable)
    p.destroy("cuMemFree_v2", buffer)
    buffers.destroy_stream(p, stream)


def keep_mapping(p):
    for _ in range(3):
        with buffers.scratch(p, "mapped", 2 * MIB) as buffer:
            buffers.check(p, buffer)


@step(3)
def race(p):
    """Threads run at the same time, each with memory of its own. Their lines are sorted after."""
    p.settle()
    mode = p.random.choice(["THREAD_LOCAL", "RELAXED"])
    jobs = {
        "racer1": lambda branch: churn(branch, ["plain"]),
        "racer2": lambda branch: churn(branch, ["plain", "pooled", "pooled"]),
        "racer3": lambda branch: churn(branch, ["pooled"]),
        "racer4": lambda branch: keep_capturing(branch, mode),
        "racer5": keep_mapping,
    }
    lines = {name: [] for name in jobs}
    running = [
        thread.submit(job, p.branch(name, lines[name].append))
        for thread, (name, job) in zip(p.racers, jobs.items(), strict=True)
    ]
    for each in running:
        each.result()
    for line in (line for each in lines.values() for line in each):
        p.write(line)
    # The pool's peaks depend on how the threads have met.
    p.call("cuCtxSynchronize")
    p.call("cuMemPoolTrimTo", pool := p.current_pools[p.device], 0)
    for peak in (Named("RESERVED_MEM_HIGH", 6), Named("USED_MEM_HIGH", 8)):
        p.call("cuMemPoolSetAttribute", pool, peak, Struct("Q", 0))


def finish(p):
    """Reads all that is left, and leaves half of it for the exit to free."""
    for buffer in list(p.buffers):
        buffers.check(p, buffer)
        if p.random.random() < 0.5:
            buffers.free(p, buffer)
    p.settle()
    p.call("cuCtxGetDevice", Answer())
