"""A plugin that gives vLLM's sleep mode to vmm. vLLM loads it, and `VMM_VLLM=1` turns it on."""

import os

from vmm import InvalidArgument

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes, perhaps more than once. It starts no GPU work."""
    setting = os.environ.get("VMM_VLLM", "").strip().lower()
    if setting in ("", "0", "false", "no", "off"):
        return
    if setting not in ("1", "true", "yes", "on"):
        raise InvalidArgument(f"VMM_VLLM must be 0 or 1, and is {setting!r}")
    from ._install import install

    install()
