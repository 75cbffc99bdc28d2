"""What the walk knows about each tensor and graph, without asking the front end."""

import contextlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy
from support import driver, fill, torch


class Place(NamedTuple):
    """Where a tensor's memory is. Ordinary memory has no tag."""

    tag: str | None = None
    kept: bool = True

    def __str__(self):
        return f"{self.tag}/{'kept' if self.kept else 'discarded'}" if self.tag else "ordinary"


@dataclass(eq=False)
class Tensor:
    number: int
    data: torch.Tensor
    place: Place
    expected: numpy.ndarray | None
    """None while the bytes may be anything."""
    pool: tuple[int, int] | None = None
    """Of the graph that made it."""
    allocation_stream: torch.cuda.Stream = field(default_factory=torch.cuda.current_stream)
    last_stream: torch.cuda.Stream = field(default_factory=torch.cuda.current_stream)

    def __str__(self):
        return f"tensor {self.number} ({len(self.data)} bytes, {self.place})"

    def use(self):
        """Orders the current stream after the tensor's last use, as a correct program does."""
        stream = torch.cuda.current_stream()
        if stream != self.last_stream:
            stream.wait_stream(self.last_stream)
            self.last_stream = stream
        if stream != self.allocation_stream:
            self.data.record_stream(stream)
        return self.data

    def write(self, value, start, stop):
        if self.expected is None:
            self.expected = numpy.empty(len(self.data), numpy.uint8)
            start, stop = 0, len(self.data)
        fill(self.use()[start:stop], value)
        self.expected[start:stop] = value

    def check_bytes(self):
        self.compare(self.use().cpu().numpy())

    def compare(self, actual, start=0):
        if self.expected is None or numpy.array_equal(actual, self.expected[start:]):
            return
        wrong = numpy.flatnonzero(actual != self.expected[start:])
        first = start + wrong[0]
        raise AssertionError(
            f"{self} has {len(wrong)} wrong bytes: "
            f"at {first}, {actual[wrong[0]]} instead of {self.expected[first]}"
        )

    def is_mapped(self):
        """For its first and its last byte. Only on the stand-in."""
        ends = (self.data.data_ptr(), self.data.data_ptr() + len(self.data) - 1)
        return [driver().cuda_stand_in_is_rdma_capable(address) >= 0 for address in ends]


@dataclass(eq=False)
class Graph:
    """Copies `source` to `copy`, and fills each of `filled` with `value`."""

    number: int
    cuda_graph: torch.cuda.CUDAGraph
    place: Place
    source: Tensor
    copy: Tensor
    filled: list[Tensor]
    value: int

    def __str__(self):
        return f"graph {self.number} ({self.place})"

    @property
    def tensors(self):
        return [self.source, self.copy, *self.filled]


@dataclass(eq=False)
class View:
    """Another tensor on the bytes of `tensor`, from `start` on."""

    tensor: Tensor
    start: int
    data: torch.Tensor
    is_dlpack: bool

    def __str__(self):
        return f"{'a DLPack alias' if self.is_dlpack else 'a view'} of {self.tensor}"


@dataclass(eq=False)
class Owner:
    """What is given to `adopt`: a module, or the data of a single tensor."""

    item: torch.nn.Module | torch.Tensor
    tensors: list[Tensor]
    place: Place | None = None
    """None until it is adopted."""

    def __str__(self):
        numbers = [tensor.number for tensor in self.tensors]
        return f"the {type(self.item).__name__} with tensors {numbers}"


@dataclass
class Scope:
    """A `with` block that the main thread is in."""

    name: str
    exit_stack: contextlib.ExitStack
    place: Place | None
    """None for a user's MemPool, whose tensors are where those outside any scope are."""
    all_threads: bool = False
