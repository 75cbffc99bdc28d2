"""The language models. Each has over 20 GiB of Gaussian bf16 weights, made on the GPU."""

import torch
from llama import make_llama
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3MoeConfig

from .settings import Settings


def llama(settings: Settings, device: str = "cuda") -> PreTrainedModel:
    """Llama 3 8B with more layers."""
    hidden, layers = (512, 52) if settings.is_tiny else (4096, 52)
    return make_llama(hidden, layers, torch.bfloat16, device).eval()


def mixture_of_experts(settings: Settings, device: str = "cuda") -> PreTrainedModel:
    """Qwen3-30B-A3B with fewer layers. A token reads 8 of the 128 experts in each."""
    hidden = 128 if settings.is_tiny else 2048
    config = Qwen3MoeConfig(
        vocab_size=32000,
        hidden_size=hidden,
        head_dim=128,
        moe_intermediate_size=hidden * 3 // 8,
        num_hidden_layers=18,
        num_experts=128,
        num_experts_per_tok=8,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def weight_bytes(module: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def excess_layers(llama: PreTrainedModel, settings: Settings) -> int:
    """How many layers do not fit. It is rounded down, in favour of the other offloaders."""
    return settings.excess_bytes(weight_bytes(llama)) // weight_bytes(llama.model.layers[0])
