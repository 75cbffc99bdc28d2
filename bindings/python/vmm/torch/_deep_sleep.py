"""Gives back the process's CUDA contexts, through the driver's checkpoint."""

import atexit
import contextlib
import ctypes
import os
import threading

from .._device import built_backend
from .._errors import Error, OutOfMemory, Unavailable
from ._out_of_memory import as_torch_error

_CUDA_ERROR_OUT_OF_MEMORY = 2
_ARGUMENTS_SIZE = 256  # More than any step's struct has. Zero is the default for each member.

_lock = threading.RLock()
_steps_to_end: list[str] = []
"""What undoes the steps that were taken, last first."""


def begin() -> None:
    """After a failure the process goes on with its contexts."""
    if built_backend() != "cuda":
        raise Unavailable("the tags are paused, but only CUDA can give back the context")
    with _lock:
        end()
        try:
            for step, undo in (("Lock", "Unlock"), ("Checkpoint", "Restore")):
                _take(step, "the tags are paused, but the context stays")
                _steps_to_end.append(undo)
        except BaseException:
            end()
            raise


def end() -> None:
    """Does nothing outside a deep sleep. After a failure it can be tried again."""
    with _lock:
        while _steps_to_end:
            with as_torch_error():
                _take(_steps_to_end[-1], "the process is still in a deep sleep")
            _steps_to_end.pop()


@atexit.register
def _end_at_exit() -> None:
    """Libraries call the driver as they unload, and those calls would wait for good."""
    with contextlib.suppress(Error):
        end()


os.register_at_fork(after_in_child=_steps_to_end.clear)


def _take(step: str, consequence: str) -> None:
    driver, name = ctypes.CDLL("libcuda.so.1"), f"cuCheckpointProcess{step}"
    if not hasattr(driver, name):
        raise Unavailable(f"{consequence}: the driver is older than 570, and has no {name}")
    code = getattr(driver, name)(os.getpid(), ctypes.create_string_buffer(_ARGUMENTS_SIZE))
    if code == 0:
        return
    reason = ctypes.c_char_p()
    driver.cuGetErrorString(code, ctypes.byref(reason))
    kind = OutOfMemory if code == _CUDA_ERROR_OUT_OF_MEMORY else Unavailable
    error = kind(f"{consequence}: {name}: {(reason.value or b'failed').decode()} ({code})")
    error.code = code
    raise error
