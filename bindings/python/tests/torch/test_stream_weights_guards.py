"""A slot mostly holds another layer's bytes. Whatever a program does, it never gets to see them."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from streamed_models import LAYERS, SHAPE, WEIGHT_BYTES, Model, Streamed
from support import torch
from tensors import has_values, values_of, wait_for_autograd_thread
from torch.utils.checkpoint import checkpoint

import vmm
import vmm.torch

pytestmark = pytest.mark.gpu


def refused(layer):
    return pytest.raises(vmm.InvalidState, match=rf'streamed layer "layers\.{layer}"')


def storage_of(weight):
    return weight.untyped_storage()[:WEIGHT_BYTES]


def fail(_):
    raise KeyboardInterrupt


def test_layers_run_in_any_order_and_on_any_stream():
    streamed = Streamed()
    for order in (range(LAYERS), range(LAYERS)[::-1], [3, 3, 0, 6, 3], [7], range(LAYERS)):
        assert streamed.runs(order)
    for index in range(LAYERS):
        with torch.cuda.stream(torch.cuda.Stream()):
            streamed.layers[index](streamed.x)
    assert streamed.has_seen()


def test_a_weight_is_read_only_while_its_layer_is_in_use():
    streamed, views = Streamed(), []
    layers, wanted = streamed.layers, streamed.wanted.layers
    layers[2].action = lambda layer: views.append(layer.weight[5])
    assert streamed.runs()
    for read in (layers[2].weight.cpu, views[0].clone, lambda: layers[2].forward(streamed.x)):
        with refused(2):
            read()
    with streamed.weights.use(layers[2]):
        assert views[0].cpu().equal(wanted[2].weight[5])
        with refused(3):
            layers[3].weight.cpu()
    assert layers[2].bias.cpu().equal(wanted[2].bias)
    with pytest.raises(vmm.InvalidArgument, match="none of the"), streamed.weights.use(wanted[2]):
        pass


def test_a_layer_calls_another_and_its_hooks_read_its_weight():
    streamed, copies = Streamed(), []
    streamed.layers[1].action = lambda _: streamed.layers[6](streamed.x)
    streamed.layers[1].register_forward_pre_hook(lambda m, _: copies.append(m.weight.cpu()))
    streamed.layers[1](streamed.x)
    assert streamed.has_seen([1, 6])
    assert copies[0].equal(streamed.wanted.layers[1].weight)


def test_an_exception_ends_the_use():
    streamed = Streamed()
    streamed.layers[4].action = fail
    with pytest.raises(KeyboardInterrupt):
        streamed.runs()
    with refused(4):
        streamed.layers[4].weight.cpu()
    streamed.layers[4].action = None
    assert ThreadPoolExecutor().submit(streamed.runs).result()


def test_threads_take_turns():
    streamed = Streamed()

    def run(order):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(streamed.runs(order) for _ in range(3))

    def copy_state():
        return has_values(streamed.model, values_of(streamed.wanted))

    with ThreadPoolExecutor(3) as pool:
        tasks = [pool.submit(run, [0, 1, 2]), pool.submit(run, [5, 6, 7]), pool.submit(copy_state)]
        assert all(task.result() for task in tasks)


def test_a_write_is_refused_inside_and_outside_a_use():
    streamed = Streamed()
    layer, zeros = streamed.layers[1], torch.zeros(SHAPE).cuda()
    layer.weight.requires_grad_().grad = zeros
    for write in (
        lambda layer: layer.weight.data.copy_(zeros),
        lambda layer: layer.weight.detach()[3].zero_(),
        lambda layer: torch.add(zeros, zeros, out=layer.weight.data),
        lambda layer: layer.weight.data.__setitem__(0, 1),
    ):
        layer.action = write
        for call in (write, lambda layer: layer(streamed.x)):
            with refused(1):
                call(layer)
    with pytest.raises(RuntimeError, match="cannot be written to"):
        layer.load_state_dict({"weight": zeros}, strict=False)
    layer.action = None
    assert streamed.runs()


@pytest.mark.parametrize(
    "write",
    [
        lambda weight, zeros: torch.ops.aten.copy_(weight, zeros),
        lambda weight, zeros: torch.ops.aten.copy_(weight.data, zeros),
        lambda weight, zeros: storage_of(weight).copy_(zeros.untyped_storage()),
    ],
    ids=["operator", "operator on data", "storage"],
)
@pytest.mark.parametrize("budget", [None, "1GiB"], ids=["streamed", "resident"])
def test_a_copy_that_passes_the_guards_fails_and_changes_nothing(write, budget):
    streamed, zeros = Streamed(), torch.zeros(SHAPE)
    if budget is not None:
        streamed.weights.set_budget(budget)
    streamed.layers[1].action = lambda layer: write(layer.weight, zeros)
    with pytest.raises(RuntimeError, match="invalid argument"):
        streamed.runs()
    streamed.layers[1].action = None
    assert streamed.runs()


@pytest.mark.stand_in
def test_a_kernel_that_writes_to_a_weight_faults_and_the_layer_is_named():
    def negate(layer, *_):
        torch.ops.aten.neg_(layer.weight)

    streamed = Streamed()
    streamed.layers[1].register_forward_hook(negate)
    with pytest.raises(vmm.Error) as raised:
        streamed.runs()
    # The end of the use fails too, if the kernel has run by then.
    messages = f"{raised.value} {raised.value.__context__}"
    assert '"layers.1" of tag "weights" has been written to' in messages
    with pytest.raises(RuntimeError, match="illegal memory access"):
        torch.cuda.synchronize()


def test_a_weight_that_is_replaced_is_an_ordinary_tensor():
    streamed = Streamed()
    weight = streamed.layers[1].weight
    weight.data = torch.zeros(SHAPE).cuda()
    weight.copy_(streamed.wanted.layers[1].weight.fill_(2))
    assert streamed.runs()


def test_a_layer_that_replaces_its_weight_during_its_call_raises():
    streamed = Streamed()
    streamed.layers[1].action = lambda layer: setattr(layer.weight, "data", layer.weight.clone())
    with pytest.raises(vmm.InvalidState, match="out of the budget"):
        streamed.runs()


def test_the_state_dict_can_be_copied_and_saved_but_the_model_cannot():
    streamed, file, other = Streamed(), io.BytesIO(), Model()
    wanted, state = values_of(streamed.wanted), streamed.model.state_dict()
    with streamed.weights.use(streamed.layers[0]):
        assert state["layers.0.weight"].shape == SHAPE
    torch.save(state, file)
    file.seek(0)
    for each in (state, torch.load(file)):
        other.load_state_dict(Model().state_dict())
        other.load_state_dict(each)
        assert has_values(other, wanted)
    for duplicate in (copy.deepcopy, pickle.dumps):
        with refused(0):
            duplicate(streamed.model)


def test_to_gives_the_right_values():
    streamed = Streamed()
    assert streamed.model.to("cuda") is streamed.model
    with refused(0):
        streamed.layers[0].weight.cpu()
    assert streamed.runs()
    assert has_values(streamed.model.to("cpu"), values_of(streamed.wanted))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_backward_pass_gets_each_layers_weights(reentrant):
    streamed = Streamed()
    x = streamed.x.requires_grad_()
    for order in ([0], [1, 2, 3, 4], [5], [6, 7]):
        if reentrant is None:
            x = streamed.model(x, order)
        else:
            x = checkpoint(streamed.model, x, order, use_reentrant=reentrant)
    x.backward(torch.ones(4).cuda())
    assert streamed.has_seen(in_backward_pass=True)
    with refused(0):
        streamed.layers[0].weight.cpu()


def test_the_backward_pass_follows_an_input_that_is_passed_on_and_a_view_that_is_written_to():
    streamed = Streamed()
    streamed.layers[1].register_forward_hook(lambda _, inputs, output: (output[:], inputs[0]))
    output, _ = streamed.layers[1](streamed.layers[0](streamed.x.requires_grad_()))
    output.add_(1).backward(torch.ones(4).cuda())
    assert streamed.has_seen([0, 1], in_backward_pass=True)


def test_a_backward_pass_that_fails_ends_its_use():
    streamed = Streamed()
    x = streamed.layers[0](streamed.x.requires_grad_())
    x.register_hook(lambda _: 1 / 0)
    y = streamed.model(x, [1, 2])
    with pytest.raises(ZeroDivisionError):
        y.backward(torch.ones(4).cuda())
    assert streamed.runs()
    y = streamed.model(streamed.x)
    with streamed.weights.use(streamed.layers[0]), refused(7):
        y.backward(torch.ones(4).cuda())
    wait_for_autograd_thread()


def test_a_backward_pass_that_calls_a_layer_does_not_wait_for_its_own_caller():
    streamed = Streamed()
    y = checkpoint(streamed.model, streamed.x.requires_grad_(), use_reentrant=True)
    with streamed.weights.use(streamed.layers[3]), refused(0):
        y.backward(torch.ones(4).cuda())
    assert streamed.runs()
    wait_for_autograd_thread()


def test_an_optimizer_refuses_a_streamed_weight():
    streamed = Streamed()
    weight = streamed.layers[3].weight.requires_grad_()
    weight.grad = torch.zeros(SHAPE).cuda()
    with refused(3):
        torch.optim.SGD([weight]).step()


def test_a_whole_pass_is_one_graph_until_the_layers_are_placed_anew():
    def replays():
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
        return streamed.has_seen()

    streamed, graph = Streamed(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        streamed.model(streamed.x)
    assert replays()
    assert streamed.runs([5, 2])
    assert replays()
    vmm.torch.pause()
    with pytest.raises(vmm.InvalidState, match="is paused"):
        graph.replay()
    vmm.torch.resume()
    assert replays()
    streamed.weights.set_budget("1GiB")
    with pytest.raises(vmm.InvalidState, match="must be captured again"):
        graph.replay()


def test_a_graph_that_was_captured_inside_a_use_gets_that_layer_at_each_replay():
    streamed, graph, mixed = Streamed(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with streamed.weights.use(streamed.layers[2]):
        with torch.cuda.graph(graph):
            streamed.layers[2].forward(streamed.x)
        with torch.cuda.graph(mixed):
            streamed.layers[3](streamed.x)
            streamed.layers[2].forward(streamed.x)
    assert streamed.runs([4, 5])
    graph.replay()
    assert streamed.has_seen([2])
    with refused(2):
        mixed.replay()


def test_a_graph_from_before_the_weights_moved_is_not_replayed():
    model, graph = Model().cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model.layers[0].weight.clone()
    with pytest.warns(RuntimeWarning, match="a graph that is still alive"):
        vmm.torch.stream_weights(model, "1GiB")
    with pytest.raises(vmm.InvalidState, match="stream_weights has replaced"):
        graph.replay()


def test_each_layer_is_compiled_on_its_own_and_runs_inside_its_use():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.rand(SHAPE))

        def forward(self, copies):
            return [*copies, self.weight.clone()]

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def are_right(copies):
        return all(each.cpu().equal(other) for each, other in zip(copies, wanted, strict=True))

    model, graphs = Model(), []
    model.layers = torch.nn.ModuleList(Block() for _ in range(4))
    wanted = [layer.weight.detach().clone() for layer in model.layers]
    weights = vmm.torch.stream_weights(model, "1GiB")
    weights.set_budget(weights.stats().least_device_bytes)
    with pytest.raises(Exception, match="vmm streams this layer's weights"):
        torch.compile(model, backend=backend, fullgraph=True)([], range(4))
    with refused(1):
        torch.compile(lambda: model.layers[1].weight.clone(), backend="eager")()
    assert are_right(torch.compile(model, backend=backend)([], range(4)))
    assert len(graphs) == 4  # The lists differ in length.
    torch.compiler.reset()
    for layer in model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert are_right(model([], range(4)))
    assert len(graphs) == 8
