"""The row for vLLM's `cpu_offload_gb`, which decodes with whole-model CUDA graphs.

The weights are vLLM's dummy ones. It does not compress, so their values do not affect its speed.
"""

import os
import tempfile

from timing import GIB, copy_seconds, print_figure, require, seconds_of
from transformers import PretrainedConfig
from vllm import LLM, SamplingParams
from vllm.model_executor.offloader import get_offloader
from vllm_sleep import ENGINE_OPTIONS, ENVIRONMENT, PROMPT

from . import models
from .results import DecodingResult, Results
from .settings import Settings

NAME = "vLLM's cpu_offload_gb"
TOKENS = 16


def vllm_uva(settings: Settings, results: Results) -> None:
    """Kernels read the offloaded weights in pinned memory."""
    model = models.llama(settings, "meta")
    excess = models.excess_layers(model, settings) * models.weight_bytes(model.model.layers[0])
    llm = _start(model.config, excess / GIB)
    _measure(llm, get_offloader().cpu_offload_bytes, results)


def _start(config: PretrainedConfig, offloaded_gib: float) -> LLM:
    # vLLM 0.24 runs a Llama on its second model runner by default, which ignores offloading.
    os.environ.update(ENVIRONMENT, VLLM_USE_V2_MODEL_RUNNER="0", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    options = ENGINE_OPTIONS | {
        "cpu_offload_gb": offloaded_gib,
        "max_num_seqs": 1,
        "max_model_len": 64,
        "max_num_batched_tokens": 64,
        "kv_cache_memory_bytes": GIB // 16,
    }
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return LLM(folder, dtype="bfloat16", skip_tokenizer_init=True, **options)


def _measure(llm: LLM, host_bytes: int, results: Results) -> None:
    def fastest_seconds(tokens: int) -> float:
        sampling = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False
        )
        prompts = [{"prompt_token_ids": PROMPT}]
        return min(
            seconds_of(lambda: llm.generate(prompts, sampling, use_tqdm=False)) for _ in range(3)
        )

    require(host_bytes > 0, "vLLM has offloaded weights")
    prefill = fastest_seconds(1)
    seconds = (fastest_seconds(1 + TOKENS) - prefill) / TOKENS
    print(f"{NAME}, with {host_bytes / GIB:.2f} GiB offloaded")
    print_figure("    decoding, ms for a token", seconds * 1e3)
    print_figure("    relative to one copy of those bytes", seconds / copy_seconds(host_bytes))
    results.peer_decodings.append(DecodingResult(NAME, seconds, host_bytes))
