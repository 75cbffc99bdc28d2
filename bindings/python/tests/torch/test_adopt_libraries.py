"""Adopting what transformers and peft have built."""

import pytest
from support import MIB, torch
from tensors import has_values, resident_bytes, tag_of, values_of

import vmm.torch

pytestmark = pytest.mark.gpu


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def model(transformers, tmp_path):
    config = transformers.LlamaConfig(
        hidden_size=512,
        intermediate_size=2048,
        num_hidden_layers=2,
        num_attention_heads=4,
        vocab_size=8000,
        tie_word_embeddings=True,
        pad_token_id=0,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    return transformers.LlamaForCausalLM.from_pretrained(
        tmp_path, device_map="cuda", attn_implementation="eager"
    )


def prompt():
    return torch.arange(10, 26)[None].cuda()


def bytes_left():
    return sum(row.size for row in vmm.torch.audit().rows if row.kind.endswith("tensors"))


def test_from_pretrained(model):
    values = values_of(model)
    vmm.torch.adopt(model, "weights")
    vmm.torch.pause()
    assert torch.cuda.memory_reserved() == vmm.torch.stats().live_bytes
    with pytest.raises(vmm.InvalidState, match='"weights"'):
        model(prompt())
    vmm.torch.resume()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert has_values(model, values)


def test_an_adapter_that_peft_adds_afterwards_and_its_gradients(model):
    peft = pytest.importorskip("peft")
    vmm.torch.adopt(model, "weights")
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules="all-linear"))
    tuned(prompt()).logits.sum().backward()
    values = values_of(tuned)
    vmm.torch.pause()
    gradients = [each.grad for each in tuned.parameters() if each.requires_grad]
    assert {tag_of(each) for each in (*tuned.parameters(), *gradients)} == {"weights"}
    assert bytes_left() < MIB
    vmm.torch.resume()
    torch.testing.assert_close(values_of(tuned), values, rtol=0, atol=0, equal_nan=True)


def test_a_static_cache_that_is_made_lazily(transformers, model):
    cache = transformers.StaticCache(config=model.config, max_cache_len=4096)
    vmm.torch.adopt(cache, "kv", contents="zero")
    with torch.no_grad():
        model(prompt(), past_key_values=cache)
    assert vmm.torch.pause("kv").released_bytes >= 32 * MIB
    assert resident_bytes() == 0
    with pytest.raises(vmm.InvalidState, match='"kv"'):
        cache.reset()
    vmm.torch.resume("kv")
    assert tag_of(cache.layers[1].values) == "kv"


@pytest.mark.kernels
def test_compiled_generation_goes_on_after_its_cache_has_moved(transformers, model):
    cache = transformers.StaticCache(config=model.config, max_cache_len=64)
    vmm.torch.adopt([model, cache], "chat")
    answers = []
    for _ in range(3):
        tokens = model.generate(prompt(), past_key_values=cache, max_new_tokens=8, do_sample=False)
        answers.append(tokens.tolist())
        vmm.torch.pause()
        vmm.torch.resume()
        cache.reset()
    assert tag_of(cache.layers[0].keys) == "chat"
    assert answers == answers[:1] * 3
