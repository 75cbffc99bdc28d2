"""The settings of PyTorch's allocator."""

import re

import torch


def exchange_expandable_segments(is_on: bool) -> bool:
    """Returns whether they were on."""
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    if settings["expandable_segments"] != is_on:
        # PyTorch resets some of the settings that the text leaves out.
        others = re.sub(r"expandable_segments\s*:[^,]*,?", "", settings["PYTORCH_CUDA_ALLOC_CONF"])
        text = f"expandable_segments:{is_on},{others}".rstrip(", ")
        torch._C._accelerator_setAllocatorSettings(text)
    return bool(settings["expandable_segments"])
