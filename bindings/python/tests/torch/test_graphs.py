"""Graphs' pools, and cuBLAS's workspaces. The stand-in faults where a GPU would."""

import gc
import warnings
import weakref

import pytest
from support import MIB, filled, holds, torch
from tensors import Product, empty, resident_bytes, tag_of

import vmm.torch

pytestmark = pytest.mark.gpu


def captured(work, tag=None, **arguments):
    graph = torch.cuda.CUDAGraph()
    with vmm.torch.graph(graph, tag, **arguments) if tag else torch.cuda.graph(graph, **arguments):
        result = work()
    return graph, result


def replay(graph):
    graph.replay()
    torch.cuda.synchronize()


@pytest.mark.parametrize("second", ["b", None])
@pytest.mark.parametrize("event", ["nothing", "clear", "drop"])
def test_a_graph_replays_while_the_tag_of_an_earlier_one_is_paused(event, second):
    product = Product()
    product()
    first = captured(product, "a")
    graph, _ = captured(product, second)
    if event == "clear":  # As torch.compile does.
        torch._C._cuda_clearCublasWorkspaces()
    elif event == "drop":
        del first
    vmm.torch.pause("a")
    assert resident_bytes("a") == 0
    replay(graph)


def test_a_graph_keeps_the_workspace_of_its_warm_up():
    product, stream = Product(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        product()
    graph, _ = captured(product, "a", stream=stream)
    torch._C._cuda_clearCublasWorkspaces()
    vmm.torch.pause()
    vmm.torch.resume()
    replay(graph)


@pytest.mark.parametrize("side_stream", [False, True])
@pytest.mark.parametrize("pause_inside", [False, True])
def test_products_work_while_the_tag_of_their_warm_up_is_paused(side_stream, pause_inside):
    product = Product()
    stream = torch.cuda.Stream() if side_stream else torch.cuda.current_stream()
    for _ in range(2):
        torch._C._cuda_clearCublasWorkspaces()
        with vmm.torch.region("a"), torch.cuda.stream(stream):
            product()
            if pause_inside:
                vmm.torch.pause("a")
                with vmm.torch.region("b"):
                    product()
        assert vmm.torch.stats().tensor_bytes == 0
        vmm.torch.pause("a")
        with torch.cuda.stream(stream):
            product()
        torch.cuda.synchronize()
        vmm.torch.resume("a")


def test_a_plain_graph_inside_a_region_is_reported_and_needs_nothing_of_the_tag():
    product, stream = Product(), torch.cuda.Stream()

    def warm_up_and_capture():
        with vmm.torch.region("a"):
            with torch.cuda.stream(stream):
                product()
            return captured(product, stream=stream)

    with pytest.warns(RuntimeWarning, match='outside tag "a"'):
        graph, results = warm_up_and_capture()
    assert tag_of(results[0]) is None
    vmm.torch.pause("a")
    replay(graph)


@pytest.mark.parametrize("first_tag", ["a", None])
def test_random_numbers_can_be_captured_while_the_first_graphs_region_is_paused(first_tag):
    def draw():
        return torch.rand(8, device="cuda")

    with warnings.catch_warnings(), vmm.torch.region("a"):
        warnings.simplefilter("ignore" if first_tag is None else "error")
        first = captured(draw, first_tag)
    state_of_one_graph = 1024 if torch.__version__.startswith(("2.14", "2.15")) else 0
    result = 512 if tag_of(first[1]) else 0
    assert vmm.torch.stats("a").tensor_bytes == result + state_of_one_graph
    vmm.torch.pause("a")
    replay(captured(draw, "b")[0])


@pytest.mark.parametrize("named", [False, True])
def test_resetting_a_graph_lets_its_memory_go(named):
    product = Product()
    product()
    pool = torch.cuda.graph_pool_handle() if named else None
    for _ in range(2):
        graph, result = captured(lambda: (filled(64 * MIB, 1), product()), "a", pool=pool)
        assert resident_bytes() >= 64 * MIB
        del result
        torch.cuda.empty_cache()
        replay(graph)
        graph.reset()
        torch.cuda.empty_cache()
        assert resident_bytes() == 0


def test_graphs_of_one_pool_have_one_workspace_that_no_tensor_gets():
    product, pool = Product(), torch.cuda.graph_pool_handle()
    result, _ = product()
    if torch.cuda.memory_allocated() < 2 * product.factor.nbytes:
        pytest.skip("this PyTorch keeps no workspace, so any graph's is a temporary")

    def multiply():
        torch.mm(product.factor, product.factor.T, out=result)

    graphs = [captured(multiply, "a", pool=pool)[0] for _ in range(3)]
    assert resident_bytes() <= 34 * MIB
    later, tensor = captured(lambda: filled(8 * MIB, 7), "a", pool=pool)
    for graph in (later, *graphs):
        replay(graph)
    assert holds(tensor, 7)


def test_the_memory_of_a_region_inside_a_capture_goes_with_the_graph():
    def work():
        for _ in range(3):
            with vmm.torch.region("b"):
                filled(32 * MIB, 1)

    graph, _ = captured(work, "a")
    torch.cuda.empty_cache()
    assert resident_bytes() == 32 * MIB
    replay(graph)
    graph.reset()
    torch.cuda.empty_cache()
    assert resident_bytes() == 0


def test_a_graph_is_not_kept_alive():
    graph = weakref.ref(captured(lambda: filled(MIB, 1), "a")[0])
    gc.collect()
    assert graph() is None


def test_graphs_with_and_without_a_tag_share_the_pool_that_they_name():
    pool = torch.cuda.graph_pool_handle()
    first, _ = captured(lambda: filled(32 * MIB, 1).data_ptr(), "a", pool=pool)
    second, shared = captured(lambda: filled(32 * MIB, 2), pool=pool)
    third, own = captured(lambda: filled(32 * MIB, 3), pool=pool)
    assert first.pool() == second.pool() == pool
    assert (tag_of(shared), tag_of(own), resident_bytes()) == ("a", None, 32 * MIB)
    vmm.torch.pause()
    replay(third)
    vmm.torch.resume()
    replay(second)
    assert (holds(shared, 2), holds(own, 3)) == (True, True)


def test_a_graph_captured_while_its_pool_is_paused_gets_none_of_that_memory():
    first, _ = captured(lambda: filled(32 * MIB, 1).data_ptr(), "a")
    vmm.torch.pause()
    second, result = captured(lambda: filled(32 * MIB, 2), "b", pool=first.pool())
    replay(second)
    assert (tag_of(result), holds(result, 2)) == ("b", True)


def test_a_pool_that_began_outside_any_tag_is_used_and_reported():
    plain, _ = captured(lambda: filled(MIB, 1))
    with pytest.warns(RuntimeWarning, match="shares a pool"):
        graph, _ = captured(lambda: filled(32 * MIB, 2), "a", pool=plain.pool())
    assert graph.pool() == plain.pool()


def test_the_caller_can_end_and_begin_the_routing_inside_a_capture():
    pool, device = torch.cuda.graph_pool_handle(), torch.cuda.current_device()

    def work():
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
        return filled(32 * MIB, 1)

    graph, result = captured(work, "a", pool=pool)
    vmm.torch.pause()
    vmm.torch.resume()
    replay(graph)
    assert (tag_of(result), holds(result, 1)) == ("a", True)


def test_the_temporaries_of_a_region_inside_a_capture_are_never_handed_out():
    def work():
        with vmm.torch.region("a"):
            return filled(32 * MIB, 1).data_ptr()

    vmm.torch.arena()
    graph, address = captured(work)
    vmm.torch.pause()
    vmm.torch.resume()
    with vmm.torch.region("a"), torch.cuda.stream(torch.cuda.graph.default_capture_stream):
        assert empty(32 * MIB).data_ptr() != address
    replay(graph)
