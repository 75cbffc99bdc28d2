"""Captures that are announced to the library, and destructors that run during any capture."""

import ctypes
import os
import runpy
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import MIB, device_bytes_in_use, driver

import vmm
from vmm import _captures

pytestmark = pytest.mark.gpu

NOT_INITIALIZED, NON_BLOCKING, GLOBAL = 3, 1, 0


class Capture:
    """Through the driver alone, so that nothing but the test announces it."""

    def __init__(self):
        context, self.stream = ctypes.c_void_p(), ctypes.c_void_p()
        assert driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert driver().cuCtxSetCurrent(context) == 0
        assert driver().cuStreamCreate(ctypes.byref(self.stream), NON_BLOCKING) == 0

    def __enter__(self):
        assert driver().cuStreamBeginCapture_v2(self.stream, GLOBAL) == 0
        return self

    def __exit__(self, *exception):
        graph = ctypes.c_void_p()
        self.is_intact = driver().cuStreamEndCapture(self.stream, ctypes.byref(graph)) == 0


@pytest.fixture
def arena():
    return vmm.Arena(backend="gpu")


@pytest.fixture
def other_thread():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def test_announcing_does_not_initialise_the_driver():
    with _captures.excluded(0):
        pass
    _captures.begin(0)
    _captures.end(0)
    assert driver().cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == NOT_INITIALIZED


@pytest.mark.filterwarnings("error")
def test_what_is_dropped_during_a_capture_is_freed_when_it_ends(arena, other_thread):
    capture = Capture()
    buffers = [arena.allocate(256 * MIB), vmm.Arena(backend="gpu").allocate(256 * MIB)]
    before = device_bytes_in_use()
    _captures.begin(0)
    with capture:
        other_thread.submit(buffers.pop).result()
        buffers.clear()
    other_thread.submit(_captures.end, 0).result()
    assert capture.is_intact
    assert arena.stats().resident_bytes == 0
    assert before - device_bytes_in_use() >= 512 * MIB


def test_a_failed_destructor_warns_and_its_memory_is_freed_later(arena):
    buffer = arena.allocate(4 * MIB)
    with Capture(), pytest.warns(RuntimeWarning, match="destructor.*capture is in progress"):
        del buffer
    arena.allocate(MIB, "other").free()
    assert arena.stats().resident_bytes == 0


def test_an_arena_that_is_dropped_during_an_unannounced_capture_is_freed_later(arena):
    buffer = vmm.Arena(backend="gpu").allocate(256 * MIB)
    capture = Capture()
    before = device_bytes_in_use()
    with capture, pytest.warns(RuntimeWarning, match="capture is in progress"):
        del buffer
    arena.device.synchronize()
    assert before - device_bytes_in_use() >= 256 * MIB


def test_a_failed_free_of_an_allocator_hook_is_finished_later():
    library = ctypes.CDLL(os.path.join(os.path.dirname(vmm.__file__), "libvmm.so"))
    library.vmm_malloc.restype = ctypes.c_void_p
    first, second = (ctypes.c_void_p(library.vmm_malloc(ctypes.c_size_t(256 * MIB))) for _ in "ab")
    capture = Capture()
    before = device_bytes_in_use()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with capture:
            library.vmm_free(first)
        library.vmm_free(second)
    assert before - device_bytes_in_use() >= 512 * MIB


def test_an_array_that_cupy_makes_and_drops_in_a_capture_stays_for_the_graph(monkeypatch):
    arena, capture = vmm.Arena.of_process(), Capture()
    cuda = SimpleNamespace(
        runtime=SimpleNamespace(getDevice=lambda: 0),
        get_current_stream=lambda: SimpleNamespace(ptr=capture.stream.value),
        UnownedMemory=lambda *arguments: arguments,
        MemoryPointer=lambda *arguments: arguments,
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    allocate = runpy.run_module("vmm.cupy")["allocator"]("arrays")
    allocate(2 * MIB)
    _captures.begin(0)
    with capture:
        allocate(4 * MIB)
    _captures.end(0)
    assert capture.is_intact
    assert arena.stats().held_bytes == arena.stats().resident_bytes == 4 * MIB


def test_a_pause_waits_for_the_capture_of_another_thread(arena, other_thread):
    events = []
    arena.configure("a", before_unmap=lambda: events.append("hook"))
    buffers = [arena.allocate(MIB, "a")]
    capture = Capture()
    _captures.begin(0)
    with capture:
        paused = other_thread.submit(arena.pause, "a")
        buffers += [arena.allocate(MIB, "a") for _ in range(100)]
        events.append("captured")
    _captures.end(0)
    paused.result()
    assert (capture.is_intact, events) == (True, ["captured", "hook"])


def test_the_capturing_thread_is_refused_and_the_capture_survives(arena):
    buffer = arena.allocate(MIB, "a")
    buffer.fill(7)
    capture = Capture()
    _captures.begin(0)
    with capture:
        with pytest.raises(vmm.InvalidState, match="capturing"):
            arena.pause("a")
        with pytest.raises(vmm.InvalidState, match="capturing"), _captures.excluded(0):
            pass
        with _captures.excluded(1):
            vmm.Arena(backend="host").pause()
    _captures.end(0)
    assert capture.is_intact
    assert buffer.read() == b"\7" * MIB


def test_exclusions_nest_with_each_other_and_with_hooks(arena, other_thread):
    both_inside = threading.Barrier(2, timeout=60)

    def exclude():
        with _captures.excluded(0), _captures.excluded(0):
            both_inside.wait()

    arena.configure("a", before_unmap=exclude)
    buffer = arena.allocate(MIB, "a")
    other = other_thread.submit(exclude)
    with _captures.excluded(0):
        arena.pause("a")
    other.result()
    assert arena.is_paused(buffer.tag)


def test_a_forked_child_has_no_captures():
    _captures.begin(0)
    if (child := os.fork()) == 0:
        try:
            with _captures.excluded(0):
                os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    _captures.end(0)
