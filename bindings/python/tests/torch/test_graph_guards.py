"""Replaying a graph whose memory may not be there."""

import threading
from concurrent import futures

import pytest
from support import MIB, filled, holds, torch
from tensors import stack

import vmm.torch

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("use", [torch.clone, torch.neg], ids=["copy", "kernel"])
def test_a_replay_names_the_paused_tag_that_it_needs_and_minds_no_other(use):
    for_tag = {}
    for tag in ("weights", "unrelated"):
        with vmm.torch.region(tag):
            for_tag[tag] = filled(64 * MIB, 7)
    use(for_tag["unrelated"])
    graph = torch.cuda.CUDAGraph()
    with vmm.torch.graph(graph, "graph"):
        output = use(for_tag["weights"][MIB:])

    for tag in ("weights", "graph"):
        vmm.torch.pause(tag)
        with pytest.raises(vmm.InvalidState, match=f'tag "{tag}" is paused'):
            graph.replay()
        vmm.torch.resume()
    vmm.torch.pause("unrelated")
    graph.replay()
    assert use is torch.neg or holds(output, 7)
    torch.cuda.synchronize()


def test_the_graphs_of_two_models_each_need_their_own():
    inputs, models, graphs = torch.ones(8, 1024).cuda(), {"a": stack(3), "b": stack(3)}, {}
    for tag, model in models.items():
        vmm.torch.adopt(model, tag)
    with torch.no_grad():
        for tag, model in models.items():
            for each in models.values():
                each(inputs)
            graphs[tag] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graphs[tag]):
                model(inputs).softmax(-1).T.contiguous()
    for paused, awake in ("ab", "ba"):
        vmm.torch.pause(paused)
        graphs[awake].replay()
        with pytest.raises(vmm.InvalidState, match=f'"{paused}"'):
            graphs[paused].replay()
        vmm.torch.resume()


def test_a_replay_during_a_wake_waits():
    may_load, gate = threading.Event(), []
    vmm.torch.arena(tracer=(lambda name: gate and may_load.wait(), lambda: None))
    with vmm.torch.region("a"):
        weights = filled(4 * MIB, 7)
    graph, output = torch.cuda.CUDAGraph(), filled(4 * MIB, 0)
    with torch.cuda.graph(graph):
        output.copy_(weights)
    vmm.torch.pause()
    gate.append(True)
    vmm.torch.resume_async()
    with futures.ThreadPoolExecutor() as pool:
        replaying = pool.submit(graph.replay)
        with pytest.raises(futures.TimeoutError):
            replaying.result(0.05)
        may_load.set()
        replaying.result()
    assert holds(output, 7)


def test_a_replay_needs_its_models_lease():
    residency, model, graph = vmm.torch.Residency(), stack(1, device="cpu"), torch.cuda.CUDAGraph()
    residency.add("a", model)
    with residency.acquire("a"), torch.cuda.graph(graph):
        model[0].weight.detach().clone()
    with pytest.raises(vmm.InvalidState, match=r'acquire\("a"\)'):
        graph.replay()
    residency.sleep("a")
    with residency.acquire("a"):
        graph.replay()
    torch.cuda.synchronize()


def test_a_buffer_that_is_dropped_during_a_capture_spares_it_and_is_freed_afterwards():
    arena, target, source = vmm.Arena(backend="gpu"), filled(MIB, 1), filled(MIB, 2)
    buffer, graph = arena.allocate(64 * MIB), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        target.copy_(source)
        del buffer
    graph.replay()
    arena.trim()
    assert (holds(target, 2), arena.stats().resident_bytes) == (True, 0)


@pytest.mark.kernels
def test_a_graph_of_a_transformer_needs_its_own_tags_and_no_other():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1024, num_hidden_layers=2, vocab_size=1000
    )
    models = {tag: transformers.LlamaModel(config).cuda().bfloat16() for tag in "ab"}
    tokens, graph = torch.arange(64)[None].cuda(), torch.cuda.CUDAGraph()
    mask = torch.zeros(1, 1, 64, 64, dtype=torch.bfloat16).cuda()
    with vmm.torch.region("large", contents="discard"):
        ballast = filled(20 << 30, 1)  # So that many numbers look like addresses in a tag.
    with torch.no_grad():
        for tag, model in models.items():
            vmm.torch.adopt(model, tag)
            expected = model(tokens, attention_mask=mask).last_hidden_state
        models["a"](tokens, attention_mask=mask)
        with vmm.torch.graph(graph, "graph", contents="discard"):
            output = models["b"](tokens, attention_mask=mask).last_hidden_state
    vmm.torch.pause(["a", "large"])
    graph.replay()
    assert torch.equal(output, expected)
    vmm.torch.pause("b")
    with pytest.raises(vmm.InvalidState, match='"b"'):
        graph.replay()
    del ballast
