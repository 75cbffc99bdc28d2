"""A Llama model generates, sleeps while another model trains in its memory, and wakes unchanged.

python llama_sleep.py
torchrun --standalone --nproc-per-node 2 llama_sleep.py --hidden 1024 --layers 8
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

import vmm
import vmm.torch

MIB = 1 << 20
WARM_UP_CYCLES = 2  # Libraries load kernels and make workspaces at first use.
TOLERATED_GROWTH = {"device": 8 * MIB, "host": 32 * MIB}


def make_llama(hidden: int, layers: int, vocabulary: int, dtype: torch.dtype) -> PreTrainedModel:
    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 128,
        num_key_value_heads=max(hidden // 512, 1),
        vocab_size=vocabulary,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def generate(model: PreTrainedModel) -> list[int]:
    prompt = torch.arange(10, 26, device="cuda")[None]
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=8,
        max_new_tokens=8,
        do_sample=False,
        pad_token_id=0,
    )
    return tokens[0, prompt.shape[1] :].tolist()


def train_step(model: PreTrainedModel, optimizer: torch.optim.Optimizer) -> float:
    batch = torch.arange(256, device="cuda").view(2, 128) + int(os.environ.get("RANK", 0))
    loss = model(batch, labels=batch).loss
    loss.backward()
    if dist.is_initialized():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
    with vmm.torch.region("trainer"):  # The first step makes the optimizer's state.
        optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def memory_in_use() -> dict[str, int]:
    """Ranks may share a device, so all stand still while it is measured."""
    torch.cuda.empty_cache()
    if dist.is_initialized():
        dist.barrier()
    free, total = torch.cuda.mem_get_info()
    if dist.is_initialized():
        dist.barrier()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {"device": total - free, "host": pages * os.sysconf("SC_PAGE_SIZE")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hidden", type=int, default=4096, help="a multiple of 1024")
    parser.add_argument("--layers", type=int, default=19)
    parser.add_argument("--cycles", type=int, default=20)
    arguments = parser.parse_args()
    rank = int(os.environ.get("RANK", 0))
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    torch.manual_seed(0)

    quota = vmm.Quota()
    vmm.torch.arena(quota=quota)
    with vmm.torch.region("weights", detect_changes=True, pack=True):
        policy = make_llama(arguments.hidden, arguments.layers, 32000, torch.bfloat16).eval()
    quota.set_limit(quota.used())  # So the trainer has only the memory that the policy gives back.
    expected = generate(policy)
    print(f"rank {rank}: {quota.used() // MIB} MiB of weights generate {expected}")

    vmm.torch.pause("weights")
    with vmm.torch.region("trainer", retain=True):
        trainer = make_llama(arguments.hidden // 2, arguments.layers // 4 or 1, 1024, torch.float32)
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=1e-4, fused=True)
    vmm.torch.swap("trainer", "weights")

    history = []
    for cycle in range(1, arguments.cycles + 1):
        awake = memory_in_use()
        sleep = vmm.torch.pause("weights")
        freed = awake["device"] - memory_in_use()["device"]
        vmm.torch.resume("trainer")
        loss = train_step(trainer, optimizer)
        vmm.torch.pause("trainer")
        wake = vmm.torch.resume("weights")
        if (tokens := generate(policy)) != expected:
            sys.exit(f"rank {rank}, cycle {cycle}: the model woke up and said {tokens}")
        history.append(memory_in_use())
        if rank == 0:
            print(
                f"cycle {cycle:2}: slept in {sleep.total_seconds * 1e3:.0f} ms and freed "
                f"{freed // MIB} MiB, loss {loss:.3f}, woke in {wake.total_seconds * 1e3:.0f} ms; "
                f"in use {history[-1]['device'] // MIB} MiB, host {history[-1]['host'] // MIB} MiB"
            )

    if dist.is_initialized():
        dist.destroy_process_group()
    settled = history[min(WARM_UP_CYCLES, len(history)) - 1]
    for kind, tolerated in TOLERATED_GROWTH.items():
        growth = history[-1][kind] - settled[kind]
        print(f"rank {rank}: {kind} memory grew by {growth / MIB:.1f} MiB after the warm-up")
        if growth > tolerated:
            sys.exit(f"rank {rank}: {kind} memory is growing")
    print(f"rank {rank}: the same tokens in all {arguments.cycles} cycles")


if __name__ == "__main__":
    main()
