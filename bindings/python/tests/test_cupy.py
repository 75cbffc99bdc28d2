"""vmm.cupy on the host backend, with a stand-in for the four names that it uses of CuPy's."""

import runpy
import sys
import threading
from collections import namedtuple
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import pytest

import vmm

pytestmark = pytest.mark.isolated


@pytest.fixture
def allocator(monkeypatch: pytest.MonkeyPatch) -> Callable[[str], Callable[[int], Any]]:
    cuda = SimpleNamespace(
        runtime=SimpleNamespace(getDevice=lambda: 0),
        get_current_stream=lambda: SimpleNamespace(ptr=0),
        UnownedMemory=namedtuple("UnownedMemory", "ptr size owner device_id"),
        MemoryPointer=namedtuple("MemoryPointer", "mem offset"),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    return runpy.run_module("vmm.cupy")["allocator"]


def test_memory_is_in_the_tag_for_as_long_as_cupy_holds_it(allocator: Any) -> None:
    arena = vmm.Arena.of_process(backend="host")
    pointer = allocator("arrays")(100)
    assert arena.find(pointer.mem.ptr) == (pointer.mem.ptr, 100, "arrays")
    arena.pause()
    with pytest.raises(vmm.InvalidState, match='"arrays" is paused'):
        allocator("arrays")(8)
    del pointer
    assert arena.stats().live_buffers == 0


def test_an_allocation_lets_the_resume_that_it_waits_for_report_progress(allocator: Any) -> None:
    reporting, allocating = threading.Event(), threading.Event()
    arena = vmm.Arena.of_process(
        backend="host", on_progress=lambda done, total: (reporting.set(), allocating.wait())
    )
    allocate = allocator("arrays")
    pointers = [allocate(4 << 20)]
    allocating.set()
    arena.pause()
    allocating.clear()
    reporting.clear()
    transfer = arena.resume_async()
    reporting.wait()
    sys.setswitchinterval(60)  # So the callback goes on only if the allocation releases the GIL.
    allocating.set()
    pointers.append(allocate(8))
    transfer.wait()
    assert arena.stats("arrays").live_buffers == len(pointers)
