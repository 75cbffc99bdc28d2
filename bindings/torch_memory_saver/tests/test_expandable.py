"""PyTorch's expandable segments under TMS_INIT_ENABLE."""

import ctypes
import threading

import pytest
from support import MIB, filled, holds, torch
from tensors import empty, stats, tag_of

import vmm
from torch_memory_saver import torch_memory_saver as saver

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.preload,
    pytest.mark.isolated(TMS_INIT_ENABLE="1", TMS_INIT_ENABLE_CPU_BACKUP="1"),
]
expandable = pytest.mark.isolated(
    PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb:512, expandable_segments:True"
)


def is_expandable(tensor):
    return any(
        each["is_expandable"] and 0 <= tensor.data_ptr() - each["address"] < each["total_size"]
        for each in torch.cuda.memory_snapshot()
    )


def settings():
    found = torch.cuda.memory._snapshot()["allocator_settings"]
    return found["expandable_segments"], found["max_split_size"]


@expandable
def test_they_pause_and_grow_again_after_a_resume():
    made = [filled(64 * MIB, 1), filled(100, 2)]
    for value in (3, 4):
        reserved = torch.cuda.memory_reserved()
        saver.pause()
        assert (stats().resident_bytes, stats().paused_bytes) == (0, reserved)
        saver.resume()
        assert settings() == (True, 512 * MIB)
        made.append(filled(50 * MIB, value))
    assert all(map(holds, made, (1, 2, 3, 4)))
    assert all(is_expandable(each) and tag_of(each) == "default/cpu" for each in made)


def test_they_can_be_turned_on_later():
    before = filled(32 * MIB, 1)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    after = filled(32 * MIB, 2)
    saver.pause()
    assert (is_expandable(after), stats().paused_bytes) == (True, 72 * MIB)
    saver.resume()
    assert all(map(holds, (before, after), (1, 2)))


@expandable
def test_pages_are_given_back_while_resident_and_while_paused():
    first, second, third, last = (filled(40 * MIB, value) for value in range(4))
    del first
    torch.cuda.empty_cache()
    assert stats().resident_bytes == 120 * MIB
    saver.pause()
    del third
    saver.resume()
    assert stats().resident_bytes == torch.cuda.memory_reserved() == 80 * MIB
    assert all(map(holds, (second, last, filled(80 * MIB, 5)), (1, 3, 5)))


@expandable
def test_a_tensor_that_is_made_while_paused_is_ordinary():
    kept = [filled(size, 1) for size in (100, 4 * MIB)]
    saver.pause()
    meanwhile = [filled(size, 2) for size in (100, 4 * MIB, 64 * MIB)]
    assert not any(map(tag_of, meanwhile))
    saver.resume()
    assert all(map(holds, kept + meanwhile, (1, 1, 2, 2, 2)))
    assert is_expandable(empty(4 * MIB))


@expandable
def test_pausing_another_tag_leaves_them_in_use():
    before = empty(MIB)
    with saver.region("kv"):
        kv = empty(MIB)
    saver.pause("kv")
    assert [*map(is_expandable, (before, kv, empty(64 * MIB)))] == [True, False, True]


@expandable
def test_growth_after_a_pause_from_c_is_an_error_and_loses_nothing():
    tensor = filled(40 * MIB, 1)
    assert ctypes.CDLL(None).tms_pause(b"") == 0
    with pytest.raises(RuntimeError):
        empty(64 * MIB)
    saver.resume()
    assert all(map(holds, (tensor, filled(64 * MIB, 2)), (1, 2)))


@expandable
@pytest.mark.stand_in
@pytest.mark.parametrize("margin", [0, 512 * MIB])
def test_running_out_of_memory_is_pytorchs_ordinary_error(margin):
    tensor = filled(40 * MIB, 1)
    saver.memory_margin_bytes = margin
    with pytest.raises(torch.OutOfMemoryError):
        empty(torch.cuda.mem_get_info()[0] - margin + 64 * MIB)
    assert stats().resident_bytes == 40 * MIB
    assert all(map(holds, (tensor, filled(64 * MIB, 2)), (1, 2)))


@expandable
def test_a_graph_replays():
    source, graph = filled(32 * MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        copy = source.clone()
    saver.pause()
    assert (stats().resident_bytes, tag_of(copy)) == (0, "default/cpu")
    saver.resume()
    graph.replay()
    assert holds(copy, 1)


@expandable
def test_another_thread_allocates_throughout():
    tensor, is_over, count = filled(40 * MIB, 1), threading.Event(), []

    def allocate():
        while not is_over.is_set():
            count.append(empty((len(count) % 7 + 1) * 9 * MIB).numel())
        count.append(None)

    thread = threading.Thread(target=allocate)
    thread.start()
    for _ in range(20):
        saver.pause()
        saver.resume()
    is_over.set()
    thread.join()
    assert count[-1] is None
    assert holds(tensor, 1)


@expandable
def test_a_limit_on_the_tag_is_pytorchs_ordinary_error_too():
    tensor, arena = filled(40 * MIB, 1), vmm.Arena.of_process()
    arena.set_limit("default/cpu", 100 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        empty(400 * MIB)
    assert stats().resident_bytes == 40 * MIB
    assert all(map(holds, (tensor, filled(60 * MIB, 2)), (1, 2)))


@expandable
@pytest.mark.parametrize("setting", ["interesting_region", "enable_cpu_backup"])
def test_they_do_not_grow_for_a_thread_that_has_asked_for_other_memory(setting):
    tensor, set_to = filled(40 * MIB, 1), getattr(ctypes.CDLL(None), f"tms_set_{setting}")
    set_to(False)
    with pytest.raises(RuntimeError):
        empty(64 * MIB)
    set_to(True)
    assert all(map(holds, (tensor, filled(64 * MIB, 2)), (1, 2)))


@expandable
def test_a_plain_graph_inside_disable_stays_resident():
    tensor, graph = filled(MIB, 1), torch.cuda.CUDAGraph()
    with saver.disable():
        source = filled(32 * MIB, 2)
        with torch.cuda.graph(graph):
            copy = source.clone()
    with pytest.warns(UserWarning, match="outside the tag"):
        saver.pause()
    graph.replay()
    assert (tag_of(tensor), holds(copy, 2)) == ("default/cpu", True)


@expandable
@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_DEVICES="2")
def test_a_peer_keeps_its_access_and_a_capture_can_grow_them_afterwards():
    tensor, graph = filled(4 * MIB, 1), torch.cuda.CUDAGraph()
    tensor.copy_(tensor.to("cuda:1"))
    with torch.cuda.graph(graph):
        copy = tensor.clone()
    saver.pause()
    saver.resume()
    graph.replay()
    assert holds(copy.to("cuda:1"), 1)
