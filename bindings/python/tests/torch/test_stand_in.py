"""The CUDA stand-in fails where a GPU fails. If it did not, the tests on it would prove nothing."""

import ctypes
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
from support import (
    MIB,
    device_bytes_in_use,
    driver,
    fill,
    filled,
    held,
    holds,
    is_rdma_capable,
    runtime,
    torch,
)

import vmm

pytestmark = pytest.mark.stand_in

INVALID_VALUE, NOT_INITIALIZED, INVALID_DEVICE, CAPTURE_UNSUPPORTED = 1, 3, 101, 900


def illegal_access():
    return pytest.raises(RuntimeError, match="illegal memory access")


def arena_tensor(arena, tag, size=2 * MIB):
    return torch.from_dlpack(arena.allocate(size, tag))


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def cuda_malloc():
    return runtime().cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(MIB))


@pytest.fixture
def arena():
    return vmm.Arena(backend="gpu")


def test_fills_and_copies_move_bytes():
    tensor = filled(3 * MIB, 7)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == 1
    assert holds(tensor.clone(), 7)
    tensor[-1:].copy_(torch.tensor([8], dtype=torch.uint8))
    assert not holds(tensor, 7)
    pinned = torch.full((3 * MIB,), 9, dtype=torch.uint8).pin_memory()
    assert pinned.is_pinned()
    assert not tensor.cpu().is_pinned()
    assert holds(tensor.copy_(pinned, non_blocking=True), 9)


def test_the_device_describes_itself():
    device = torch.cuda.get_device_properties()
    assert (device.major, device.total_memory) == (9, 4096 * MIB)
    assert (device.multi_processor_count, device.max_threads_per_multi_processor) == (132, 2048)


def test_an_arena_has_no_kernels(arena):
    with pytest.raises(vmm.Unavailable, match="need kernels"):
        arena.configure("a", pack=True)


def test_copies_and_fills_of_unmapped_memory_are_refused(arena):
    tensor = fill(arena_tensor(arena, "a"), 1)
    arena.pause()
    with pytest.raises(RuntimeError, match="invalid argument"):
        tensor.cpu()
    with pytest.raises(RuntimeError, match=f"CUDA error {INVALID_VALUE} "):
        fill(tensor, 2)
    arena.resume()
    assert holds(tensor, 1)


def test_read_only_memory_can_only_be_read(arena):
    tensor = fill(arena_tensor(arena, "a"), 1)
    arena.freeze("a")
    with pytest.raises(RuntimeError, match="invalid argument"):
        tensor.copy_(filled(2 * MIB, 2))
    assert holds(tensor, 1)


def test_work_faults_if_its_memory_is_unmapped_before_it_runs():
    tensor = filled(20 * MIB, 1)
    with held(torch.cuda.current_stream()):
        fill(tensor, 2)
        address, size = ctypes.c_uint64(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        assert driver().cuda_stand_in_revoke_access(address, size) == 0
    for _ in range(2):
        with illegal_access():
            torch.cuda.synchronize()


def test_streams_run_apart_until_an_event_orders_them():
    tensor = filled(MIB, 1)
    torch.cuda.synchronize()
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with held(first):
        with torch.cuda.stream(first):
            fill(tensor, 2)
        event = first.record_event()
        second.wait_event(event)
        with torch.cuda.stream(second):
            copy = tensor.clone()
        assert holds(tensor, 1)
        assert not event.query()
        assert not second.query()
    second.synchronize()
    assert event.query()
    assert holds(copy, 2)


def test_a_graph_runs_at_each_replay_and_not_before():
    source, target = filled(MIB, 1), filled(MIB, 0)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        made = filled(MIB, 5)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            target.copy_(source)
        torch.cuda.current_stream().wait_stream(side)
    torch.cuda.synchronize()
    assert holds(target, 0)
    for value in (2, 3):
        fill(source, value)
        graph.replay()
        assert holds(target, value)
    assert holds(made, 5)


@pytest.mark.parametrize("change", ["pause", "freeze"])
def test_a_replay_faults_on_memory_that_it_cannot_write(arena, change):
    tensor = arena_tensor(arena, "a")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fill(tensor, 1)
    arena.pause()
    arena.resume()
    graph.replay()
    assert holds(tensor, 1)
    getattr(arena, change)("a")
    graph.replay()
    with illegal_access():
        torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("mode", "call", "breaks"),
    [
        ("global", "allocate", True),
        ("global", "allocate on another thread", True),
        ("thread_local", "allocate", True),
        ("thread_local", "allocate on another thread", False),
        ("relaxed", "allocate", False),
        ("relaxed", "synchronize", True),
        ("global", "query an event", True),
        ("relaxed", "query an event", False),
    ],
)
def test_calls_that_break_a_capture(mode, call, breaks):
    event = torch.cuda.current_stream().record_event()
    event.synchronize()
    function = {
        "allocate": cuda_malloc,
        "allocate on another thread": lambda: on_another_thread(cuda_malloc),
        "synchronize": runtime().cudaDeviceSynchronize,
        "query an event": lambda: runtime().cudaEventQuery(ctypes.c_void_p(event.cuda_event)),
    }[call]
    stream = ctypes.c_void_p(torch.cuda.Stream().cuda_stream)
    modes = ["global", "thread_local", "relaxed"]
    assert runtime().cudaStreamBeginCapture(stream, modes.index(mode)) == 0
    assert function() == (CAPTURE_UNSUPPORTED if breaks else 0)
    assert bool(runtime().cudaStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))) == breaks


PRODUCTS = {"mm": lambda a: a @ a, "addmm": lambda a: torch.addmm(a[0], a, a)}
each_product = pytest.mark.parametrize("product", PRODUCTS.values(), ids=list(PRODUCTS))
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@each_product
@each_type
def test_a_product_faults_on_an_unmapped_operand(arena, product, dtype):
    matrix = arena_tensor(arena, "a").view(dtype)[: 64 * 64].view(64, 64)
    product(matrix)
    torch.cuda.synchronize()
    arena.pause()
    product(matrix)
    with illegal_access():
        torch.cuda.synchronize()


@each_product
@each_type
def test_a_replayed_product_writes_to_its_workspace_and_faults_without_it(product, dtype):
    # The result is so large that no workspace shares its segment.
    matrix = torch.empty(4096, 4096, dtype=dtype, device="cuda")
    torch.cuda.current_blas_handle()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = product(matrix)
    graph.replay()
    torch.cuda.synchronize()
    segments = torch.cuda.memory_snapshot()
    (workspace,) = [s for s in segments if ctypes.string_at(s["address"], 1) == b"\xff"]
    assert not 0 <= result.data_ptr() - workspace["address"] < workspace["total_size"]
    address, size = ctypes.c_uint64(workspace["address"]), ctypes.c_size_t(workspace["total_size"])
    assert driver().cuda_stand_in_revoke_access(address, size) == 0
    graph.replay()
    with illegal_access():
        torch.cuda.synchronize()


def test_cublas_cannot_start_inside_a_capture():
    stream = torch.cuda.Stream()
    assert runtime().cudaStreamBeginCapture(ctypes.c_void_p(stream.cuda_stream), 0) == 0
    with pytest.raises(RuntimeError, match="CUBLAS_STATUS_NOT_INITIALIZED"):
        torch.cuda.current_blas_handle()


@pytest.mark.parametrize("operand", range(3))
def test_an_elementwise_kernel_faults_on_an_unmapped_tensor(arena, operand):
    tensors = [arena_tensor(arena, str(index)) for index in range(3)]
    torch.add(tensors[1], tensors[2], out=tensors[0])
    torch.cuda.synchronize()
    arena.pause(str(operand))
    torch.add(tensors[1], tensors[2], out=tensors[0])
    with illegal_access():
        torch.cuda.synchronize()


def test_autograd_runs_on_its_own_thread():
    layer = torch.nn.Linear(64, 64, device="cuda")
    threads = []
    layer.weight.register_hook(lambda _: threads.append(threading.get_ident()))
    layer(torch.randn(8, 64, device="cuda")).relu().sum().backward()
    assert layer.weight.grad.is_cuda
    assert len(threads) == 1
    assert threads[0] != threading.get_ident()


@pytest.mark.isolated(VMM_CUDA_STAND_IN_MIB=str(1 << 20))
def test_the_capacity_is_exact_and_untouched_memory_costs_the_host_nothing():
    capacity = 1 << 40
    tensor = torch.empty(capacity - 2 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info() == (2 * MIB, capacity)
    assert device_bytes_in_use() == tensor.nbytes
    with pytest.raises(torch.OutOfMemoryError):
        filled(20 * MIB, 0)
    del tensor
    torch.cuda.empty_cache()
    assert device_bytes_in_use() == 0
    assert driver().cuda_stand_in_take_peak_bytes() == capacity - 2 * MIB
    assert driver().cuda_stand_in_take_peak_bytes() == 0


@pytest.mark.parametrize(
    "reused",
    [False, pytest.param(True, marks=pytest.mark.isolated(VMM_CUDA_STAND_IN_REUSE_ADDRESSES="1"))],
)
def test_freed_addresses_are_used_again_only_on_request(reused):
    address = filled(MIB, 0).data_ptr()
    torch.cuda.empty_cache()
    assert (filled(MIB, 0).data_ptr() == address) == reused


@pytest.mark.isolated(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
def test_expandable_segments_grow_and_shrink():
    tensors = [filled(30 * MIB, value) for value in range(3)]
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    assert all(holds(tensor, value) for value, tensor in enumerate(tensors))
    tensors.clear()
    torch.cuda.empty_cache()
    assert device_bytes_in_use() == 0


@pytest.mark.isolated(VMM_CUDA_STAND_IN_DEVICES="2")
def test_each_thread_has_its_own_device_and_last_error():
    assert torch.cuda.device_count() == 2
    torch.cuda.set_device(1)
    tensor = filled(20 * MIB, 1)
    assert [torch.cuda.mem_get_info(device)[0] // MIB for device in (0, 1)] == [4096, 4076]
    assert holds(tensor.to("cuda:0"), 1)
    assert on_another_thread(torch.cuda.current_device) == 0
    assert runtime().cudaSetDevice(2) == INVALID_DEVICE
    assert on_another_thread(runtime().cudaGetLastError) == 0
    assert [runtime().cudaGetLastError() for _ in range(2)] == [INVALID_DEVICE, 0]


def test_memory_is_rdma_capable_only_if_it_was_created_so(arena):
    arena.set_properties("b", rdma=True)
    assert [is_rdma_capable(arena_tensor(arena, tag)) for tag in "ab"] == [False, True]


@pytest.mark.isolated(VMM_CUDA_STAND_IN_RDMA="0")
def test_rdma_can_be_unsupported(arena):
    def allocate():
        arena.set_properties("a", rdma=True)
        arena.allocate(MIB, "a")

    with pytest.raises(vmm.Error, match=r"(?i)rdma"):
        allocate()


READ_SHARED = """
import pickle, sys
from support import holds
assert holds(pickle.load(sys.stdin.buffer), 7)
"""


def test_shared_memory_stays_until_its_reader_is_done_and_it_is_collected(arena):
    message = bytes(ForkingPickler.dumps(filled(20 * MIB, 7)))
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    assert device_bytes_in_use() == 20 * MIB
    subprocess.run([sys.executable, "-c", READ_SHARED], input=message, check=True)
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    assert device_bytes_in_use() == 0

    mapped = arena_tensor(arena, "a")
    handle = ctypes.create_string_buffer(64)
    error = runtime().cudaIpcGetMemHandle(handle, ctypes.c_void_p(mapped.data_ptr()))
    assert error == INVALID_VALUE


def test_a_forked_child_cannot_use_the_device():
    tensor = filled(MIB, 1)
    child = os.fork()
    if child == 0:
        os._exit(cuda_malloc())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == NOT_INITIALIZED
    assert holds(tensor, 1)
