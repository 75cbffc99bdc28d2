"""One configuration of side_by_side.py. It waits for a line of input, and prints one of JSON."""

import argparse
import contextlib
import gc
import json
import os
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torch_memory_saver
import vmm.torch

HIDDEN, KEYS, INTERMEDIATE = 4096, 1024, 14336
LAYER = [HIDDEN, KEYS, KEYS, HIDDEN, INTERMEDIATE, INTERMEDIATE, INTERMEDIATE]


def timed(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def resident_host_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def time_cycles(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.kind == "saver":
        saver = torch_memory_saver.torch_memory_saver
        saver.retain_cpu_backup = arguments.retain
        region = saver.region(enable_cpu_backup=True, cpu_backup_backend=arguments.backend)
    else:
        saver = vmm.torch
        region = vmm.torch.region(detect_changes=True, pack=True)
    with region:
        weights = [
            torch.empty(rows, HIDDEN, dtype=torch.bfloat16, device="cuda")
            for rows in LAYER * arguments.layers
        ]
    size = sum(tensor.nbytes for tensor in weights)
    expected = [torch.empty_like(tensor) for tensor in weights]
    cycles: list[dict[str, float]] = []
    # Retaining cycles are one copy each way, so the link's drift needs more of them to even out.
    for cycle in range(arguments.cycles * (3 if arguments.retain else 1)):
        if cycle == 0 or arguments.rewrite:
            for tensor, copy in zip(weights, expected, strict=True):
                copy.copy_(tensor.normal_(0, 0.02))
        if cycle == 0:
            torch.equal(weights[0], expected[0])  # Loads its kernels, which takes host memory.
            host_before = resident_host_bytes()
        torch.cuda.empty_cache()
        time.sleep(1)  # So that no pause finds the last backup still on its way out.
        free_before = torch.cuda.mem_get_info()[0]
        pause = timed(saver.pause)
        host_bytes = resident_host_bytes() - host_before
        if torch.cuda.mem_get_info()[0] - free_before < 0.98 * size:
            raise SystemExit("the pause did not free the tensors' memory")
        resume = timed(saver.resume)
        if not all(map(torch.equal, weights, expected)):
            raise SystemExit("the tensors came back changed")
        cycles.append({"pause": pause, "resume": resume, "host_bytes": host_bytes})
    return {"bytes": size, "cycles": cycles}


def time_generation(arguments: argparse.Namespace) -> dict[str, list[float]]:
    """Inside, the weights, the cache and the activations all lie in a region."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        hidden_size=HIDDEN,
        intermediate_size=INTERMEDIATE,
        num_key_value_heads=KEYS // 128,
        num_hidden_layers=arguments.layers,
    )
    sides = {"outside": contextlib.nullcontext, "inside": vmm.torch.region}
    models = {}
    for side, context in sides.items():
        torch.manual_seed(0)
        with context(), torch.device("cuda"):
            models[side] = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.arange(10, 26, device="cuda")[None]
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    options["attention_mask"] = torch.ones_like(prompt)

    # Many short runs, in alternating order, because the noise is larger than the effect.
    gc.disable()
    times: dict[str, list[float]] = {side: [] for side in sides}
    for pair in range(62):
        for side in sorted(sides, reverse=pair % 2 == 0):
            with sides[side]():
                times[side].append(timed(lambda s=side: models[s].generate(prompt, **options)))
    return {side: each[2:] for side, each in times.items()}


def time_allocation(arguments: argparse.Namespace) -> dict[str, float]:
    """Seconds to make and drop one small tensor. The first region wraps PyTorch's allocator."""
    device = torch.device("cuda", 0)

    def fastest() -> float:
        return (
            min(timeit.repeat(lambda: torch.empty(8, device=device), number=5000, repeat=40)) / 5000
        )

    times = {"plain PyTorch": fastest()}
    with vmm.torch.region():
        times["inside a region"] = fastest()
    return times | {"outside": fastest()}


KINDS = {
    "saver": time_cycles,
    "vmm": time_cycles,
    "generation": time_generation,
    "allocation": time_allocation,
}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--retain", action="store_true")
    parser.add_argument("--backend", choices=["pinned", "mmap"])
    parser.add_argument("--rewrite", action="store_true")
    parser.add_argument("--layers", type=int, required=True)
    parser.add_argument("--cycles", type=int, required=True)
    arguments = parser.parse_args()
    if arguments.kind == "generation":
        import transformers.models.llama.modeling_llama  # noqa: F401
    print(torch_memory_saver.__file__, flush=True)
    input()
    torch.manual_seed(0)
    print(json.dumps(KINDS[arguments.kind](arguments)))


if __name__ == "__main__":
    main()
