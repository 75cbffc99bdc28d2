"""The end of a deep sleep: on a full device, and by any call that needs the driver."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from neighbours import Neighbour, share_device
from support import MIB, filled

import vmm.torch
from vmm import _deep_sleep

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.fills_device,
    pytest.mark.isolated(VMM_CUDA_STAND_IN_CONTEXT_MIB="500"),
]


@pytest.fixture
def arena(monkeypatch, tmp_path):
    share_device(monkeypatch, tmp_path)
    return vmm.Arena(backend="gpu")


def filled_buffer(arena, size, value, tag="a"):
    buffer = arena.allocate(size, tag)
    buffer.fill(value)
    return buffer


def check_wake_without_room(arena):
    buffer = filled_buffer(arena, 1024 * MIB, 7)
    with Neighbour() as other:
        _deep_sleep.begin()
        other("leave_free(1200)")  # Enough for the buffer or the context, but not for both.
        for call in (_deep_sleep.end, arena.device.memory_info):
            with pytest.raises(vmm.OutOfMemory, match="still in a deep sleep") as error:
                call()
            assert error.value.requested > error.value.available
            assert _deep_sleep.is_asleep()
        other("give_back()")
        _deep_sleep.end()
    assert not _deep_sleep.is_asleep()
    assert buffer.read(offset=1023 * MIB) == b"\7" * MIB


def test_a_wake_without_room_can_be_tried_again(arena):
    check_wake_without_room(arena)


@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_LISTS_PROCESSES="0")
def test_the_same_holds_where_nvidia_smi_lists_no_processes(arena):
    check_wake_without_room(arena)


@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_DEVICES="2")
def test_each_device_needs_room_for_what_was_on_it(arena):
    second = vmm.Arena(1, backend="gpu")
    buffer = second.allocate(3590 * MIB)
    _deep_sleep.begin()
    with Neighbour() as other:
        other("leave_free(300)")
        with pytest.raises(vmm.OutOfMemory, match="device 0"):
            _deep_sleep.end()
        other("give_back()")
        _deep_sleep.end()  # The second device was all but full, and is empty now.
    assert second.stats().resident_bytes == buffer.size


def test_a_sleep_that_began_on_a_full_device_needs_room_to_spare_too(arena):
    with Neighbour() as other:
        other("leave_free(8)")
        _deep_sleep.begin()
        with pytest.raises(vmm.OutOfMemory, match="still in a deep sleep"):
            _deep_sleep.end()
        other("give_back()")
        _deep_sleep.end()
    assert filled_buffer(arena, MIB, 7).read(size=1) == b"\7"


def test_no_sleep_begins_whose_wake_could_not_measure_the_room(arena, monkeypatch, tmp_path):
    buffer = filled_buffer(arena, MIB, 7)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(vmm.Unavailable, match="nvidia-smi is not on the PATH"):
        _deep_sleep.begin()
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU-1, [N/A], [N/A]'\n")
    program.chmod(0o700)
    with pytest.raises(vmm.Unavailable, match=r"does not give the free memory.*N/A"):
        _deep_sleep.begin()
    assert not _deep_sleep.is_asleep()
    assert buffer.read() == b"\7" * MIB


def test_each_call_that_needs_the_driver_ends_the_sleep(arena):
    buffers = [filled_buffer(arena, 2 * MIB, 7) for _ in range(2)]
    residency = vmm.Residency(arena)
    residency.add("model", "model")
    with residency.acquire("model"):
        buffers.insert(0, filled_buffer(arena, MIB, 8, "model"))
    residency.sleep("model")
    arena.set_properties("shared", shareable=True)
    shared = filled_buffer(arena, MIB, 9, "shared")
    sender, receiver = socket.socketpair()
    arena.export_buffer(shared, sender)
    for call in (
        lambda: arena.allocate(2 * MIB),
        lambda: vmm.Arena(backend="gpu"),
        lambda: residency.acquire("model").end(),
        lambda: arena.import_buffer(receiver),
        lambda: arena.pause("a"),
        lambda: arena.resume_async("a").wait(),
        buffers.pop,
    ):
        _deep_sleep.begin()
        assert arena.stats().live_buffers == 4
        assert _deep_sleep.is_asleep()
        call()
        assert not _deep_sleep.is_asleep()
    with residency.acquire("model"):
        assert [buffer.read(size=1) for buffer in buffers] == [b"\x08", b"\7"]
    assert arena.stats("a").resident_bytes == 2 * MIB


def test_a_thread_that_keeps_calling_is_never_left_waiting(arena):
    stop, calls = threading.Event(), []

    def keep_calling():
        while not stop.is_set():
            calls.append(arena.device.memory_info())

    thread = threading.Thread(target=keep_calling)
    thread.start()
    for _ in range(3):
        _deep_sleep.begin()
        seen = len(calls)
        while len(calls) < seen + 2:
            time.sleep(0.001)
    stop.set()
    thread.join()
    assert not _deep_sleep.is_asleep()


def test_a_use_of_pytorch_waits_for_room_to_end_the_sleep(arena):
    tensor = filled(MIB, 7)
    with Neighbour() as other, ThreadPoolExecutor() as pool:
        vmm.torch.pause(deep=True)
        other("leave_free(200)")
        copy = pool.submit(tensor.cpu)
        assert wait([copy], timeout=0.7).not_done
        other("give_back()")
        assert copy.result().unique().tolist() == [7]


@pytest.mark.parametrize("use", ["cpu", "clone"])
def test_ctrl_c_ends_the_wait_of_pytorch_and_leaves_the_sleep_as_it_was(arena, use):
    def interrupt():
        """From another process, since the waiting call may hold the GIL."""
        return subprocess.Popen(["sh", "-c", f"sleep 1; kill -INT {os.getpid()}"])

    def use_and_return_to_python():
        try:
            getattr(tensor, use)()
        finally:
            time.sleep(0)

    tensor = filled(MIB, 7)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Neighbour() as other:
        vmm.torch.pause(deep=True)
        other("leave_free(200)")
        for _ in range(2):
            with interrupt(), pytest.raises(KeyboardInterrupt):
                use_and_return_to_python()
            assert _deep_sleep.is_asleep()
        other("give_back()")
        assert tensor.clone().cpu().unique().tolist() == [7]


def test_a_forked_child_is_not_asleep_and_leaves_its_parent_so(arena):
    _deep_sleep.begin()
    if (child := os.fork()) == 0:
        _deep_sleep.end()
        os._exit(_deep_sleep.is_asleep())
    assert os.waitpid(child, 0)[1] == 0
    assert _deep_sleep.is_asleep()
    _deep_sleep.end()


@pytest.mark.parametrize("begin", ["vmm._deep_sleep.begin()", "vmm.torch.pause(deep=True)"])
def test_a_process_exits_with_its_status_where_there_is_no_room_to_wake(arena, tmp_path, begin):
    program = """
import ctypes, sys, torch, vmm.torch
buffer = vmm.Arena(backend="gpu").allocate("2MiB")
tensor, graph, event = torch.ones(9).cuda(), torch.cuda.CUDAGraph(), torch.cuda.Event()
with torch.cuda.graph(graph):
    copy = tensor.clone()
event.record()
waits = ctypes.CDLL("libcuda.so.1").cuCtxSynchronize
ctypes.CDLL(None).__cxa_atexit(waits, None, None)
unflushed = open(sys.argv[1], "w")
unflushed.write("kept")
exec(sys.argv[2])
print("asleep", flush=True)
sys.stdin.read()
sys.exit(42)
"""
    command = [sys.executable, "-c", program, tmp_path / "output", begin]
    pipe = subprocess.PIPE
    with Neighbour() as other, subprocess.Popen(command, stdin=pipe, stdout=pipe) as sleeper:
        try:
            assert sleeper.stdout.readline() == b"asleep\n"
            other("leave_free(200)")
            sleeper.stdin.close()
            assert sleeper.wait(60) == 42
        finally:
            sleeper.kill()
    assert (tmp_path / "output").read_text() == "kept"
