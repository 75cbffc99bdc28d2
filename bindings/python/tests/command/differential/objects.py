"""What the program has asked the driver for, and the constants of cuda.h that it uses."""

from .arguments import Named, Struct

KIB, MIB = 1 << 10, 1 << 20
PAGE = 2 * MIB
HOST_KINDS = ("pinned", "registered")
ORDERED_KINDS = ("pooled", "graphed")

ON_DEVICE, ON_HOST_NUMA = Named("DEVICE", 1), Named("HOST_NUMA", 3)
NO_ACCESS, READ, READ_WRITE = Named("NONE", 0), Named("READ", 1), Named("READ_WRITE", 3)
NOT_EXPORTABLE, DESCRIPTOR = Named("NOT_EXPORTABLE", 0), Named("POSIX_FD", 1)
NULL = Named("NULL", 0)
DEFAULT_STREAM = Named("STREAM_0", 0)
SPECIAL_STREAMS = (DEFAULT_STREAM, Named("STREAM_LEGACY", 1), Named("STREAM_PER_THREAD", 2))


def constants(first, names):
    return {name: Named(name, value) for value, name in enumerate(names.split(), first)}


class Context(Named):
    def __init__(self, name, device):
        super().__init__(name)
        self.device, self.retains, self.streams = device, 0, []


class Pool(Named):
    def __init__(self, name, device):
        super().__init__(name)
        self.device = device


class Memory:
    """What the handles of one `cuMemCreate` refer to."""

    def __init__(self, size, device):
        self.size, self.device = size, device
        self.was_mapped = self.is_filled = False


class Handle(Named):
    def __init__(self, name, memory):
        super().__init__(name)
        self.memory = memory


class Buffer(Named):
    """`context` is None for memory that belongs to no context."""

    def __init__(self, name, size, device, context=None, pool=None):
        super().__init__(name)
        self.kind = name.partition("@")[0]
        self.size, self.device, self.context, self.pool = size, device, context, pool
        self.is_filled = False
        self.handles = []  # Those that are mapped here, in the order of their addresses.

    def at(self, offset=0):
        """An address for work. It is absent unless the bytes are there and are known."""
        place = self + offset
        return place if self.is_filled else Named(place.name)

    def overlaps(self, other):
        mine, theirs = ({handle.memory for handle in each.handles} for each in (self, other))
        return self is other or bool(mine & theirs)


class Graph(Named):
    """An executable graph, with the buffers that it uses."""

    def __init__(self, name, context, buffers):
        super().__init__(name)
        self.context, self.buffers = context, buffers


def location(device, kind=ON_DEVICE):
    return Struct("ii", kind, device)


def access(device, rights=READ_WRITE):
    return Struct("iii", ON_DEVICE, device, rights)


def handle_properties(device, export=NOT_EXPORTABLE, kind=ON_DEVICE, compression=0, rdma=0):
    return Struct("iiii8xBB6x", 1, export, kind, device, compression, rdma)


def pool_properties(device, export=NOT_EXPORTABLE, kind=ON_DEVICE, max_size=0):
    return Struct("iiii8xQ56x", 1, export, kind, device, max_size)
