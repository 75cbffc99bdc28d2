"""The Llama that the benchmarks run. With 4096 hidden units its layers are those of Llama 3 8B."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel


def llama_config(hidden: int, layers: int) -> LlamaConfig:
    return LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 128,
        num_key_value_heads=hidden // 512,
        max_position_embeddings=8192,
    )


def make_llama(
    hidden: int, layers: int, dtype: torch.dtype, device: str = "cuda"
) -> PreTrainedModel:
    """Its weights are normally distributed, and the same in every call."""
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(llama_config(hidden, layers), dtype=dtype)
