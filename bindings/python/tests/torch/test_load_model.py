"""load_model with modules that come from no library."""

import contextlib
import copy
import tracemalloc

import pytest
from loaded_models import assert_same_model, load_and_sleep, state_of
from support import MIB, torch

import vmm
import vmm.torch

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.gpu
nn = torch.nn


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 8)
        self.norm = nn.BatchNorm1d(8).requires_grad_(False)
        self.first = self.again = nn.Linear(8, 8)
        self.head = nn.Linear(8, 50, bias=False)
        self.head.weight = self.embedding.weight
        self.nothing = nn.Parameter(torch.empty(0))

    def forward(self, tokens):
        return self.head(self.again(self.first(self.norm(self.embedding(tokens)))))


class Table(nn.Linear):
    def __init__(self, dtype=torch.float32):
        super().__init__(2, 2)
        self.register_buffer("table", torch.arange(4, dtype=dtype), persistent=False)


def built_on(device, build=Network):
    with torch.device("meta" if device == "meta" else "cpu"):
        model = build()
    return model.cuda() if device == "cuda" else model


def save(tensors, folder):
    path = folder / "model.safetensors"
    safetensors.save_file({name: each.clone() for name, each in tensors.items()}, path)
    return path


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


def check_refused(model, path, reason, kind=vmm.InvalidArgument, **options):
    before, reserved = state_of(model), torch.cuda.memory_reserved()
    with pytest.raises(kind, match=reason):
        vmm.torch.load_model(model, path, "w", **options)
    assert state_of(model) == before
    assert torch.cuda.memory_reserved() == reserved


@pytest.mark.parametrize("device", ["meta", "cpu", "cuda"])
def test_ties_hold_whichever_names_the_file_has_and_parameters_keep_their_identity(
    device, tmp_path
):
    wanted = Network()
    for left_out in [(), ("head.weight", "again.bias"), ("embedding.weight", "first.weight")]:
        model = built_on(device)
        parameters = list(map(id, model.parameters()))
        path = save(without(wanted.state_dict(), *left_out), tmp_path)
        assert load_and_sleep(model, path) == ([], [])
        assert_same_model(model, wanted)
        assert list(map(id, model.parameters())) == parameters


def test_a_tie_that_the_move_to_meta_has_lost_is_taken_from_the_file(tmp_path):
    wanted, model = Network(), Network().to("meta")
    assert model.head.weight is not model.embedding.weight
    safetensors.save_model(wanted, tmp_path / "model.safetensors")
    load_and_sleep(model, tmp_path)
    assert_same_model(model, wanted)


@pytest.mark.parametrize("device", ["meta", "cpu", "cuda"])
def test_the_model_keeps_its_types_unless_dtype_is_given(device, tmp_path):
    wanted = Network().half()
    path = save(wanted.state_dict(), tmp_path)
    for dtype in (None, torch.bfloat16):
        model = built_on(device)
        load_and_sleep(model, path, dtype=dtype)
        assert_same_model(model, copy.deepcopy(wanted).to(dtype or torch.float32))
    check_refused(model, path, "dtype must be", dtype=torch.int8)


def test_a_model_on_the_gpu_is_overwritten_where_it_is(tmp_path):
    model, wanted = built_on("cuda"), Network()
    load_and_sleep(model, save(Network().state_dict(), tmp_path))
    row, address = model.first.weight.detach()[1], model.first.weight.data_ptr()
    load_and_sleep(model, save(wanted.state_dict(), tmp_path))
    assert model.first.weight.data_ptr() == address
    assert torch.equal(row.cpu(), wanted.first.weight[1])


def test_it_can_be_called_in_the_block_that_built_the_model(tmp_path):
    wanted = Network()
    path = save(wanted.state_dict(), tmp_path)
    for block in (torch.device("meta"), torch.inference_mode(), contextlib.nullcontext()):
        with block:
            model = Network()
            vmm.torch.load_model(model, path, "w")
        assert_same_model(model, wanted)


def test_a_checkpoint_that_does_not_fit_is_refused_before_anything_changes(tmp_path):
    tensors = Network().state_dict()
    for model in map(built_on, ("meta", "cpu", "cuda")):
        for changed, reason in [
            (without(tensors, "norm.bias"), "it lacks 'norm.bias'"),
            (tensors | {"more.bias": torch.ones(1)}, "no place for 'more.bias'"),
            (tensors | {"norm.bias": torch.ones(9)}, "size mismatch for norm.bias"),
            (tensors | {"head.weight": torch.ones(50, 8)}, "are tied, and differ"),
        ]:
            check_refused(model, save(changed, tmp_path), reason)
        renamed = {f"module.{name}": tensor for name, tensor in tensors.items()}
        check_refused(model, save(renamed, tmp_path), "it has none of", strict=False)
    with pytest.raises(vmm.InvalidArgument, match="not dict"):
        vmm.torch.load_model({}, tmp_path)


def test_without_strict_what_the_file_lacks_keeps_its_value_if_it_has_one(tmp_path):
    wanted = Network()
    path = save(without(wanted.state_dict(), "norm.bias") | {"more": torch.ones(1)}, tmp_path)
    check_refused(built_on("meta"), path, "on meta.*'norm.bias'", strict=False)
    model = Network()
    for each in (model, wanted):
        each.norm.bias.fill_(7)
    result = load_and_sleep(model, path, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["norm.bias"], ["more"])
    assert_same_model(model, wanted)


def test_a_buffer_that_no_file_has_gets_its_value_or_is_refused(tmp_path):
    class Whole(Table):
        def reset_parameters(self):
            if hasattr(self, "table"):
                self.table.copy_(torch.arange(4))

    class Half(Table):
        def init_non_persistent_buffers(self):
            self.table[:2] = 0

    for dtype in (torch.float32, torch.int64):
        wanted = Table(dtype)
        path = save(wanted.state_dict(), tmp_path)
        for model in (Table(dtype), built_on("meta", lambda dtype=dtype: Whole(dtype))):
            load_and_sleep(model, path)
            assert_same_model(model, wanted)
        for kind in (Table, Half):
            check_refused(kind(dtype).to("meta"), path, "values for 'table'")

    model = built_on("meta", lambda: nn.Linear(2, 2))
    model.scale = torch.ones(2, device="meta")
    check_refused(model, path, "values for 'scale'")
    model.scale = [model.scale]
    check_refused(model, path, "values for 'scale'")


def test_a_recurrent_module_which_lists_its_weights_again_is_loaded(tmp_path):
    wanted, model = nn.LSTM(2, 2), built_on("meta", lambda: nn.LSTM(2, 2))
    load_and_sleep(model, save(wanted.state_dict(), tmp_path))
    assert_same_model(model, wanted)


def test_the_models_own_hooks_rename_and_merge_keys(tmp_path):
    class Merged(nn.Linear):
        def _load_from_state_dict(self, tensors, prefix, *rest):
            tensors[f"{prefix}weight"] = torch.cat([tensors.pop(prefix + key) for key in "qk"])
            tensors[f"{prefix}bias"] = tensors.pop(f"{prefix}beta").mul_(2)
            super()._load_from_state_dict(tensors, prefix, *rest)

        def get_extra_state(self):
            return self.state

        def set_extra_state(self, state):
            self.state = state

    def build():
        model = nn.Sequential(Merged(2, 4), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
        model.register_load_state_dict_post_hook(
            lambda module, _: setattr(module, "total", module[0].bias.cpu().sum().item())
        )
        return model

    shapes = {"0.q": (2, 2), "0.k": (2, 2), "0.beta": (4,), "0._extra_state": (3,)}
    shapes |= {"1.weight_g": (2, 1), "1.weight_v": (2, 2), "1.bias": (2,)}
    path = save({name: torch.rand(shape) for name, shape in shapes.items()}, tmp_path)
    wanted, model = build(), built_on("meta", build)
    wanted.load_state_dict(safetensors.load_file(path))
    assert load_and_sleep(model, path) == ([], [])
    assert_same_model(model, wanted)
    assert model.total == wanted.total
    assert torch.equal(model[0].state, wanted[0].state)


def test_a_hook_that_keeps_a_value_outside_the_tensors_is_refused(tmp_path):
    class Scaled(nn.Linear):
        def _load_from_state_dict(self, tensors, prefix, *rest):
            self.scale = tensors.pop(f"{prefix}scale")
            super()._load_from_state_dict(tensors, prefix, *rest)

    model = Scaled(2, 2)
    path = save(model.state_dict() | {"scale": torch.ones(1)}, tmp_path)
    check_refused(model, path, "hooks set 'scale'", vmm.Unavailable)
    assert not hasattr(model, "scale")


def test_a_compiled_model_takes_the_names_with_or_without_its_prefix(tmp_path):
    wanted = Network()
    for saved in (wanted, torch.compile(wanted, backend="eager")):
        model = built_on("meta")
        path = save(saved.state_dict(), tmp_path)
        vmm.torch.load_model(torch.compile(model, backend="eager"), path, "w")
        assert_same_model(model, wanted)


def test_what_is_quantised_is_refused(tmp_path):
    def check(model, tensors, reason):
        check_refused(model, save(tensors, tmp_path), reason, vmm.Unavailable, strict=False)

    model, weight = nn.Linear(2, 2, bias=False), torch.ones(2, 2)
    check(model, {"weight": weight.to(torch.int8)}, "torch.int8 in .* quantised")
    scaled = {"weight": weight.to(torch.float8_e4m3fn), "weight_scale": torch.ones(1)}
    check(model, scaled, "float8_e4m3fn in .* quantised")
    model.weight = nn.Parameter(weight.to(torch.int8), requires_grad=False)
    check(model, {"weight": weight}, "torch.int8 in the model")
    model.weight = type("Packed", (nn.Parameter,), {})(weight)
    check(model, {"weight": weight}, "'weight' as a Packed")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')
    check(nn.Linear(2, 2, bias=False), {"weight": weight}, "is quantised, says its config")


def test_a_cast_holds_only_pieces_of_a_tensor_in_host_memory(tmp_path):
    wanted = nn.Linear(4096, 8192 + 3)
    path, model = save(wanted.state_dict(), tmp_path), copy.deepcopy(wanted).to("meta")
    tracemalloc.start()
    vmm.torch.load_model(model, path, "w", dtype=torch.float16)
    assert 0 < tracemalloc.get_traced_memory()[1] < 64 * MIB
    assert_same_model(model, wanted.half())


@pytest.mark.kernels
@pytest.mark.parametrize("device", ["meta", "cpu", "cuda"])
def test_the_file_is_the_backup_and_the_model_computes_as_before(device, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(2048, 2048), nn.LSTM(2048, 4))

    wanted, model = build(), built_on(device, build)
    vmm.torch.load_model(model, save(wanted.state_dict(), tmp_path), "w", immutable=True)
    assert vmm.torch.pause("w").saved_bytes < 4 * MIB
    vmm.torch.resume("w")
    inputs = torch.rand(3, 2048, device="cuda")
    torch.testing.assert_close(model(inputs)[0], wanted.cuda()(inputs)[0], rtol=1e-3, atol=1e-3)
