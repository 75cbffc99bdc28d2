"""Reinforcement learning on one GPU, which a generator and a trainer use in turn.

Each step generates, trains, and updates the generator's weights. The program runs once without vmm
and once with it, and fails unless both give the same tokens and losses.
"""

import argparse
import copy
import gc
import os
import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel, StaticCache

import vmm.torch

BATCH, PROMPT_LENGTH, ANSWER_LENGTH, VOCABULARY = 8, 8, 16, 4096


class TagsInTurn:
    """Keeps only the tags that the next phase needs on the GPU."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled

    def adopt(self, owner: object, tag: str, **options: object) -> None:
        if self.is_enabled:
            vmm.torch.adopt(owner, tag, **options)

    def need(self, *tags: str) -> None:
        if self.is_enabled:
            vmm.torch.pause(set(vmm.torch.arena().tags()).difference(tags))
            vmm.torch.resume(tags)


def make_llama(hidden: int, layers: int) -> PreTrainedModel:
    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 128,
        vocab_size=VOCABULARY,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


@torch.no_grad()
def generate(generator: PreTrainedModel, cache: StaticCache) -> torch.Tensor:
    cache.reset()
    tokens = newest = torch.randint(VOCABULARY, (BATCH, PROMPT_LENGTH), device="cuda")
    for _ in range(ANSWER_LENGTH):
        logits = generator(newest, past_key_values=cache).logits[:, -1]
        newest = torch.multinomial(logits.float().softmax(-1), 1)
        tokens = torch.cat([tokens, newest], dim=1)
    return tokens


def train(policy: PreTrainedModel, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> float:
    """One step of REINFORCE, which rewards even tokens."""
    answers = tokens[:, PROMPT_LENGTH:]
    rewards = (answers % 2 == 0).float().mean(1)
    logits = policy(tokens[:, :-1], use_cache=False).logits[:, PROMPT_LENGTH - 1 :]
    log_probabilities = logits.log_softmax(-1).gather(2, answers[..., None]).mean((1, 2))
    loss = -((rewards - rewards.mean()) * log_probabilities).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@torch.no_grad()
def update_weights(generator: PreTrainedModel, policy: PreTrainedModel) -> None:
    """It writes the buffers too, so the generator's old contents need no backup."""
    targets = (*generator.parameters(), *generator.buffers())
    for target, source in zip(targets, (*policy.parameters(), *policy.buffers()), strict=True):
        target.copy_(source)


def run(arguments: argparse.Namespace, memory: TagsInTurn) -> list[tuple[list[list[int]], float]]:
    torch.manual_seed(0)
    policy = make_llama(arguments.hidden, arguments.layers)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-5, fused=True)
    generator = copy.deepcopy(policy).bfloat16().eval()
    cache = StaticCache(config=generator.config, max_cache_len=PROMPT_LENGTH + ANSWER_LENGTH)

    memory.adopt(policy, "policy", retain=True)
    memory.adopt(optimizer, "optimizer", retain=True)
    memory.adopt(generator, "generator", contents="discard")
    memory.adopt(cache, "kv", contents="zero")

    history = []
    for step in range(1, arguments.steps + 1):
        memory.need("generator", "kv")
        tokens = generate(generator, cache)
        free, total = torch.cuda.mem_get_info()
        memory.need("policy", "optimizer")
        loss = train(policy, optimizer, tokens)
        memory.need("policy", "generator")
        update_weights(generator, policy)
        history.append((tokens.tolist(), loss))
        print(f"step {step}: loss {loss:+.6f}, {(total - free) >> 20} MiB in use while generating")
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hidden", type=int, default=2048, help="a multiple of 128")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)

    print("Without vmm:")
    expected = run(arguments, TagsInTurn(is_enabled=False))
    gc.collect()
    print("With vmm:")
    if run(arguments, TagsInTurn(is_enabled=True)) != expected:
        sys.exit("The tokens or the losses differ.")
    print("The tokens and the losses are the same.")


if __name__ == "__main__":
    main()
