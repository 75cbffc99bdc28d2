"""Captures and graphs."""

import contextlib

from .. import buffers
from ..arguments import Answer, Named, New, Output, Struct
from ..deck import step, step_for_each
from ..objects import KIB, MIB, NULL, ON_DEVICE, PAGE, Buffer, Graph, access, constants
from . import pools, work
from .queries import ATTRIBUTES, ask_attribute, ask_range

MODES = constants(0, "GLOBAL THREAD_LOCAL RELAXED")
MAX_GRAPHS = 4


@contextlib.contextmanager
def capture(p, stream, mode=None):
    """Yields the graph, which has its value afterwards."""
    graph, mode = Named(p.name("graph")), MODES[mode or p.pick(MODES)]
    p.settle()
    with p.only_if(p.call("cuStreamBeginCapture_v2", stream, mode)):
        p.is_capturing = True
        yield graph
        p.call("cuStreamIsCapturing", stream, Answer())
        p.call("cuStreamEndCapture", stream, New(graph))
        p.is_capturing = False


def instantiate(p, graph, used, flags=0):
    """Destroys `graph`."""
    executable = Graph(p.name("executable"), p.context, used)
    p.call("cuGraphInstantiateWithFlags", New(executable), graph, flags)
    p.destroy("cuGraphDestroy", graph)
    return executable


def launch(p, executable, stream=None):
    stream = stream or p.any_stream()
    return p.call("cuGraphLaunch", executable, stream, on=stream)


def keep_graph(p, executable):
    p.graphs.append(executable)
    buffers.destroy_graphs(p, lambda graph: graph in p.graphs[:-MAX_GRAPHS])


def allocate_in_capture(p, size, stream):
    buffer = Buffer(p.name("graphed"), size, p.device)
    p.call("cuMemAllocAsync", New(buffer, 256), size, stream)
    return buffers.fill(p, buffer, stream)


@step(6)
def capture_work(p):
    stream, used = buffers.new_stream(p, p.random.randrange(2)), []
    with capture(p, stream) as graph:
        for _ in range(p.random.randint(1, 4)):
            used += p.pick([work.queue_fill, work.queue_copy])(p, stream)
    p.call("cuGraphGetNodes", graph, NULL, Answer())
    keep_graph(p, instantiate(p, graph, used))
    buffers.destroy_stream(p, stream)


@step(2)
def capture_two_streams(p):
    first, second, event = buffers.new_stream(p), buffers.new_stream(p), Named(p.name("event"))
    p.call("cuEventCreate", New(event), 2)
    with capture(p, first) as graph:
        used = work.queue_fill(p, first)
        p.call("cuEventRecord", event, first)
        with p.only_if(p.call("cuStreamWaitEvent", second, event, 0)):
            used += work.queue_copy(p, second)
            temporary = allocate_in_capture(p, MIB, second)
            p.destroy("cuMemFreeAsync", temporary, second)
            p.call("cuEventRecord", event, second)
            p.call("cuStreamWaitEvent", first, event, 0)
    keep_graph(p, instantiate(p, graph, used))
    p.destroy("cuEventDestroy_v2", event)
    for stream in (first, second):
        buffers.destroy_stream(p, stream)


@step(3)
def capture_temporary_memory(p):
    if target := p.pick(work.device_buffers(p)):
        stream = buffers.new_stream(p)
        with capture(p, stream) as graph:
            temporary = allocate_in_capture(p, buffers.any_size(p), stream)
            size = min(temporary.size, target.size)
            p.call("cuMemcpyAsync", target.at(), temporary.at(), size, stream)
            p.destroy("cuMemFreeAsync", temporary, stream)
        keep_graph(p, instantiate(p, graph, [target]))
        buffers.destroy_stream(p, stream)


@step(3)
def capture_lasting_memory(p):
    """The buffer outlives its graph. A second launch needs the flag that frees it first."""
    stream = buffers.new_stream(p)
    with capture(p, stream) as graph:
        buffer = allocate_in_capture(p, buffers.any_size(p), stream)
    executable = instantiate(p, graph, [], flags=p.random.randrange(2))
    if not launch(p, executable):
        buffer.value = None
    launch(p, executable)
    p.settle()
    p.destroy("cuGraphExecDestroy", executable)
    buffers.destroy_stream(p, stream)
    buffers.keep(p, buffer)


@step(2)
def build_graph_with_memory(p):
    graph, node, fill, last = (Named(p.name(kind)) for kind in ("graph", "node", "node", "node"))
    buffer = Buffer(p.name("graphed"), p.pick([KIB, 3 * MIB]), p.device)
    p.call("cuGraphCreate", New(graph), 0)
    parameters = Struct("iiii72x16xQ8x", 1, 0, ON_DEVICE, p.device, buffer.size)
    if p.call("cuGraphAddMemAllocNode", New(node), graph, NULL, 0, parameters):
        buffer.value = int.from_bytes(parameters.block.data[-8:], "little")
    parameters = Struct("QQIIQQ", buffer, 0, p.random.randrange(256), 1, buffer.size, 1)
    after = Struct("Q", node)
    is_set = p.call("cuGraphAddMemsetNode", New(fill), graph, after, 1, parameters, p.context)
    allocating = instantiate(p, graph, [])
    p.call("cuGraphCreate", New(graph := Named(p.name("graph"))), 0)
    p.call("cuGraphAddMemFreeNode", New(last), graph, NULL, 0, buffer)
    freeing = instantiate(p, graph, [])
    for _ in range(2):
        with p.only_if(launch(p, allocating)):
            buffer.is_filled = is_set
            buffers.check(p, buffer)
            ask_range(p, buffer, 1)
            launch(p, freeing)
    p.settle()
    for executable in (allocating, freeing):
        p.destroy("cuGraphExecDestroy", executable)


@step(16)
def launch_graph(p):
    if graph := p.pick(graph for graph in p.graphs if graph.context is p.context):
        launch(p, graph)
        if buffer := p.pick(graph.buffers):
            buffers.check(p, buffer)


@step(1)
def trim_graph_memory(p):
    p.settle()
    p.call("cuDeviceGraphMemTrim", p.device)


class Props:
    """What a call during a capture may use, and what it has made."""

    def __init__(self, p):
        self.stream, self.other_stream = buffers.new_stream(p), buffers.new_stream(p)
        self.plain = buffers.new_plain(p, p.pick([KIB, 4 * MIB]))
        self.pooled = buffers.new_pooled(p, MIB, p.uncounted_pools[p.device])
        self.made = [self.plain, self.pooled]


def map_and_unmap(p, _):
    buffer, handle = buffers.reserve(p, PAGE), buffers.new_handle(p, PAGE)
    with p.only_if(p.call("cuMemMap", buffer, PAGE, 0, handle, 0)):
        p.call("cuMemSetAccess", buffer, PAGE, access(p.device), 1)
        p.call("cuMemUnmap", buffer, PAGE)
    buffers.release(p, handle)
    p.destroy("cuMemAddressFree", buffer, PAGE)


def ask_about_buffer(p, props):
    ask_attribute(p, props.plain, 0, ATTRIBUTES["RANGE_SIZE"])
    ask_range(p, props.plain, 0)


def ask_about_pool(p, _):
    threshold = pools.ATTRIBUTES["RELEASE_THRESHOLD"]
    p.call("cuMemPoolGetAttribute", p.default_pools[p.device], threshold, Answer())


def making(kind, size):
    return lambda p, props: props.made.append(buffers.MAKERS[kind](p, size))


CALLS_IN_A_CAPTURE = {
    "allocate_small": making("plain", KIB),
    "allocate": making("plain", 4 * MIB),
    "allocate_pitched": making("pitched", 4 * MIB),
    "allocate_managed": making("managed", KIB),
    "allocate_pinned": making("pinned", KIB),
    "allocate_on_other_stream": lambda p, props: props.made.append(
        buffers.new_pooled(p, 3 * MIB, stream=props.other_stream)
    ),
    "free": lambda p, props: p.destroy("cuMemFree_v2", props.plain),
    "free_pooled": lambda p, props: p.destroy("cuMemFree_v2", props.pooled),
    "free_on_other_stream": lambda p, props: p.destroy(
        "cuMemFreeAsync", props.pooled, props.other_stream
    ),
    "free_in_graph": lambda p, props: p.destroy("cuMemFreeAsync", props.pooled, props.stream),
    "map": map_and_unmap,
    "ask_about_buffer": ask_about_buffer,
    "ask_about_pool": ask_about_pool,
    "configure_pool": lambda p, _: pools.set_attribute(
        p, p.uncounted_pools[p.device], "RELEASE_THRESHOLD", MIB
    ),
    "create_pool": lambda p, _: p.destroy("cuMemPoolDestroy", pools.new_pool(p)),
    "set_synchronous_copies": lambda p, props: p.call(
        "cuPointerSetAttribute", Struct("I", 1), ATTRIBUTES["SYNC_MEMOPS"], props.plain
    ),
    "trim": lambda p, _: p.call("cuMemPoolTrimTo", p.default_pools[p.device], 0),
    "ask_memory_size": lambda p, _: p.call("cuMemGetInfo_v2", Output(8), Output(8)),
    "get_ipc_handle": lambda p, props: p.call("cuIpcGetMemHandle", Output(64), props.plain),
    "synchronize": lambda p, _: p.call("cuCtxSynchronize"),
    "wait_for_other_stream": lambda p, props: p.call("cuStreamSynchronize", props.other_stream),
    "query_stream": lambda p, props: p.call("cuStreamQuery", props.stream),
}


@step_for_each(CALLS_IN_A_CAPTURE, cards=2)
def in_capture(p, case):
    """Whether the call works, and whether the capture survives it, depends on modes and threads."""
    props, caller = Props(p), p.pick([p.caller, *p.threads])
    own_mode = MODES[p.pick(["GLOBAL", "GLOBAL", "GLOBAL", "THREAD_LOCAL", "RELAXED"])]
    with capture(p, props.stream) as graph, p.using(caller):
        p.call("cuThreadExchangeStreamCaptureMode", Struct("i", own_mode))
        case(p, props)
        p.call("cuThreadExchangeStreamCaptureMode", Struct("i", MODES["GLOBAL"]))
    p.destroy("cuGraphDestroy", graph)
    p.call("cuStreamSynchronize", props.other_stream)
    for buffer in props.made:
        buffers.free(p, buffer)
    for stream in (props.stream, props.other_stream):
        buffers.destroy_stream(p, stream)
