"""Where `stream_weights` takes a model from, which tensors it streams, and what memory it needs."""

import copy
import gc
import itertools

import pytest
from loaded_models import state_of
from streamed_models import (
    LAYER_BYTES,
    LAYERS,
    WEIGHT_BYTES,
    Layer,
    Model,
    Streamed,
    stream_with_least_budget,
)
from support import MIB, device_bytes_in_use, driver, torch
from tensors import has_values, resident_bytes, tag_of, values_of

import vmm
import vmm.torch
from vmm.torch._internals import tensors as internal_tensors

pytestmark = pytest.mark.gpu


class Wrapper(torch.Tensor):
    """A weight that keeps its bytes in a view of another tensor, as those of torchao can."""

    @staticmethod
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Wrapper(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.copy_.default:
            return args[0].copy_(args[1].inner)
        return Wrapper(function(args[0].inner, *args[1:], **(kwargs or {})).view(args[0].shape))


def wrapped(model):
    for layer in model.layers:
        layer.weight = torch.nn.Parameter(Wrapper(layer.weight.detach()), requires_grad=False)
    return model


def saved(model, folder):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(model.state_dict(), folder / "model.safetensors")
    with torch.device("meta"):
        return Model()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("prepare", [lambda model: model, wrapped], ids=["plain", "wrapped"])
def test_a_model_keeps_its_values_and_objects_and_frees_its_old_memory(device, prepare):
    wanted = Model()
    model = prepare(copy.deepcopy(wanted)).to(device)
    parameters = list(model.parameters())
    streamed = Streamed(model, wanted=wanted)
    assert streamed.runs()
    assert all(a is b and a.is_cuda for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(streamed.weights.places()) == [f"layers.{i}" for i in range(LAYERS)]
    assert tag_of(model.embedding.weight) == tag_of(model.layers[0].bias) == "weights"
    outputs = 2 * LAYERS * WEIGHT_BYTES
    assert torch.cuda.memory_allocated() < outputs + WEIGHT_BYTES


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_a_model_on_meta_is_streamed_from_its_checkpoint(tmp_path, dtype):
    wanted = Model()
    model = saved(wanted, tmp_path)
    vmm.torch.stream_weights(model, 12 * MIB, checkpoint=tmp_path, dtype=dtype)
    assert has_values(model, values_of(wanted.to(dtype)))
    assert model.layers[0].weight.dtype == (dtype or torch.float32)
    assert resident_bytes("weights") <= 12 * MIB


@pytest.mark.stand_in
@pytest.mark.parametrize("source", ["cpu", "wrapped", "checkpoint"])
def test_the_device_never_holds_the_whole_model(tmp_path, source):
    model, options = Model(), {}
    model.layers = torch.nn.ModuleList(Layer((512, 1024)) for _ in range(20))  # 40 MiB
    if source == "checkpoint":
        saved(model, tmp_path)
        model, options = model.to("meta"), {"checkpoint": tmp_path}
    torch.cuda.init()
    before = device_bytes_in_use()
    vmm.torch.stream_weights(wrapped(model) if source == "wrapped" else model, 8 * MIB, **options)
    segment_for_one_layer = 20 * MIB if source == "wrapped" else 0
    assert driver().cuda_stand_in_take_peak_bytes() - before <= 8 * MIB + segment_for_one_layer
    assert device_bytes_in_use() - before <= 8 * MIB


def test_tied_weights_and_adapters_stay_on_the_device():
    model = Model()
    model.layers[5].weight = model.layers[1].weight
    model.head = model.layers[2].weight
    model.layers[3].adapter = torch.nn.Parameter(torch.rand(128, 256))
    streamed = Streamed(model)
    assert list(streamed.weights.places()) == [f"layers.{i}" for i in (0, 3, 4, 6, 7)]
    assert model.layers[5].weight is model.layers[1].weight
    assert model.head.cpu().equal(streamed.wanted.head)
    model.layers[3].adapter.detach().copy_(torch.ones(128, 256))
    assert streamed.runs()
    assert model.layers[3].adapter.cpu().equal(torch.ones(128, 256))


def test_a_storage_that_two_layers_have_views_of_stays_on_the_device():
    model = Model().cuda()
    model.layers[1].weight.data = model.layers[0].weight.data
    streamed = Streamed(model)
    assert model.layers[1].weight.data_ptr() == model.layers[0].weight.data_ptr()
    assert len(streamed.weights.places()) == LAYERS - 2
    assert streamed.runs()


def test_layers_are_chosen_by_object_pattern_class_or_list():
    def chosen(model, layers):
        return list(vmm.torch.stream_weights(model, "1GiB", layers=layers).places())

    model, names = Model(), [f"layers.{i}" for i in range(LAYERS)]
    assert chosen(model, [model.layers[7], "layers.[0-2]"]) == [*names[:3], names[7]]
    assert chosen(Model(), Layer) == chosen(Model(), "layers") == names
    assert type(type(model.layers[0])()) is Layer


def test_the_default_layers_are_found_inside_nested_lists_and_a_large_sequence():
    def linear():
        return torch.nn.Linear(256, 256)

    blocks = torch.nn.Sequential(*(torch.nn.Sequential(linear(), linear()) for _ in range(3)))
    pairs = torch.nn.ModuleList([torch.nn.ModuleList([linear(), torch.nn.ReLU()])])
    weights = vmm.torch.stream_weights(torch.nn.Sequential(linear(), blocks, pairs), "1GiB")
    assert list(weights.places()) == ["0", "1.0", "1.1", "1.2", "2.0.0"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_refused_call_leaves_the_model_as_it_was(tmp_path, device):
    model = Model().to(device)
    before = state_of(model)
    for kind, reason, budget, options in [
        (vmm.OutOfMemory, "budget of 1(.0)? MiB is too small", MIB, {}),
        (vmm.InvalidArgument, "matches 'blocks.*'", "1GiB", {"layers": "blocks.*"}),
        (vmm.InvalidArgument, "matches this Layer", "1GiB", {"layers": [Layer()]}),
        (vmm.InvalidArgument, "name the modules to stream", "1GiB", {"layers": []}),
        (vmm.InvalidArgument, "dtype applies to a checkpoint", "1GiB", {"dtype": torch.half}),
        (vmm.InvalidArgument, "checkpoint", "1GiB", {"checkpoint": tmp_path}),
        (TypeError, "no option 'layer'", "1GiB", {"layer": "layers.*"}),
    ]:
        with pytest.raises(kind, match=reason):
            vmm.torch.stream_weights(model, budget, **options)
        assert state_of(model) == before
    with pytest.raises(vmm.InvalidArgument, match=r"'embedding\.weight' is on meta"):
        vmm.torch.stream_weights(model.to("meta"), "1GiB")


def test_a_failure_in_the_streamer_loses_no_value(tmp_path):
    wanted = Model()
    model, empty = wrapped(copy.deepcopy(wanted)), saved(wanted, tmp_path)
    vmm.torch.arena().set_limit("weights", 2 * MIB)
    with pytest.raises(vmm.OutOfMemory):
        vmm.torch.stream_weights(model, 16 * MIB)
    for layer, original in zip(model.layers, wanted.layers, strict=True):
        assert layer.weight.inner.equal(original.weight)
    with pytest.raises(vmm.OutOfMemory):
        vmm.torch.stream_weights(empty, 16 * MIB, checkpoint=tmp_path)
    assert all(each.is_meta for each in empty.parameters())


@pytest.mark.parametrize("step", ["_internals.tensors.put_on", "_streaming.setup.Setup.finish"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_ctrl_c_after_the_first_weight_has_moved_leaves_a_streamed_model(device, step, monkeypatch):
    def interrupt(*_, **__):
        monkeypatch.undo()
        raise KeyboardInterrupt

    def put_on(*arguments, **keywords):
        if next(calls) == 3:
            interrupt()
        original(*arguments, **keywords)

    wanted, calls, original = Model(), itertools.count(), internal_tensors.put_on
    model, graph = copy.deepcopy(wanted).to(device), torch.cuda.CUDAGraph()
    if device == "cuda":
        with torch.cuda.graph(graph):
            model.layers[0].weight.clone()
    monkeypatch.setattr(f"vmm.torch.{step}", put_on if step.endswith("put_on") else interrupt)
    with pytest.raises(KeyboardInterrupt):
        vmm.torch.stream_weights(model, "1GiB")
    assert has_values(model, values_of(wanted))
    assert Streamed(model, wanted=wanted).runs()
    if device == "cuda":
        with pytest.raises(vmm.InvalidState, match="captured again"):
            graph.replay()


def test_the_budget_changes_between_passes_and_the_addresses_do_not():
    streamed = Streamed()
    least = streamed.weights.stats().least_device_bytes
    addresses = [layer.weight.data_ptr() for layer in streamed.layers]
    for budget in (least + 3 * LAYER_BYTES, 1 << 30, least):
        assert vmm.torch.stream_weights(streamed.model, budget) is streamed.weights
        assert resident_bytes("weights") <= streamed.weights.stats().device_bytes <= budget
        assert (set(streamed.weights.places().values()) == {"resident"}) == (budget == 1 << 30)
        assert streamed.runs()
    with pytest.raises(vmm.OutOfMemory, match="too small"):
        streamed.weights.set_budget(least - 1)
    with pytest.raises(vmm.InvalidArgument, match="none of the streamed layers"):
        streamed.weights.tune(lambda: None)
    streamed.weights.tune(lambda: streamed.model(streamed.x))
    assert streamed.has_seen()
    assert streamed.runs()
    assert [layer.weight.data_ptr() for layer in streamed.layers] == addresses
    with pytest.raises(vmm.InvalidState, match="streamed already"):
        vmm.torch.stream_weights(streamed.model, least, "other")


def test_a_second_call_sets_the_budget_only_if_it_names_the_same_layers():
    model = Model()
    weights = vmm.torch.stream_weights(model, "1GiB", layers=Layer)
    least = weights.stats().least_device_bytes
    assert vmm.torch.stream_weights(model, least, layers=Layer) is weights
    assert weights.stats().device_bytes == least
    with pytest.raises(vmm.InvalidState, match="streamed already"):
        vmm.torch.stream_weights(model, least, layers="layers.0")
    with pytest.raises(vmm.InvalidState, match="streamed already"):
        vmm.torch.offload_weights(model, Layer)


@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_DEVICES="2")
def test_a_second_call_cannot_name_another_device():
    model = Model()
    weights = vmm.torch.stream_weights(model, "1GiB", device=1)
    assert vmm.torch.stream_weights(model, "1GiB") is weights
    with pytest.raises(vmm.InvalidState, match="streamed already"):
        vmm.torch.stream_weights(model, "1GiB", device=0)


def test_a_buffer_on_meta_is_named_before_anything_moves():
    model = Model()
    model.register_buffer("table", torch.empty(3, device="meta"))
    before = state_of(model)
    for call, argument in [(vmm.torch.stream_weights, "1GiB"), (vmm.torch.offload_weights, Layer)]:
        with pytest.raises(vmm.InvalidArgument, match="'table' is on meta"):
            call(model, argument)
        assert state_of(model) == before


def test_autocast_keeps_no_copy_of_a_streamed_weight():
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
    vmm.torch.stream_weights(model, "1GiB")
    x = torch.ones(4, 1024).cuda()
    with torch.no_grad(), torch.autocast("cuda"):
        model[0](x)  # cuBLAS takes its workspace.
        before = torch.cuda.memory_allocated()
        model(x)
        assert torch.cuda.memory_allocated() == before
        assert torch.is_autocast_cache_enabled()


def test_a_streamed_model_pauses_and_resumes():
    streamed = Streamed()
    streamed.weights.set_budget(streamed.weights.stats().device_bytes + 2 * LAYER_BYTES)
    for resume in (vmm.torch.resume, vmm.torch.resume_async):
        vmm.torch.pause()
        assert resident_bytes() == 0
        for use in (streamed.runs, streamed.layers[0].weight.cpu):
            with pytest.raises(vmm.InvalidState, match='tag "weights" is paused'):
                use()
        assert has_values(streamed.model, values_of(streamed.wanted))
        transfer = resume("weights")
        assert streamed.runs()
        del transfer
        with pytest.raises(vmm.InvalidState, match="streamed layer"):
            streamed.layers[0].weight.cpu()


def test_a_streamed_model_needs_a_lease_in_a_residency():
    streamed, models = Streamed(), vmm.torch.Residency()
    models.add("weights", streamed.model)
    with pytest.raises(vmm.InvalidState, match="acquire"):
        streamed.runs()
    with models.acquire("weights"):
        assert streamed.runs()


@pytest.mark.parametrize("how", ["deleted", "moved to the CPU"])
def test_the_memory_is_freed_with_the_last_weight(how):
    model = Model()
    values = values_of(model)
    vmm.torch.stream_weights(model, "1GiB")
    if how == "deleted":
        del model
    else:
        assert has_values(model.cpu(), values)
        assert type(model.layers[0]) is Layer
    gc.collect()
    vmm.torch.trim()
    assert resident_bytes() == 0
    assert vmm.torch.arena().stats().live_buffers == 0


def test_the_memory_of_a_layer_that_has_a_class_of_its_own_is_freed():
    normalised = torch.nn.utils.parametrizations.weight_norm
    model = torch.nn.Sequential(*(normalised(torch.nn.Linear(256, 256)) for _ in range(2)))
    vmm.torch.stream_weights(model, "1GiB")
    del model
    gc.collect()
    vmm.torch.trim()
    assert resident_bytes() == 0


def test_the_compilers_graphs_replay_only_in_a_use_and_keep_no_model_alive(monkeypatch):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.rand(256, 256))

        def forward(self):
            return self.weight.clone()

    def run(model):
        wanted = [layer.weight.detach().clone() for layer in model]
        stream_with_least_budget(model)
        for layer in model:
            layer.compile(backend="cudagraphs")
        for _ in range(3):  # It warms up, captures and replays.
            torch.compiler.cudagraph_mark_step_begin()
            assert all(layer().cpu().equal(each) for layer, each in zip(model, wanted, strict=True))
        torch.compiler.cudagraph_mark_step_begin()
        with pytest.raises(vmm.InvalidState, match="can be read only while"):
            model[0]._compiled_call_impl()

    # So that a graph reads the weight where it is, as those of Inductor do.
    monkeypatch.setattr("torch._dynamo.backends.cudagraphs.num_fw_fixed_arguments", lambda *_: 1)
    with torch.no_grad():
        run(torch.nn.ModuleList(Block() for _ in range(4)))
    gc.collect()
    vmm.torch.trim()
    assert "compiled graphs" in str(vmm.torch.audit())
    assert resident_bytes("weights") == 0
