"""The row for a diffusion transformer. It is apart because only it needs diffusers' models."""

import functools

import torch
from diffusers import FluxTransformer2DModel

from .results import Results
from .settings import Settings
from .streaming import MOST_RELATIVE_TIME, Comparison
from .workloads import Workload


def flux(settings: Settings, device: str = "cuda") -> FluxTransformer2DModel:
    """The diffusion transformer of FLUX.1, whose blocks are of two sizes."""
    with torch.device("meta"):
        model = FluxTransformer2DModel(num_attention_heads=2 if settings.is_tiny else 24)
    model = torch.nn.Module.to(model, torch.bfloat16).to_empty(device=device)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        is_norm_scale = weight.dim() == 1 and name.endswith("weight")
        weight.normal_(1 if is_norm_scale else 0, 0.02)
    return model.eval()


class DiffusionStep(Workload):
    """One denoising step of FLUX.1, for a prompt of 512 tokens."""

    def __init__(self, model: torch.nn.Module, pixels_per_side: int) -> None:
        torch.manual_seed(1)
        config, patches_per_side = model.config, pixels_per_side // 16
        positions = torch.arange(patches_per_side, dtype=torch.float32)
        inputs = {
            "hidden_states": torch.randn(1, patches_per_side**2, config.in_channels),
            "encoder_hidden_states": torch.randn(1, 512, config.joint_attention_dim),
            "pooled_projections": torch.randn(1, config.pooled_projection_dim),
            "timestep": torch.tensor([0.5]),
            "img_ids": torch.cartesian_prod(torch.zeros(1), positions, positions),
            "txt_ids": torch.zeros(512, 3),
        }
        self.model = model
        self.inputs = {name: each.bfloat16().to(model.device) for name, each in inputs.items()}

    def step(self) -> torch.Tensor:
        return self.model(**self.inputs).sample


def diffusion(settings: Settings, results: Results) -> None:
    pixels = 64 if settings.is_tiny else 1024
    name = f"A step of FLUX.1 for {pixels} x {pixels} pixels"
    workload = functools.partial(DiffusionStep, pixels_per_side=pixels)
    comparison = Comparison(name, flux(settings), workload, settings, results)
    for ratio in settings.ratios:
        comparison.measure(ratio, target=MOST_RELATIVE_TIME)
