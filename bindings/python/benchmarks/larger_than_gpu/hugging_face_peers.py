"""The rows for accelerate and for diffusers' group offloading.

Both offload only what does not fit, rounded down to whole layers, from pinned memory. Their host
memory is counted as the bytes of those layers, although PyTorch rounds pinned buffers up.
"""

import functools
from collections.abc import Callable

import torch
from accelerate import dispatch_model
from diffusers.hooks import apply_group_offloading
from timing import GIB, copy_seconds, print_figure
from transformers import PreTrainedModel

from . import models
from .results import DecodingResult, Results
from .settings import Settings
from .workloads import Decoding, Prefill, Sample, Workload

Offloader = Callable[[PreTrainedModel, list[int]], None]
"""Offloads the layers with those indices."""


def accelerate(settings: Settings, results: Results) -> None:
    """It has no setting that copies ahead, but can copy a whole layer before it runs any of it."""
    for unit, classes in (("module", None), ("layer", ["LlamaDecoderLayer"])):
        offload = functools.partial(_offload_by_accelerate, preload_module_classes=classes)
        _measure(f"accelerate, one {unit} at a time", offload, 0, settings, results)


def group_offload(settings: Settings, results: Results) -> None:
    """It holds two offloaded layers on the GPU: the one that runs, and the next."""
    _measure("diffusers' group offloading", _offload_by_groups, 2, settings, results)


def _offload_by_accelerate(
    model: PreTrainedModel, indices: list[int], preload_module_classes: list[str] | None
) -> None:
    """`from_pretrained` would leave the weights in pageable memory, which copies more slowly."""
    others = ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head")
    device_map: dict[str, int | str] = dict.fromkeys(others, 0)
    for index, layer in enumerate(model.model.layers):
        device_map[f"model.layers.{index}"] = "cpu" if index in indices else 0
        if index in indices:
            _move_to_pinned_memory(layer)
    dispatch_model(
        model,
        device_map,
        skip_keys=["past_key_values"],
        preload_module_classes=preload_module_classes,
    )


class _OffloadedLayers(torch.nn.Module):
    """Group offloading applies to all that a module holds, so this holds only some of a model."""

    def __init__(self, model: PreTrainedModel, indices: list[int]) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(model.model.layers[index] for index in indices)
        self.other = torch.nn.Identity()  # diffusers copies ahead only if there is such a child.
        self.forward = model.forward


def _offload_by_groups(model: PreTrainedModel, indices: list[int]) -> None:
    offloaded = _OffloadedLayers(model, indices)
    _move_to_pinned_memory(offloaded)
    apply_group_offloading(
        offloaded,
        "cuda",
        num_blocks_per_group=1,
        use_stream=True,
        record_stream=True,
        exclude_kwargs=["past_key_values"],
    )
    model.forward = offloaded.__call__


def _move_to_pinned_memory(module: torch.nn.Module) -> None:
    for weight in module.parameters():
        weight.data = torch.empty_like(weight, device="cpu", pin_memory=True).copy_(weight)


def _measure(
    name: str, offload: Offloader, staged_layers: int, settings: Settings, results: Results
) -> None:
    """`staged_layers` offloaded layers are on the GPU at a time, and take others' room."""
    model = models.llama(settings)
    decoding, prefill = Decoding(model), Prefill(model, settings.tokens)
    expected = {workload: _fastest_sample(workload) for workload in (decoding, prefill)}

    layers, layer_bytes = len(model.model.layers), models.weight_bytes(model.model.layers[0])
    count = models.excess_layers(model, settings) + staged_layers
    offload(model, [(number + 1) * layers // count - 1 for number in range(count)])
    host_bytes = count * layer_bytes
    print(f"{name}, with {count} layers offloaded ({host_bytes / GIB:.2f} GiB)")

    seconds, output = _fastest_sample(decoding)
    print_figure("    decoding, ms for a token", seconds * 1e3)
    print_figure("    relative to one copy of those layers", seconds / copy_seconds(host_bytes))
    results.check_bits(f"{name}, decoding", [output], expected[decoding].output)
    results.peer_decodings.append(DecodingResult(name, seconds, host_bytes))

    seconds, output = _fastest_sample(prefill)
    print_figure(
        f"    a prefill of {settings.tokens} tokens, relative to resident",
        seconds / expected[prefill].step_seconds,
    )
    results.check_bits(f"{name}, prefill", [output], expected[prefill].output)


def _fastest_sample(workload: Workload) -> Sample:
    return min((workload.sample() for _ in range(3)), key=lambda sample: sample.step_seconds)
