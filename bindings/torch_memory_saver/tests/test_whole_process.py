"""TMS_INIT_ENABLE, where PyTorch's own cache is pausable and programs work on while paused."""

import gc
import sys
import threading

import pytest
from support import MIB, filled, holds, torch
from tensors import Product, empty, resident_bytes, stats, tag_of

import vmm.torch
from torch_memory_saver import torch_memory_saver as saver

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.preload,
    pytest.mark.isolated(TMS_INIT_ENABLE="1", TMS_INIT_ENABLE_CPU_BACKUP="1"),
]


def plain_bytes():
    """What PyTorch holds outside every tag."""
    return torch.cuda.memory_reserved() - stats().live_bytes


def test_a_whole_process_pauses_and_works_on_in_disable():
    made = [filled(64 * MIB, 1), filled(100, 2)]
    thread = threading.Thread(target=lambda: made.append(filled(32 * MIB, 3)))
    thread.start()
    thread.join()
    assert all(map(tag_of, made))
    for _ in range(2):
        saver.pause()
        assert (stats().resident_bytes, stats().paused_bytes) == (0, 98 * MIB)
        reserved = torch.cuda.memory_reserved()
        with saver.disable():
            assert holds(filled(64 * MIB, 4), 4)
        assert torch.cuda.memory_reserved() == reserved
        assert holds(filled(100, 5), 5)
        saver.resume()
        assert all(map(holds, made, (1, 2, 3)))
    assert tag_of(filled(128 * MIB, 6))
    saver.pause()
    sys.left_for_exit = made, torch.cuda.MemPool()


def test_pytorchs_allocator_works_as_ever_while_paused():
    weights, pool = filled(MIB, 1), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        empty(16 * MIB)
    saver.pause()
    del pool
    gc.collect()
    empty(256 * MIB)
    used = empty(64 * MIB)
    used.record_stream(torch.cuda.Stream())
    del used
    torch.cuda.empty_cache()
    assert (plain_bytes(), stats().paused_bytes) == (0, 2 * MIB)
    torch.cuda.set_per_process_memory_fraction(400 * MIB / torch.cuda.mem_get_info()[1])
    empty(256 * MIB)
    empty(300 * MIB)  # It fits once the first is given back.
    saver.resume()
    assert holds(weights, 1)


@pytest.mark.parametrize("size", [512, 4 * MIB, 32 * MIB])
@pytest.mark.parametrize("used_on_another_stream", [False, True])
def test_a_block_that_is_freed_while_paused_is_not_handed_out(size, used_on_another_stream):
    neighbour, tensor = filled(size, 1), filled(size, 2)
    if used_on_another_stream:
        tensor.record_stream(torch.cuda.Stream())
    saver.pause()
    del tensor
    meanwhile = [filled(size, 3), filled(size, 4)]
    assert [*map(tag_of, meanwhile)] == [None, None]
    saver.resume()
    assert all(map(holds, (neighbour, *meanwhile), (1, 3, 4)))
    assert torch.cuda.memory_allocated() == 3 * size
    assert resident_bytes() <= max(size, 20 * MIB)


@pytest.mark.parametrize("size", [512, 4 * MIB])
def test_a_tensor_that_was_made_while_paused_draws_no_later_one_out_of_the_tag(size):
    made = [empty(size)]
    for _ in range(2):
        saver.pause()
        made.append(empty(size))
        saver.resume()
        made.append(empty(size))
    assert [*map(tag_of, made)] == ["default/cpu", None, "default/cpu", None, "default/cpu"]
    assert made[3].data_ptr() == made[1].data_ptr() + size


def test_a_tiny_tensor_needs_few_placeholders():
    kept = [empty(MIB) for _ in range(40)][::2]
    saver.pause()
    assert tag_of(empty(4)) is None
    assert torch.cuda.memory_stats()["allocation.all.current"] < 10 * len(kept)


def test_disable_leaves_the_cache_of_others_alone():
    empty(64 * MIB)
    with saver.disable():
        empty(32 * MIB)
    assert torch.cuda.memory_reserved() == 64 * MIB


def test_a_tag_reuses_its_free_blocks_although_tensors_are_made_while_paused():
    kept = []
    for number in range(50):
        kept.append(filled(4, number))
        saver.pause()
        assert holds(filled(4, 9), 9)
        saver.resume()
    assert torch.cuda.memory_reserved() == resident_bytes() == 2 * MIB
    assert all(map(holds, kept, range(50)))


@pytest.mark.parametrize("capture", [torch.cuda.graph, saver.cuda_graph], ids=["plain", "saver"])
def test_products_work_while_paused_and_little_stays(capture):
    product, graph, stream = Product(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    product()
    with torch.cuda.stream(stream):
        product()
    with capture(graph, stream=stream):
        results = product()
    for _ in range(2):
        saver.pause()
        assert resident_bytes() + plain_bytes() <= 2 * MIB
        with saver.disable():
            Product()()
            torch.cuda.synchronize()
        assert resident_bytes() + plain_bytes() <= 2 * MIB
        saver.resume()
        graph.replay()
        product()
        torch.cuda.synchronize()
    assert tag_of(results[0])


def test_a_graph_can_be_captured_while_an_earlier_one_is_paused():
    neighbour, graphs = filled(512, 1), [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    with torch.cuda.graph(graphs[0]):
        filled(32 * MIB, 2)
    assert vmm.torch.stats().tensor_bytes == neighbour.nbytes
    saver.pause()
    with saver.cuda_graph(graphs[1], tag="later"):
        result = filled(512, 3)
    graphs[1].replay()
    assert holds(result, 3)


def test_a_product_works_while_paused_without_disable():
    Product()()
    saver.pause()
    assert tag_of(Product()()[0]) is None
    torch.cuda.synchronize()


@pytest.mark.kernels
def test_compiled_functions_and_random_graphs_work_before_during_and_after_a_pause():
    def check(compiled, factor):
        for _ in range(3):
            assert compiled(factor)[0, 0].item() == 2 * 65536

    graph, awake = torch.cuda.CUDAGraph(), Product().factor
    with torch.cuda.graph(graph):
        drawn = torch.rand(1000, device="cuda")
    compiled = torch.compile(lambda x: x @ x.T * 2, mode="reduce-overhead")
    check(compiled, awake)
    saver.pause()
    with saver.disable():
        meanwhile = torch.cuda.CUDAGraph()
        with torch.cuda.graph(meanwhile):
            drawn_meanwhile = torch.rand(1000, device="cuda")
        meanwhile.replay()
    saver.resume()
    check(compiled, awake)
    check(torch.compile(lambda x: 2 * (x @ x.T), mode="reduce-overhead"), awake)
    graph.replay()
    assert [round(each.mean().item(), 1) for each in (drawn, drawn_meanwhile)] == [0.5, 0.5]
