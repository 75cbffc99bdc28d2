"""Follows every graph that PyTorch captures, from the import of `vmm.torch` on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ... import _captures, _deep_sleep
from ..._errors import InvalidState
from . import _allocator, _tensors, allocator, tensors
from .scope import Kind, Scope, Target

_COMPILER = "torch._inductor.cudagraph_trees"

Addresses = list[int] | None
"""As `addresses_in_capture` gives them."""

Around = Callable[[], contextlib.AbstractContextManager[None]]

before_capture: list[Callable[[int], None]] = []
"""Each is called with the device, while tensors can still be moved."""
before_end: list[Callable[[int, Callable[[], Addresses]], list[Callable[[], None]]]] = []
"""Each gets the device and a way to read the graph, and returns what to call before each replay."""
find_surroundings: list[Callable[[bool], list[Around]]] = []
"""Each is told whether the graph is the compiler's, and returns what to enter for each replay."""

default_pool_is_pausable = False
"""The drop-in sets it when all of a process's memory is in a tag."""


@dataclasses.dataclass
class _Capture:
    device: int | None
    """None if it was captured before the import."""
    is_compiled: bool = False
    """torch.compile checks the addresses before each replay, and captures again if need be."""
    last_allocation: float = math.inf
    """The graph cannot use a block whose allocation has a higher number."""
    stream: int = 0
    announcement: Callable[[], object] = lambda: None
    """Calling it tells the library that the capture has ended."""
    checks: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    surroundings: list[Around] = dataclasses.field(default_factory=list)


_captures_of_graphs: weakref.WeakKeyDictionary[Any, _Capture] = weakref.WeakKeyDictionary()
_pools_of_compiler: set[object] = set()


def graph_types() -> list[type]:
    """The second came with PyTorch 2.12."""
    return [torch.cuda.CUDAGraph, *filter(None, [getattr(torch.accelerator, "Graph", None)])]


@functools.cache
def watch() -> None:
    for kind in graph_types():
        wrappers = {
            "capture_begin": _begin,
            "capture_end": _end,
            "replay": _replay,
            "reset": _reset,
            "register_generator_state": _outside_tags,
        }
        for name, wrap in wrappers.items():
            if method := getattr(kind, name, None):
                setattr(kind, name, functools.wraps(method)(wrap(method)))
        kind.__new__ = staticmethod(_new(kind.__new__))  # type: ignore[assignment, method-assign]


def add_earlier(graph: Any) -> None:
    """For a graph from before `watch`. It may use any block that has been allocated so far."""
    with contextlib.suppress(RuntimeError):  # It has no pool unless it holds a capture.
        is_compiled = is_pool_of_compiler(graph.pool(), torch.cuda.current_device())
        _remember(graph, _Capture(None, is_compiled, last_allocation=0))


def may_use(storage: torch.UntypedStorage) -> bool:
    """Whether it existed when a graph that is still alive was captured.

    A graph's nodes are no proof that it does not, since a kernel can read addresses from memory.
    """
    return bool(_possible_users_of(storage))


def refuse_replays_with(storage: torch.UntypedStorage, reason: str) -> None:
    """For a storage that is about to be freed: the graphs that may use it raise from now on."""

    def refuse() -> None:
        raise InvalidState(f"this graph must be captured again, since {reason}")

    for capture in _possible_users_of(storage):
        capture.checks = [refuse]


def is_pool_of_compiler(pool: object, device: int) -> bool:
    """Of captures that were not watched, it knows only those that this thread has compiled."""
    of_this_thread = getattr(sys.modules.get(_COMPILER), "local", None)
    container = getattr(of_this_thread, "tree_manager_containers", {}).get(device)
    manager = container and container.tree_manager
    return pool in _pools_of_compiler or bool(manager and pool == manager.cuda_graphs_thread_pool)


def _possible_users_of(storage: torch.UntypedStorage) -> list[_Capture]:
    if not _captures_of_graphs:
        return []
    number = _allocator.allocation_number(tensors.address_of(storage))
    graphs = filter(None, (reference() for reference in _captures_of_graphs.keyrefs()))
    return [
        capture
        for capture in filter(None, map(_captures_of_graphs.get, graphs))
        if not capture.is_compiled
        and capture.device in (None, storage.device.index)
        and number <= capture.last_allocation
    ]


def _remember(graph: Any, capture: _Capture) -> None:
    _captures_of_graphs[graph] = capture
    if allocator.try_install():
        _allocator.log_allocations(True)
        weakref.finalize(capture, _stop_logging_without_graphs).atexit = False


def _stop_logging_without_graphs() -> None:
    if not _captures_of_graphs:
        _allocator.log_allocations(False)


def _new(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def new(*arguments: object, **keywords: object) -> object:
        _deep_sleep.end()  # A graph calls CUDA as soon as it is made.
        return method(*arguments, **keywords)

    return new


def _begin(method: Callable[..., None]) -> Callable[..., None]:
    begin_outside_tags = _outside_tags(method)

    def capture_begin(graph: Any, *arguments: Any, **keywords: Any) -> None:
        if graph in _captures_of_graphs:  # PyTorch says why that is wrong.
            return method(graph, *arguments, **keywords)
        _deep_sleep.end()
        device = torch.cuda.current_device()
        for prepare in before_capture:
            prepare(device)
        capture = _Capture(device, _is_called_by_compiler())
        capture.stream = torch.cuda.current_stream().cuda_stream
        if capture.is_compiled:
            _pools_of_compiler.add(arguments[0] if arguments else keywords.get("pool"))
        _captures.begin(device)
        capture.announcement = weakref.finalize(graph, _captures.end, device)
        try:
            _remember(graph, capture)
            begin_outside_tags(graph, *arguments, **keywords)
        except BaseException:
            _forget(graph)
            raise
        # Old addresses on the stack would end up in unset members of kernels' parameters.
        return _tensors.clear_unused_stack()

    return capture_begin


def _end(method: Callable[..., None]) -> Callable[..., None]:
    def capture_end(graph: Any) -> None:
        capture = _captures_of_graphs.get(graph)
        if capture is None or capture.device is None or capture.last_allocation != math.inf:
            return method(graph)
        read = functools.cache(lambda: _tensors.addresses_in_capture(capture.stream))
        try:
            try:
                for find_checks in before_end:
                    capture.checks += find_checks(capture.device, read)
                for find in find_surroundings:
                    capture.surroundings += find(capture.is_compiled)
            finally:
                method(graph)
        except BaseException:
            _forget(graph)
            raise
        capture.last_allocation = _allocator.allocation_count()
        capture.announcement()
        return None

    return capture_end


def _replay(method: Callable[..., None]) -> Callable[..., None]:
    def replay(graph: Any) -> None:
        capture = _captures_of_graphs.get(graph)
        for check in capture.checks if capture else ():
            check()
        if not capture or not capture.surroundings:
            return method(graph)
        with contextlib.ExitStack() as stack:
            for around in capture.surroundings:
                stack.enter_context(around())
            return method(graph)

    return replay


def _reset(method: Callable[..., None]) -> Callable[..., None]:
    def reset(graph: Any) -> None:
        method(graph)
        _forget(graph)

    return reset


def _forget(graph: Any) -> None:
    if (capture := _captures_of_graphs.pop(graph, None)) is not None:
        capture.announcement()


def _outside_tags(method: Callable[..., None]) -> Callable[..., None]:
    """A random generator's first graph makes tensors that every later capture writes to."""

    def wrapper(*arguments: object, **keywords: object) -> None:
        if not allocator.try_install():
            return method(*arguments, **keywords)
        kind = Kind.PLAIN if default_pool_is_pausable else Kind.NONE
        with Scope(lambda: Target(kind, torch.cuda.current_device())):
            return method(*arguments, **keywords)

    return wrapper


def _is_called_by_compiler() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == _COMPILER for frame, _ in frames)
