"""A pause that gives back the context too."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB, driver, filled, holds, on_stand_in, torch

import vmm.torch

pytestmark = pytest.mark.gpu

RUNNING, CHECKPOINTED = 0, 2


def process_state():
    state = ctypes.c_int()
    assert driver().cuCheckpointProcessGetState(os.getpid(), ctypes.byref(state)) == 0
    return state.value


def test_the_context_goes_and_comes_back_with_the_tags():
    outside = filled(MIB, 2)
    with vmm.torch.region("a", retain=True):
        tensor = filled(16 * MIB, 1)
    for _ in range(2):
        vmm.torch.pause(deep=True)
        vmm.torch.pause(deep=True)
        assert process_state() == CHECKPOINTED
        vmm.torch.resume()
        assert process_state() == RUNNING
        assert holds(tensor, 1)
        assert holds(outside, 2)


@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_CHECKPOINTS="0")
def test_the_pause_stands_where_the_driver_cannot_checkpoint():
    with vmm.torch.region("a"):
        tensor = filled(MIB, 1)
    with pytest.raises(vmm.Unavailable, match=r"are paused.*Checkpoint: operation not supported"):
        vmm.torch.pause(deep=True)
    assert (process_state(), vmm.torch.arena().is_paused("a")) == (RUNNING, True)
    vmm.torch.resume()
    assert holds(tensor, 1)


def test_pytorchs_waits_and_queries_are_answered_in_the_sleep():
    streams = [torch.cuda.current_stream(), torch.accelerator.current_stream()]
    events = [torch.cuda.Event(), torch.Event()]
    synchronize = torch.cuda.synchronize
    with vmm.torch.region("a"):
        tensor = filled(MIB, 1)
    for event in events:
        event.record()
    vmm.torch.pause(deep=True)
    for each in [*streams, *events]:
        assert (each.synchronize(), each.query()) == (None, True)
    torch.cuda.synchronize()
    torch.accelerator.synchronize()
    if torch.cuda.device_count() == 1:
        synchronize()  # As imported by its name, or entered by a thread before the sleep.
    assert process_state() == CHECKPOINTED
    vmm.torch.resume()
    assert torch.cuda.synchronize is synchronize
    assert holds(tensor, 1)


def test_another_thread_can_go_on_asking_while_sleeps_begin_and_end():
    stream, is_done = torch.cuda.Stream(), threading.Event()
    event = stream.record_event()
    event.synchronize()

    def keep_asking():
        answers = set()
        while not is_done.wait(0.0001):
            answers |= {stream.query(), event.query()}
            torch.cuda.synchronize()
        return answers

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(keep_asking)
        try:
            for _ in range(2):
                vmm.torch.pause(deep=True)
                vmm.torch.resume()
        finally:
            is_done.set()
    assert asking.result() == {True}


@pytest.mark.stand_in
def test_queries_ask_the_driver_again_after_the_sleep():
    vmm.torch.pause(deep=True)
    vmm.torch.resume()
    stream = torch.cuda.Stream()
    driver().cuda_stand_in_hold_stream(ctypes.c_void_p(stream.cuda_stream))
    event = stream.record_event()
    assert (stream.query(), event.query()) == (False, False)
    driver().cuda_stand_in_release_streams()


def test_what_only_the_driver_can_answer_ends_the_sleep():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    end.record()
    for call in (lambda: start.elapsed_time(end), torch.cuda.empty_cache):
        cached = filled(32 * MIB, 1)
        vmm.torch.pause(deep=True)
        del cached
        assert process_state() == CHECKPOINTED
        call()
        assert process_state() == RUNNING


def test_any_use_of_the_gpu_through_pytorch_ends_the_sleep():
    outside, stream, graph = filled(MIB, 2), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with vmm.torch.region("a"):
        paused = filled(MIB, 1)
    with torch.cuda.graph(graph):
        copy = outside.clone()
    used_elsewhere = [filled(MIB, 3)]
    used_elsewhere[0].record_stream(stream)
    uses = [
        lambda: filled(MIB, 4),
        stream.record_event,  # It holds the GIL.
        used_elsewhere.clear,
        graph.replay,
        outside.cpu,
        lambda: outside.fill_(2),
        lambda: torch.empty(MIB, pin_memory=True),
        lambda: torch.cuda.caching_allocator_alloc(MIB),
        torch.cuda.mem_get_info,
        torch.cuda.is_current_stream_capturing,
        graph.reset,
    ]
    for use in uses if on_stand_in else uses[:4]:  # A deep sleep takes over a second on a GPU.
        vmm.torch.pause("a", deep=True)
        assert process_state() == CHECKPOINTED
        use()
        assert process_state() == RUNNING
    with pytest.raises(vmm.InvalidState, match="paused"):
        paused.cpu()
    vmm.torch.resume()
    assert (holds(paused, 1), holds(outside, 2), holds(copy, 2)) == (True, True, True)


@pytest.mark.stand_in
def test_a_call_that_began_just_before_the_sleep_ends_it():
    tensor = filled(MIB, 1)
    vmm.torch.pause(deep=True)
    vmm.torch.resume()
    with ThreadPoolExecutor() as pool:
        driver().cuda_stand_in_hold_call(1)
        copy = pool.submit(tensor.cpu)
        while not driver().cuda_stand_in_is_call_held():
            time.sleep(0.001)
        vmm.torch.pause(deep=True)
        state = process_state()
        driver().cuda_stand_in_release_call()
        vmm.torch.resume()
    assert (state, copy.result().unique().tolist()) == (RUNNING, [1])


def test_a_process_can_exit_in_a_deep_sleep():
    program = """
import torch, vmm.torch
with vmm.torch.region("a"):
    tensor = torch.ones(1000).cuda()
buffer = vmm.torch.arena().allocate(8, "b")
vmm.torch.pause("a", deep=True)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


def test_every_call_ends_a_deep_sleep(tmp_path):
    vmm.torch.arena().set_properties("shared", shareable=True)
    with vmm.torch.region("shared"):
        tensor = filled(MIB, 1)
    shared, growing = vmm.torch.share({"x": tensor}), vmm.torch.GrowableTensor((8,), "growing")
    shared.open()
    shared.pause()
    residency, stream = vmm.torch.Residency(), torch.cuda.Stream()
    residency.add("model", torch.nn.Linear(8, 8))
    lease, module = residency.acquire("model"), torch.nn.Module()
    with vmm.torch.region("a"):
        pass

    def enter(block):
        with block:
            filled(8, 1)

    def refused(call):
        with pytest.raises(vmm.Error):
            call()

    calls = {
        "adopt": lambda: vmm.torch.adopt(module, "b"),
        "arena": vmm.torch.arena,
        "audit": vmm.torch.audit,
        "freeze": lambda: vmm.torch.freeze("a"),
        "graph": lambda: enter(vmm.torch.graph(torch.cuda.CUDAGraph(), "b", stream=stream)),
        "graph_pool": lambda: enter(vmm.torch.graph_pool("b")),
        "keep": lambda: vmm.torch.keep(tensor),
        "load_file": lambda: refused(lambda: vmm.torch.load_file(tmp_path)),
        "load_model": lambda: refused(lambda: vmm.torch.load_model(module, tmp_path)),
        "offload": lambda: vmm.torch.offload("a"),
        "offload_weights": lambda: refused(lambda: vmm.torch.offload_weights(module, "none")),
        "region": lambda: enter(vmm.torch.region("b")),
        "release": lambda: vmm.torch.release("a", 1),
        "save_ahead": lambda: refused(lambda: vmm.torch.save_ahead("unknown")),
        "share": lambda: vmm.torch.share({"x": tensor}),
        "stream_weights": lambda: refused(lambda: vmm.torch.stream_weights(module, 1)),
        "swap": lambda: vmm.torch.swap("a", []),
        **{
            name: lambda name=name: getattr(vmm.torch, name)("a")
            for name in ("pause", "prepare", "resume", "resume_async", "stats", "trim")
        },
    }
    assert set(calls) == {name for name in vmm.torch.__all__ if name.islower()}
    methods = [
        lambda: enter(lease),
        lambda: residency.sleep("model"),
        lambda: residency.add("other"),
        lambda: growing.resize(4),
        shared.pause,
        shared.resume,
    ]
    # A deep sleep takes over a second on a GPU, and all calls pass the same entry.
    for call in [*calls.values(), *methods] if on_stand_in else [calls["graph"], methods[0]]:
        vmm.torch.pause("a", deep=True)
        call()
        assert process_state() == RUNNING


def test_a_process_that_has_offloaded_memory_keeps_its_context():
    with vmm.torch.region("a"):
        tensor = filled(32 * MIB, 1)
    vmm.torch.offload("a")
    with pytest.raises(vmm.Unavailable, match="has offloaded memory"):
        vmm.torch.pause(deep=True)
    vmm.torch.resume()
    assert holds(tensor, 1)
    vmm.torch.pause(deep=True)
    vmm.torch.resume()
    assert holds(tensor, 1)


def test_a_process_that_has_mapped_shared_tensors_keeps_its_context():
    vmm.torch.arena().set_properties("shared", shareable=True)
    with vmm.torch.region("shared"):
        tensor = filled(MIB, 1)
    shared = vmm.torch.share({"x": tensor})
    opened = shared.open()["x"]
    with pytest.raises(vmm.Unavailable, match="has imported memory"):
        vmm.torch.pause([], deep=True)
    assert holds(opened, 1)
    shared.pause()
    vmm.torch.pause(deep=True)
    vmm.torch.resume()
    shared.resume()
    assert holds(opened, 1)


def try_to_sleep_with_and_without(connection):
    tensor, answers = connection.recv(), []
    for _ in range(2):
        try:
            vmm.torch.pause(deep=True)
            vmm.torch.resume()
            answers.append("slept")
        except vmm.Unavailable as error:
            answers.append(str(error))
        tensor = None  # noqa: F841
    connection.send(answers)


def test_a_process_that_has_received_a_tensor_keeps_its_context():
    context = torch.multiprocessing.get_context("spawn")
    own, theirs = context.Pipe()
    process = context.Process(target=try_to_sleep_with_and_without, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    own.send(tensor := filled(MIB, 1))
    with_it, without_it = own.recv()
    process.join()
    assert "tensors of another process" in with_it
    assert (without_it, holds(tensor, 1)) == ("slept", True)
