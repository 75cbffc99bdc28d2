"""What PyTorch does in a deep sleep.

Any use of the GPU ends the sleep first, except for waits and queries. All work was done before the
sleep began, so their answers are known.
"""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from ... import _deep_sleep
from . import _tensors, unknown_build

Answer = Callable[[], object]
"""It returns `NotImplemented` where PyTorch is to answer."""

_beginning = threading.RLock()
_originals: dict[tuple[ModuleType, str], Callable[..., object]] = {}


def begin_deep_sleep() -> None:
    torch._C._host_emptyCache()  # Or else the next pinned allocation would query its events.
    with _beginning:
        _wrap_compiled_code()
        if not _originals:
            _wrap_functions()
        _deep_sleep.begin(afterwards=_tensors.END_SLEEP_FOR_RUNNING_CALLS)


def restore_functions() -> None:
    """After the sleep, since the compiler knows only PyTorch's own functions."""
    if not _originals:
        return
    with _beginning:
        while _originals and not _deep_sleep.is_asleep():
            (module, name), original = _originals.popitem()
            setattr(module, name, original)


def _known_answer(value: object) -> Answer:
    def answer() -> object:
        with _beginning:
            return value if _deep_sleep.is_asleep() else NotImplemented

    return answer


@functools.cache
def _wrap_compiled_code() -> None:
    try:
        for name in ("libc10_cuda.so", "libtorch_cuda.so", "libtorch_python.so"):
            _tensors.wrap_runtime_calls(str(Path(torch.__file__).with_name("lib") / name))
        for kind in (torch.Stream, torch._C._CudaStreamBase, torch.Event, torch._C._CudaEventBase):
            _tensors.answer_in_place_of(kind, "synchronize", _known_answer(None))
            _tensors.answer_in_place_of(kind, "query", _known_answer(True))
    except RuntimeError as error:
        raise unknown_build(error) from None


def _wrap_functions() -> None:
    """The private ones are for a program that has imported a public one by its name."""
    _wrap(torch.cuda, "synchronize", _known_answer(None))
    _wrap(torch.accelerator, "synchronize", _known_answer(None))
    _wrap(torch._C, "_cuda_synchronize", _known_answer(None))
    _wrap(torch._C, "_accelerator_synchronizeDevice", _known_answer(None))
    if torch.cuda.device_count() == 1:  # The public `synchronize` calls these too.
        _wrap(torch._C, "_cuda_getDevice", _known_answer(0))
        _wrap(torch.cuda, "_exchange_device", _known_answer(0))
        _wrap(torch.cuda, "_maybe_exchange_device", _known_answer(0))


def _wrap(module: ModuleType, name: str, answer: Answer) -> None:
    original = _originals[module, name] = getattr(module, name)

    @functools.wraps(original)
    def answer_or_call(*arguments: object, **keywords: object) -> object:
        result = answer()
        return original(*arguments, **keywords) if result is NotImplemented else result

    setattr(module, name, answer_or_call)
