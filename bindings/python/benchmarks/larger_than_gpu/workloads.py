"""What is timed. Given equal models, a workload gives the same output in every sample."""

import abc
from typing import NamedTuple

import torch
from timing import seconds_of
from transformers import AttentionInterface, PreTrainedModel, StaticCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# During a capture transformers gives "sdpa" an explicit mask, which selects a slower kernel and so
# would hide more of the copying. Under a name of its own it gets no mask, and is still causal.
UNMASKED_SDPA = "causal_without_mask"
AttentionInterface.register(UNMASKED_SDPA, sdpa_attention_forward)


class Sample(NamedTuple):
    step_seconds: float
    output: torch.Tensor


class Workload(abc.ABC):
    steps = 1
    """How many steps a sample has."""

    def restart(self) -> None:  # noqa: B027
        """Prepares a sample. It is not timed."""

    @abc.abstractmethod
    def step(self) -> torch.Tensor:
        """One pass through the model. It can be captured."""

    def run_steps(self) -> torch.Tensor:
        for _ in range(self.steps):
            output = self.step()
        return output

    def sample(self) -> Sample:
        self.restart()
        outputs = []
        seconds = seconds_of(lambda: outputs.append(self.run_steps()))
        return Sample(seconds / self.steps, outputs[0].cpu())


class Prefill(Workload):
    def __init__(self, model: PreTrainedModel, tokens: int) -> None:
        self.model = model
        self.prompt = _random_tokens(model, tokens)

    def restart(self) -> None:
        self.model.set_attn_implementation(UNMASKED_SDPA)

    def step(self) -> torch.Tensor:
        return self.model(self.prompt, use_cache=False, logits_to_keep=1).logits


class Decoding(Workload):
    """Greedy decoding at batch 1. The last logits depend on every earlier step."""

    steps = 8

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.first_token = _random_tokens(model, 1)
        self.token = self.first_token.clone()
        self.cache = StaticCache(model.config, max_cache_len=64)

    def restart(self) -> None:
        self.model.set_attn_implementation("sdpa")
        self.cache.reset()
        self.token.copy_(self.first_token)

    def step(self) -> torch.Tensor:
        logits = self.model(self.token, past_key_values=self.cache).logits
        self.token.copy_(logits.argmax(-1))
        return logits


class Graphed(Workload):
    """Another workload, whose step is captured as one CUDA graph. That must have run before."""

    def __init__(self, eager: Workload) -> None:
        self.eager, self.steps = eager, eager.steps
        self.graph = torch.cuda.CUDAGraph()
        eager.restart()
        with torch.cuda.graph(self.graph):
            self.output = eager.step()

    def restart(self) -> None:
        self.eager.restart()
        self.output.zero_()

    def step(self) -> torch.Tensor:
        self.graph.replay()
        return self.output


def _random_tokens(model: PreTrainedModel, count: int) -> torch.Tensor:
    torch.manual_seed(1)
    return torch.randint(model.config.vocab_size, (1, count)).to(model.device)
