"""Keeps PyTorch from asking the driver about work on the device during a deep sleep.

Such a question would end the sleep. All work was done before it began, so the answers are known.
"""

import functools
import threading
from collections.abc import Callable
from types import ModuleType

import torch

from ... import _deep_sleep
from . import _tensors, unknown_build

Answer = Callable[[], object]
"""It returns `NotImplemented` where PyTorch is to answer."""

_beginning = threading.RLock()
_sleeps = 0
_originals: dict[tuple[ModuleType, str], Callable[..., object]] = {}


def begin_deep_sleep() -> None:
    global _sleeps
    torch._C._host_emptyCache()  # Or else the next pinned allocation would query its events.
    with _beginning:
        _sleeps += 1
        _wrap_methods()
        if not _originals:
            _wrap_functions()
        _deep_sleep.begin()


def restore_functions() -> None:
    """After the sleep, since the compiler knows only PyTorch's own functions."""
    if not _originals:
        return
    with _beginning:
        while _originals and not _deep_sleep.is_asleep():
            (module, name), original = _originals.popitem()
            setattr(module, name, original)


def _unless_awake(answer_in_sleep: Answer) -> Answer:
    def answer() -> object:
        while True:
            with _beginning:
                seen = _sleeps
                result = answer_in_sleep() if _deep_sleep.is_asleep() else NotImplemented
            # PyTorch must not wait for the driver with the GIL, since nobody could end the sleep.
            # So this check comes last: Python switches no threads between it and PyTorch's call.
            if seen == _sleeps:
                return result

    return answer


def _known_answer(value: object) -> Answer:
    return _unless_awake(lambda: value)


@_unless_awake
def _end_sleep() -> object:
    _deep_sleep.end()
    return NotImplemented


@functools.cache
def _wrap_methods() -> None:
    events = torch.Event, torch._C._CudaEventBase
    try:
        for kind in (torch.Stream, torch._C._CudaStreamBase, *events):
            _tensors.answer_in_place_of(kind, "synchronize", _known_answer(None))
            _tensors.answer_in_place_of(kind, "query", _known_answer(True))
        for kind in events:
            _tensors.answer_in_place_of(kind, "elapsed_time", _end_sleep)
    except RuntimeError as error:
        raise unknown_build(error) from None


def _wrap_functions() -> None:
    """The private ones are for a program that has imported a public one by its name."""
    _wrap(torch.cuda, "synchronize", _known_answer(None))
    _wrap(torch.accelerator, "synchronize", _known_answer(None))
    _wrap(torch._C, "_cuda_synchronize", _known_answer(None))
    _wrap(torch._C, "_accelerator_synchronizeDevice", _known_answer(None))
    _wrap(torch._C, "_cuda_emptyCache", _end_sleep)
    _wrap(torch._C, "_accelerator_emptyCache", _end_sleep)
    # The public `synchronize` calls these with the GIL, and another thread may be in it already.
    current_device = _known_answer(0) if torch.cuda.device_count() == 1 else _end_sleep
    _wrap(torch._C, "_cuda_getDevice", current_device)
    _wrap(torch.cuda, "_exchange_device", current_device)
    _wrap(torch.cuda, "_maybe_exchange_device", current_device)


def _wrap(module: ModuleType, name: str, answer: Answer) -> None:
    original = _originals[module, name] = getattr(module, name)

    @functools.wraps(original)
    def answer_or_call(*arguments: object, **keywords: object) -> object:
        result = answer()
        return original(*arguments, **keywords) if result is NotImplemented else result

    setattr(module, name, answer_or_call)
