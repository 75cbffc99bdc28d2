"""load_model beside the from_pretrained of transformers, diffusers and timm.

Importing one of them takes seconds in each test's process, so a test has several cases.
"""

import copy
import json

import pytest
from loaded_models import assert_same_model, load_and_sleep, state_of
from support import MIB, torch

import vmm
import vmm.torch

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.gpu

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 100,
}


def llama(**changes):
    transformers = pytest.importorskip("transformers")
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL | changes))


def mixtral():
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=12)
    return transformers.MixtralForCausalLM(config)


def on_meta(kind, folder, **changes):
    with torch.device("meta"):
        return kind(kind.config_class.from_pretrained(folder, **changes))


def check_as_from_pretrained(kind, folder, **options):
    model, wanted = on_meta(kind, folder), kind.from_pretrained(folder, **options)
    result = load_and_sleep(model, folder, **options)
    assert_same_model(model, wanted)
    assert model.config.dtype == wanted.config.dtype
    return model, result


def rewrite(path, change):
    tensors = {name: each.clone() for name, each in safetensors.load_file(path).items()}
    safetensors.save_file(change(tensors), path, metadata={"format": "pt"})


def check_refused(model, folder, reason, kind=vmm.InvalidArgument):
    before = state_of(model)
    with pytest.raises(kind, match=reason):
        vmm.torch.load_model(model, folder, "w")
    assert state_of(model) == before


def test_however_a_tied_model_was_built_it_becomes_that_of_from_pretrained(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    saved = llama(tie_word_embeddings=True).bfloat16()
    saved.generation_config.eos_token_id = [5, 6]
    saved.save_pretrained(tmp_path, max_shard_size="20KB")
    kind = type(saved)
    wanted = kind.from_pretrained(tmp_path)

    def build():
        return kind(kind.config_class.from_pretrained(tmp_path))

    with accelerate.init_empty_weights():
        with_empty_weights = build()
    with_garbage = on_meta(kind, tmp_path).to_empty(device="cpu")
    with_garbage.model.rotary_emb.inv_freq.fill_(7)
    built = [on_meta(kind, tmp_path), build().to("meta"), with_empty_weights, with_garbage, build()]
    for model in (*built, build().cuda(), build().bfloat16().cuda()):
        assert load_and_sleep(model, tmp_path) == ([], [])
        assert_same_model(model, wanted)
        assert model.generation_config.eos_token_id == [5, 6]
    model.init_weights()
    assert_same_model(model, wanted)

    model = on_meta(kind, tmp_path).requires_grad_(False)
    model.generation_config.max_new_tokens = 3
    load_and_sleep(model, tmp_path)
    assert_same_model(model, wanted.requires_grad_(False))
    assert model.generation_config.max_new_tokens == 3

    wrapper = torch.nn.ModuleDict({"inner": on_meta(kind, tmp_path)})
    wanted = torch.nn.ModuleDict({"inner": llama(tie_word_embeddings=True)})
    safetensors.save_model(wanted, tmp_path / "wrapper.safetensors")
    load_and_sleep(wrapper, tmp_path / "wrapper.safetensors")
    assert_same_model(wrapper, wanted)


def test_ties_and_types_follow_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    for change, is_tied in [
        (lambda tensors: {head: tensors.pop(embedding), **tensors}, True),
        (lambda tensors: {head: tensors[embedding].clone(), **tensors}, True),
        (lambda tensors: {head: tensors[embedding] + 1, **tensors}, False),
    ]:
        llama(tie_word_embeddings=True).save_pretrained(tmp_path)
        rewrite(tmp_path / "model.safetensors", change)
        model, _ = check_as_from_pretrained(transformers.LlamaForCausalLM, tmp_path)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
        on_gpu = llama(tie_word_embeddings=True).cuda()
        load_and_sleep(on_gpu, tmp_path)
        assert_same_model(on_gpu, model)

    kind = transformers.T5ForConditionalGeneration
    t5 = kind(transformers.T5Config(vocab_size=50, d_model=16, d_ff=32, num_layers=1, d_kv=4))
    t5.save_pretrained(tmp_path)
    t5.half().save_pretrained(tmp_path / "half", variant="fp16")
    (tmp_path / "half/model.fp16.safetensors").rename(tmp_path / "model.fp16.safetensors")
    for options in ({}, {"variant": "fp16"}, {"dtype": torch.bfloat16}, {"dtype": torch.float16}):
        model, _ = check_as_from_pretrained(kind, tmp_path, **options)
    kept = model.encoder.block[0].layer[1].DenseReluDense.wo
    assert (kept.weight.dtype, model.shared.weight.dtype) == (torch.float32, torch.float16)

    halved = on_meta(kind, tmp_path).half()
    load_and_sleep(halved, tmp_path)
    assert_same_model(halved, model)

    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": None}))
    model, _ = check_as_from_pretrained(kind, tmp_path, variant="fp16")
    assert model.dtype == torch.float16


def test_prefixes_legacy_names_and_the_heads_of_other_tasks(tmp_path):
    transformers = pytest.importorskip("transformers")

    def as_of_old(tensors):
        for old, new in [("LayerNorm.gamma", "LayerNorm.weight"), ("Norm.beta", "Norm.bias")]:
            tensors = {name.replace(new, old): each + 1 for name, each in tensors.items()}
        return tensors | {"bert.embeddings.position_ids": torch.arange(512)[None]}

    transformers.BertForPreTraining(transformers.BertConfig(**SMALL)).save_pretrained(tmp_path)
    rewrite(tmp_path / "model.safetensors", as_of_old)
    assert check_as_from_pretrained(transformers.BertForPreTraining, tmp_path)[1] == ([], [])
    for kind in (transformers.BertModel, transformers.BertForMaskedLM):
        _, result = check_as_from_pretrained(kind, tmp_path)
        assert "cls.seq_relationship.weight" in result.unexpected_keys
        check_refused(on_meta(kind, tmp_path, num_hidden_layers=1), tmp_path, "no place.*layer.1")
    check_refused(on_meta(kind, tmp_path, vocab_size=99), tmp_path, r"shape \[100.* \[99")

    transformers.BertModel.from_pretrained(tmp_path).save_pretrained(tmp_path / "base")
    kind = transformers.BertForSequenceClassification
    model = on_meta(kind, tmp_path / "base")
    check_refused(model, tmp_path / "base", "it lacks 'classifier.bias', 'classifier.weight'")
    load_and_sleep(model, tmp_path / "base", strict=False)
    assert_same_model(model, kind.from_pretrained(tmp_path / "base"), random=["classifier.weight"])
    assert 0.01 < model.classifier.weight.cpu().std() < 0.04


def test_experts_are_merged_and_saved_again_as_they_were(tmp_path):
    saved, path = mixtral(), tmp_path / "model.safetensors"
    saved.save_pretrained(tmp_path)
    expert = "model.layers.0.block_sparse_moe.experts.10.w1.weight"
    assert expert in safetensors.load_file(path)
    for dtype in (torch.bfloat16, torch.float32):
        model, result = check_as_from_pretrained(type(saved), tmp_path, dtype=dtype)
        assert result == ([], [])
    model.cpu().save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == path.read_bytes()

    rewrite(path, lambda tensors: {name: each for name, each in tensors.items() if name != expert})
    check_refused(on_meta(type(saved), tmp_path), tmp_path, "does not fit.*gate_up_proj")


def test_an_old_release_of_transformers_is_refused(tmp_path, monkeypatch):
    model = llama()
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("transformers.__version__", "4.57.3")
    check_refused(model, tmp_path, r"needs transformers 5\.8 or later", vmm.Unavailable)


def test_code_that_sets_its_buffers_only_in_its_constructor(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Own(transformers.LlamaModel):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("steps", torch.arange(5.0), persistent=False)

    wanted = Own(transformers.LlamaConfig(**SMALL)).eval()
    wanted.save_pretrained(tmp_path)
    model = on_meta(Own, tmp_path)
    load_and_sleep(model, tmp_path)
    assert_same_model(model, wanted)


def test_dynamic_rope_and_frozen_tables_are_as_after_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = llama(rope_parameters=rope, max_position_embeddings=8)
    model.save_pretrained(tmp_path)
    model(torch.arange(20)[None])
    assert model.model.rotary_emb.max_seq_len_cached == 20
    load_and_sleep(model, tmp_path)
    assert_same_model(model, type(model).from_pretrained(tmp_path))
    assert model.model.rotary_emb.max_seq_len_cached == 8

    # Its constructor freezes the position tables, and its checkpoints leave them out.
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.MarianConfig(vocab_size=50, d_model=32, pad_token_id=0, **layers)
    transformers.MarianMTModel(config).save_pretrained(tmp_path / "tables")
    _, result = check_as_from_pretrained(transformers.MarianMTModel, tmp_path / "tables")
    assert result == ([], [])


def test_an_adapter_in_the_folder_is_applied_as_from_pretrained_does(tmp_path):
    peft = pytest.importorskip("peft")
    saved = llama()
    saved.save_pretrained(tmp_path)
    kind = type(saved)
    peft.get_peft_model(saved, peft.LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path)
    model, _ = check_as_from_pretrained(kind, tmp_path)
    assert any("lora_B" in name for name, _ in model.named_parameters())

    (tmp_path / "adapter_model.safetensors").write_bytes(b"damaged")
    check_refused(on_meta(kind, tmp_path), tmp_path, "header", Exception)


def test_diffusers_models(tmp_path):
    diffusers = pytest.importorskip("diffusers")

    def check(kind, folder, variant=None, dtype=None):
        wanted = kind.from_pretrained(folder, variant=variant, torch_dtype=dtype)
        for device in ("meta", "cpu"):
            with torch.device(device):
                model = kind.from_config(kind.load_config(folder))
            assert load_and_sleep(model, folder, variant=variant, dtype=dtype) == ([], [])
            assert_same_model(model, wanted)
        return model

    vae = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4)
    vae.save_pretrained(tmp_path)
    copy.deepcopy(vae).half().save_pretrained(tmp_path, variant="fp16", max_shard_size="10KB")
    rewrite(
        tmp_path / "diffusion_pytorch_model.safetensors",
        lambda tensors: {name.replace("to_q", "query"): each for name, each in tensors.items()},
    )
    for options in ({}, {"variant": "fp16"}, {"variant": "fp16", "dtype": torch.float16}):
        check(type(vae), tmp_path, **options)

    # It has buffers that are not saved, and modules that are kept in fp32.
    video = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=8, ffn_dim=8, num_layers=1
    )
    video.save_pretrained(tmp_path / "video")
    check(type(video), tmp_path / "video")
    model = check(type(video), tmp_path / "video", dtype=torch.bfloat16)
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16, torch.float32}
    assert dict(model.named_buffers()).keys() - model.state_dict().keys()


def test_timm_models(tmp_path):
    timm = pytest.importorskip("timm")
    for name, options in [
        ("test_resnet", {}),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 6, "depths": (2,), "num_heads": (3,)}),
    ]:
        wanted = timm.create_model(name, **options)
        safetensors.save_file(wanted.state_dict(), tmp_path / "model.safetensors")
        with torch.device("meta"):
            model = timm.create_model(name, **options)
        assert load_and_sleep(model, tmp_path) == ([], [])
        assert_same_model(model, wanted)
    assert dict(model.named_buffers()).keys() - model.state_dict().keys()


@pytest.mark.kernels
def test_the_logits_are_those_of_from_pretrained_and_the_files_are_the_backup(tmp_path):
    tokens = torch.arange(10, 26, device="cuda")[None]
    tied = llama(tie_word_embeddings=True, hidden_size=512, vocab_size=32000).bfloat16()
    for tag, saved in [("tied", tied), ("experts", mixtral())]:
        saved.save_pretrained(tmp_path / tag, max_shard_size="10MB")
        wanted = type(saved).from_pretrained(tmp_path / tag, device_map="cuda")
        for device in ("meta", "cpu", "cuda"):
            with torch.device(device):
                model = type(saved)(saved.config_class.from_pretrained(tmp_path / tag))
            vmm.torch.load_model(model, tmp_path / tag, tag + device, immutable=True)
            assert vmm.torch.pause(tag + device).saved_bytes < 4 * MIB
            vmm.torch.resume(tag + device)
            torch.testing.assert_close(model(tokens).logits, wanted(tokens).logits)
