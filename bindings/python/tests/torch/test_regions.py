"""vmm.torch. Tests run side by side, so none looks at the device's free memory."""

import contextlib
import os
import sys
import threading

import pytest
from support import MIB, filled, holds, torch
from tensors import tag_of

import vmm.torch

pytestmark = pytest.mark.gpu


@pytest.mark.kernels
def test_each_option_brings_the_tensors_back(tmp_path):
    for number, options in enumerate(
        [
            {},
            {"contents": "frozen"},
            {"storage": "disk", "directory": tmp_path},
            {"detect_changes": True, "pack": True, "verify": True},
        ]
    ):
        tag = str(number)
        with vmm.torch.region(tag, **options):
            weights = torch.randn(40 * MIB, dtype=torch.bfloat16, device="cuda")
        expected = weights.cpu()
        for _ in range(2):
            report = vmm.torch.pause(tag)
            assert (report.kept_bytes, vmm.torch.stats(tag).resident_bytes) == (80 * MIB, 0)
            vmm.torch.resume(tag)
            assert torch.equal(weights.cpu(), expected), options
    assert report.saved_bytes == 0
    assert vmm.torch.stats(tag).backup_bytes < 60 * MIB


def test_a_block_freed_in_one_tag_is_not_reused_in_another():
    with vmm.torch.region("a"):
        filled(4 * MIB, 1)
        with vmm.torch.region("b"):
            nested = filled(4 * MIB, 2)
            with vmm.torch.region("a"):
                again = filled(100, 3)
        outer = filled(100, 4)
    with vmm.torch.region("b"):
        later = filled(4 * MIB, 5)
    outside = filled(4 * MIB, 6)
    assert [*map(tag_of, (nested, again, outer, later, outside))] == ["b", "a", "a", "b", None]
    vmm.torch.pause("a")
    assert holds(nested, 2)
    assert holds(later, 5)


def test_a_paused_tag_makes_no_tensor():
    with vmm.torch.region("a"):
        neighbour = filled(100, 1)
        filled(100, 2)
    vmm.torch.pause("a")
    with pytest.raises(RuntimeError, match='"a" is paused'), vmm.torch.region("a"):
        filled(100, 3)
    vmm.torch.resume("a")
    with vmm.torch.region("a"):
        filled(100, 4)
        vmm.torch.pause("a")
        with pytest.raises(RuntimeError, match='"a" is paused'):
            filled(100, 5)
        vmm.torch.resume("a")
        later = filled(100, 6)
    assert tag_of(later) == "a"
    assert holds(later, 6)
    assert holds(neighbour, 1)


@pytest.mark.kernels
def test_only_live_tensors_are_backed_up_and_dead_blocks_can_be_returned():
    with vmm.torch.region("model"):
        layers = [torch.nn.Linear(size, size, device="cuda") for size in (4096, 1024, 4096, 256)]
        model = torch.nn.Sequential(*layers).to(torch.bfloat16)
    live = sum(parameter.nbytes for parameter in model.parameters())
    expected = [parameter.cpu() for parameter in model.parameters()]
    before = vmm.torch.stats("model")
    assert live <= before.tensor_bytes < live + MIB
    assert before.dead_bytes == before.resident_bytes - before.tensor_bytes > live
    returned = vmm.torch.trim("model")
    assert returned == before.dead_bytes - vmm.torch.stats("model").dead_bytes >= 64 * MIB
    assert vmm.torch.pause("model").kept_bytes == before.tensor_bytes
    vmm.torch.resume("model")
    assert all(map(torch.equal, (parameter.cpu() for parameter in model.parameters()), expected))


@pytest.mark.parametrize(
    "variable",
    [
        pytest.param(name, marks=pytest.mark.isolated(**{name: "expandable_segments:True"}))
        for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    ],
)
def test_regions_pause_beside_expandable_segments(variable):
    assert variable in os.environ
    outside = filled(32 * MIB, 1)
    with vmm.torch.region():
        inside = filled(32 * MIB, 2)
    assert vmm.torch.pause().released_bytes == 32 * MIB
    assert holds(outside, 1)
    vmm.torch.resume()
    assert holds(inside, 2)


@pytest.mark.kernels
def test_graphs_replay_after_their_memory_was_paused():
    with vmm.torch.region("weights"):
        source = filled(32 * MIB, 1)
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with vmm.torch.graph(first, "graph", contents="poison"):
        middle = (source + 1) * 2
    with vmm.torch.region("other"), vmm.torch.graph(second, "graph", pool=first.pool()):
        result = middle + 3
    assert (tag_of(result), second.pool()) == ("graph", first.pool())
    assert vmm.torch.pause("graph").released_bytes == 64 * MIB
    vmm.torch.pause()
    assert vmm.torch.stats().resident_bytes == 0
    vmm.torch.resume()
    first.replay()
    second.replay()
    assert holds(result, 7)
    del first, second, middle, result
    assert vmm.torch.trim("graph") == 64 * MIB


@pytest.mark.kernels
def test_a_region_inside_a_capture_keeps_what_the_graph_uses():
    source, graph = filled(32 * MIB, 1), torch.cuda.CUDAGraph()
    vmm.torch.arena()
    with torch.cuda.graph(graph), vmm.torch.region("graph"):
        result = (source + 1) * 2
        with pytest.raises(vmm.InvalidState, match="captured"):
            vmm.torch.pause()
    assert vmm.torch.pause().released_bytes == 64 * MIB
    vmm.torch.resume()
    graph.replay()
    assert holds(result, 4)


def test_tensors_can_die_on_another_thread_and_at_exit_while_paused():
    with vmm.torch.region():
        tensors = [filled(32 * MIB, 1), filled(32 * MIB, 2)]
    vmm.torch.pause()
    thread = threading.Thread(target=lambda: (tensors.pop(), None)[1])
    thread.start()
    thread.join()
    torch.cuda.empty_cache()
    assert vmm.torch.stats().paused_bytes == 32 * MIB
    sys.left_for_exit = tensors


def test_threads_have_regions_of_their_own():
    barrier, tags = threading.Barrier(3, timeout=60), {}

    def work(number, tag):
        with vmm.torch.region(tag) if tag else contextlib.nullcontext():
            barrier.wait()
            tags[number] = tag_of(filled(100, 1))
            barrier.wait()

    threads = [threading.Thread(target=work, args=pair) for pair in enumerate(["a", "a", None])]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert tags == {0: "a", 1: "a", 2: None}


def test_out_of_memory_is_torchs_and_can_be_tried_again():
    vmm.torch.arena(quota=vmm.Quota("64MiB"))
    with vmm.torch.region("a"):
        first = filled(64 * MIB, 1)
    with pytest.raises(torch.OutOfMemoryError), vmm.torch.region("b"):
        filled(64 * MIB, 2)
    vmm.torch.pause("a")
    with vmm.torch.region("b"):
        second = filled(64 * MIB, 2)
    with pytest.raises(torch.OutOfMemoryError, match="quota") as caught:
        vmm.torch.resume("a")
    assert caught.value.resource == "quota"
    vmm.torch.swap("b", "a")
    assert holds(first, 1)
    vmm.torch.swap("a", "b")
    assert holds(second, 2)


@pytest.mark.kernels
def test_a_kept_tensor_outlasts_its_tag_and_running_work_is_saved():
    with vmm.torch.region("kv", contents="poison"):
        scale, cache = filled(4, 1), filled(100, 2)
    vmm.torch.keep(scale)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        scale.fill_(3)
    vmm.torch.pause()
    vmm.torch.resume()
    assert holds(scale, 3)
    assert holds(cache, 255)


@pytest.mark.kernels
def test_a_buffer_becomes_a_tensor_and_host_memory_is_pinned():
    arena = vmm.Arena(backend="gpu")
    buffer = arena.allocate("4MiB")
    tensor = torch.from_dlpack(buffer).fill_(5)
    assert (tensor.is_cuda, tensor.data_ptr()) == (True, buffer.data)
    arena.pause()
    arena.resume()
    host = torch.zeros(4 * MIB, dtype=torch.uint8)
    with arena.device.register_host(host.numpy()):
        assert host.is_pinned()
        host.copy_(tensor)
    assert holds(host, 5)


@pytest.mark.kernels
def test_cupy_arrays_pause():
    cupy = pytest.importorskip("cupy")
    from vmm.cupy import allocator

    with cupy.cuda.using_allocator(allocator("arrays")):
        array = cupy.empty(4 * MIB, cupy.uint8)
        array.data.memset(7, array.nbytes)
        assert vmm.Arena.of_process().pause("arrays").released_bytes == 4 * MIB
        with pytest.raises(vmm.InvalidState, match="paused"):
            cupy.empty(8)
    vmm.Arena.of_process().resume()
    assert (array.get() == 7).all()
