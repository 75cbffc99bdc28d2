"""Streamed and offloaded models of other libraries. On a GPU, each must match its resident twin."""

import copy

import pytest
from loaded_models import bytes_of
from streamed_models import stream_with_least_budget
from support import torch
from tensors import has_values, stack, values_of

import vmm.torch

SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6}


def built(name, **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        name, num_attention_heads=8, num_key_value_heads=8, vocab_size=512, **sizes
    )
    torch.manual_seed(0)
    # The backward pass of fused attention adds in no fixed order.
    kind = transformers.AutoModelForCausalLM
    return kind.from_config(config, dtype=torch.bfloat16, attn_implementation="eager").eval()


def on_meta(model):
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def with_adapters(model, *, reentrant):
    peft = pytest.importorskip("peft")
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    torch.manual_seed(1)
    config = peft.LoraConfig(r=64, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


def prompt(first=10):
    return torch.arange(first, first + 64)[None].cuda()


def logits_of(model, tokens=None):
    with torch.no_grad():
        return model(prompt() if tokens is None else tokens, use_cache=False).logits.clone()


def generated_logits(model, **options):
    options |= {"max_new_tokens": 4, "do_sample": False, "output_logits": True}
    return torch.cat(model.generate(prompt(), return_dict_in_generate=True, **options).logits)


def assert_same_bits(got, wanted):
    assert wanted.isfinite().all()
    assert wanted.any()
    assert bytes_of(got).equal(bytes_of(wanted))


def assert_streams_the_same(model, wanted, run=logits_of, **options):
    """With the least budget, with room for about half, and after a pause."""
    weights = stream_with_least_budget(model, **options)
    assert_same_bits(run(model), wanted)
    stats = weights.stats()
    weights.set_budget(stats.device_bytes + stats.host_bytes * 3 // 4)
    assert_same_bits(run(model), wanted)
    vmm.torch.pause()
    vmm.torch.resume()
    weights.tune(lambda: run(model))
    assert_same_bits(run(model), wanted)


@pytest.mark.gpu
def test_transformers_and_peft_load_train_and_save(tmp_path):
    """The stand-in computes nothing, so this shows only that each weight is read in its use."""
    original = built("llama", **SMALL, tie_word_embeddings=True)
    original.save_pretrained(tmp_path / "original")
    model = on_meta(original)
    weights = vmm.torch.stream_weights(model, "1GiB", checkpoint=tmp_path / "original")
    assert list(weights.places()) == [f"model.layers.{i}" for i in range(3)]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path / "again")
    assert has_values(type(model).from_pretrained(tmp_path / "again"), values_of(original))
    tuned = with_adapters(model, reentrant=False)
    tuned(prompt()).logits.sum().backward()
    assert all(each.grad is not None for each in tuned.parameters() if each.requires_grad)
    tuned.save_pretrained(tmp_path / "adapter")


@pytest.mark.gpu
def test_a_model_with_diffusers_group_offloading_is_refused(tmp_path):
    """With a folder for them, the model's own weights hold garbage between its calls."""
    hooks, model = pytest.importorskip("diffusers.hooks"), stack(device="cpu")
    path = tmp_path / "model.safetensors"
    pytest.importorskip("safetensors.torch").save_file(model.state_dict(), path)
    hooks.apply_group_offloading(
        model, "cuda", offload_type="leaf_level", offload_to_disk_path=str(tmp_path / "groups")
    )
    for call, argument in [
        (vmm.torch.stream_weights, "1GiB"),
        (vmm.torch.offload_weights, "0"),
        (vmm.torch.load_model, path),
    ]:
        with pytest.raises(vmm.Unavailable, match="group offloading"):
            call(model, argument)
    assert all(each.is_cpu for each in model.parameters())


@pytest.mark.kernels
@pytest.mark.parametrize("source", ["cpu", "cuda", "checkpoint"])
def test_transformers(tmp_path, source):
    model, options = built("llama", **LARGE), {}
    wanted = generated_logits(copy.deepcopy(model).cuda())
    if source == "checkpoint":
        model.save_pretrained(tmp_path, max_shard_size="50MB")
        model, options = on_meta(model), {"checkpoint": tmp_path}
    assert_streams_the_same(
        model.cuda() if source == "cuda" else model, wanted, generated_logits, **options
    )


@pytest.mark.kernels
def test_a_pass_as_one_graph():
    def forward():
        return model(tokens, attention_mask=mask, use_cache=False).logits

    model, tokens, graph = built("llama", **LARGE), prompt(), torch.cuda.CUDAGraph()
    mask = torch.full((1, 1, 64, 64), -1e4, dtype=torch.bfloat16).triu(1).cuda()
    resident = copy.deepcopy(model).cuda()
    stream_with_least_budget(model)
    with torch.no_grad():
        forward()
        with torch.cuda.graph(graph):
            logits = forward()
        for first in (20, 30):
            tokens.copy_(prompt(first))
            graph.replay()
            assert_same_bits(logits, resident(tokens, attention_mask=mask, use_cache=False).logits)
            assert_same_bits(forward(), logits)


@pytest.mark.kernels
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(mode):
    """Fusion changes the rounding, so the resident model is compiled layer by layer too."""

    def run(model):
        for first in (30, 20, 10):  # It warms up, captures and replays.
            torch.compiler.cudagraph_mark_step_begin()
            logits = logits_of(model, prompt(first))
        return logits

    model = built("llama", **LARGE)
    resident = copy.deepcopy(model).cuda()
    for layer in (*resident.model.layers, *model.model.layers):
        layer.compile(mode=mode, fullgraph=True)
    assert_streams_the_same(model, run(resident), run)


@pytest.mark.kernels
def test_inductor_on_the_whole_model():
    model = built("llama", **LARGE)
    weights, compiled = vmm.torch.stream_weights(model, "1GiB"), torch.compile(model)
    assert set(weights.places().values()) == {"resident"}
    wanted = logits_of(compiled)
    torch.testing.assert_close(wanted, logits_of(model), atol=0.2, rtol=0)
    weights.set_budget(weights.stats().least_device_bytes)
    assert_same_bits(logits_of(compiled), wanted)


@pytest.mark.kernels
def test_generating_with_a_static_cache():
    """That makes transformers compile the model, with CUDA graphs."""
    model = built("llama", **SMALL)
    weights = vmm.torch.stream_weights(model, "1GiB")
    assert set(weights.places().values()) == {"resident"}
    wanted = generated_logits(model, cache_implementation="static")
    weights.set_budget(weights.stats().least_device_bytes)
    assert "resident" not in weights.places().values()
    assert_same_bits(generated_logits(model, cache_implementation="static"), wanted)


@pytest.mark.kernels
@pytest.mark.parametrize(("reentrant", "is_first"), [(None, True), (False, False), (True, True)])
def test_lora_training(reentrant, is_first):
    def train(model):
        adapters = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.SGD(adapters, lr=0.1)
        for first in (10, 20):
            optimizer.zero_grad()
            model(prompt(first), labels=prompt(first), use_cache=False).loss.backward()
            optimizer.step()
        return torch.cat([each.grad.flatten() for each in adapters])

    model = built("llama", **LARGE)
    wanted = train(with_adapters(copy.deepcopy(model), reentrant=reentrant).cuda())
    if not is_first:
        stream_with_least_budget(model)
    tuned = with_adapters(model, reentrant=reentrant)
    if is_first:
        stream_with_least_budget(tuned)
    assert_same_bits(train(tuned), wanted)


@pytest.mark.kernels
def test_diffusers(tmp_path):
    def step(model):
        with torch.no_grad():
            return model(**inputs).sample

    kind = pytest.importorskip("diffusers").FluxTransformer2DModel
    sizes = {"num_layers": 3, "num_single_layers": 3, "num_attention_heads": 4}
    kind(**sizes, joint_attention_dim=64).bfloat16().save_pretrained(tmp_path)
    shapes = {
        "hidden_states": (1, 64, 64),
        "encoder_hidden_states": (1, 16, 64),
        "pooled_projections": (1, 768),
        "timestep": (1,),
        "img_ids": (64, 3),
        "txt_ids": (16, 3),
    }
    inputs = {name: torch.rand(shape).bfloat16().cuda() for name, shape in shapes.items()}
    wanted = step(kind.from_pretrained(tmp_path, torch_dtype=torch.bfloat16).cuda())
    with torch.device("meta"):
        model = kind.from_config(kind.load_config(tmp_path))
    assert_streams_the_same(model, wanted, step, checkpoint=tmp_path, dtype=torch.bfloat16)


@pytest.mark.kernels
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torchao(device):
    quantization = pytest.importorskip("torchao.quantization")
    model = built("llama", **LARGE)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    wanted = logits_of(copy.deepcopy(model).cuda())
    assert_streams_the_same(model.to(device), wanted)


@pytest.mark.kernels
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(bits, device):
    """A model on the CPU is quantised as it reaches the GPU."""
    nn = pytest.importorskip("bitsandbytes").nn

    def quantised(linear):
        options = {"compute_dtype": torch.bfloat16} if bits == 4 else {"has_fp16_weights": False}
        kind = nn.LinearNF4 if bits == 4 else nn.Linear8bitLt
        new = kind(linear.in_features, linear.out_features, bias=False, **options)
        new.load_state_dict(linear.state_dict())
        return new

    def build():
        model = built("llama", **LARGE)
        for name, module in list(model.model.layers.named_modules()):
            if isinstance(module, torch.nn.Linear):
                model.model.layers.set_submodule(name, quantised(module))
        return model

    model = build().cuda() if device == "cuda" else build()  # `to("cpu")` would quantise it there.
    assert_streams_the_same(model, logits_of(build().cuda()))


@pytest.mark.kernels
@pytest.mark.parametrize("source", ["cpu", "checkpoint"])
def test_a_mixture_with_its_experts_offloaded(tmp_path, source):
    model, options = built("mixtral", **SMALL), {}
    wanted = logits_of(copy.deepcopy(model).cuda())
    if source == "checkpoint":
        model.save_pretrained(tmp_path)
        model, options = on_meta(model), {"checkpoint": tmp_path}
    vmm.torch.offload_weights(model, "*.experts", "experts", **options)
    stats = vmm.torch.stats("experts")
    assert stats.resident_bytes == 0 < stats.tensor_bytes
    assert_same_bits(logits_of(model), wanted)
