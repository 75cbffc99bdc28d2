"""Puts vmm's allocator in the place of vLLM's own, if it has all that vLLM may ask for."""

import importlib
import inspect
import logging
from typing import Any

from vmm import InvalidState, Unavailable, built_backend

from ._sleep_allocator import SleepAllocator, unknown_interface

_CALLED_BY_EVERY_RELEASE = ("use_memory_pool", "sleep", "wake_up", "get_current_usage")


def install() -> None:
    if built_backend() == "host":
        raise Unavailable("VMM_VLLM is set, but this vmm was built for no GPU")
    try:
        package = importlib.import_module("vllm.device_allocator")
        module = importlib.import_module("vllm.device_allocator.cumem")
    except ModuleNotFoundError as error:
        raise unknown_interface(f"no module {error.name}") from error
    original: Any = getattr(module, "CuMemAllocator", None)
    if not hasattr(original, "instance"):
        raise unknown_interface("no CuMemAllocator.instance")
    current = original.instance
    if isinstance(current, SleepAllocator):
        return
    if current is not None:
        raise InvalidState("VMM_VLLM is set, but vLLM is using another sleep allocator already")
    _check_interface(original)
    original.instance = SleepAllocator(getattr(package, "DEFERRABLE_TAGS", None))
    logging.getLogger("vllm.plugins.vmm").info("Sleep mode uses vmm.")


def _check_interface(original: type) -> None:
    """At the start, rather than at the first sleep."""
    methods = dict(inspect.getmembers(original, inspect.isfunction))
    for name in _CALLED_BY_EVERY_RELEASE:
        if name not in methods:
            raise unknown_interface(f"no CuMemAllocator.{name}")
    for name, method in methods.items():
        if name.startswith("_") or name == "get_instance":
            continue
        theirs = list(inspect.signature(method).parameters)
        own = getattr(SleepAllocator, name, None)
        if own is None or list(inspect.signature(own).parameters)[: len(theirs)] != theirs:
            raise unknown_interface(f"CuMemAllocator.{name}({', '.join(theirs[1:])})")
