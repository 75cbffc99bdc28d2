"""The rows for `vmm.torch.offload`. Each workload is timed before the offload and after it.

The graphs are captured before it, and are not captured again.
"""

import math
import statistics

import torch
from timing import GIB, copy_seconds, print_figure, seconds_of

import vmm.torch

from . import models
from .results import Results
from .settings import Settings
from .stream_profile import print_profile
from .workloads import Decoding, Graphed, Prefill, Workload


class Comparison:
    """Times a workload now, as the baseline for later timings."""

    def __init__(self, name: str, workload: Workload, settings: Settings) -> None:
        self.name, self.workload, self.settings = name, workload, settings
        self.expected = workload.sample().output
        self.resident_seconds, _ = self._time()

    def time_again(self, results: Results) -> float:
        """Returns the time that has been added to a step."""
        seconds, outputs = self._time()
        print(f"  {self.name}")
        print_figure("    resident, ms", self.resident_seconds * 1e3)
        print_figure("    offloaded, relative to resident", seconds / self.resident_seconds)
        results.check_bits(f"{self.name}, offloaded", outputs, self.expected)
        if self.settings.prints_profiles:
            print_profile("the offloaded model", self.workload)
        return seconds - self.resident_seconds

    def _time(self) -> tuple[float, list[torch.Tensor]]:
        samples = [self.workload.sample() for _ in range(self.settings.repeats)]
        times, outputs = zip(*samples, strict=True)
        return statistics.median(times), list(outputs)


def offloaded_experts(settings: Settings, results: Results) -> None:
    """First with just enough layers' experts offloaded for the model to fit, and then with all."""
    model = models.mixture_of_experts(settings)
    size, experts = models.weight_bytes(model), [each.mlp.experts for each in model.model.layers]
    tags = [f"experts of layer {index}" for index in range(len(experts))]
    for tag, module in zip(tags, experts, strict=True):
        vmm.torch.adopt(module, tag)

    # transformers' `generate` decodes with the first kernel, and prefills with the second.
    comparisons = []
    for kernel in ("batched_mm", "grouped_mm"):
        model.set_experts_implementation(kernel)
        workload = Decoding(model)
        read = _expert_bytes_read(workload, experts)
        name = f"decoding with {kernel}, as a graph"
        comparisons.append((Comparison(name, Graphed(workload), settings), read, 1.15))
    workload = Prefill(model, settings.tokens)
    read = _expert_bytes_read(workload, experts)
    name = f"a prefill of {settings.tokens} tokens"
    comparisons.append((Comparison(name, workload, settings), read, None))

    needed = math.ceil(settings.excess_bytes(size) / models.weight_bytes(experts[0]))
    for count in (needed, len(experts)):
        _offload(dict.fromkeys(tags[:count], size), size)
        for comparison, read, target in comparisons:
            added, offloaded_read = comparison.time_again(results), sum(read[:count])
            print_figure("    offloaded experts that a step reads, GiB", offloaded_read / GIB)
            print_figure(
                "    added time, relative to their copy",
                added / copy_seconds(offloaded_read),
                at_most=target,
            )


def offloaded_llama(settings: Settings, results: Results) -> None:
    """Offloading is the wrong way here: a prefill reads each weight many times."""
    model = models.llama(settings)
    size = models.weight_bytes(model)
    vmm.torch.adopt(model.model.layers, "layers")
    decoding = Decoding(model)
    decoding.sample()
    comparisons = [Comparison("decoding, as a graph", Graphed(decoding), settings)]
    for tokens in (settings.short_tokens, settings.tokens):
        name = f"a prefill of {tokens} tokens"
        comparisons.append(Comparison(name, Prefill(model, tokens), settings))

    offloaded = _offload({"layers": settings.excess_bytes(size)}, size)
    for comparison in comparisons:
        added = comparison.time_again(results)
        print_figure("    added time, relative to one copy", added / copy_seconds(offloaded))


def _offload(sizes: dict[str, int], model_bytes: int) -> int:
    """Offloads up to that much of each tag, and returns all that is offloaded now."""
    seconds = seconds_of(lambda: [vmm.torch.offload(tag, size) for tag, size in sizes.items()])
    offloaded = vmm.torch.stats().offloaded_bytes
    print(f"{offloaded / GIB:.2f} of {model_bytes / GIB:.2f} GiB offloaded, in {seconds:.1f} s")
    return offloaded


def _expert_bytes_read(workload: Workload, layers: list[torch.nn.Module]) -> list[int]:
    """For each layer, the mean size of the distinct experts that its router picks in a step."""
    picked = dict.fromkeys(layers, 0)

    def count(layer: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        _, expert_indices, _ = arguments
        picked[layer] += len(expert_indices.cpu().unique())

    hooks = [layer.register_forward_pre_hook(count) for layer in layers]
    workload.sample()
    for hook in hooks:
        hook.remove()
    return [
        models.weight_bytes(layer) * experts // (layer.num_experts * workload.steps)
        for layer, experts in picked.items()
    ]
