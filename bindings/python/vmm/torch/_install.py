"""Puts vmm's wrappers around PyTorch's allocator, at first use."""

import functools
import os
import threading

import torch

from .._errors import Unavailable
from . import _allocator, _graphs, _scope, _segments

if torch.__version__ < "2.10.0a0":  # Earlier ones route nested pools wrongly.
    raise Unavailable(f"vmm needs PyTorch 2.10 or later, and this is {torch.__version__}")


@functools.cache
def try_install() -> bool:
    """False if PyTorch has no caching allocator of its own, and so no cache to keep in step."""
    if not torch.backends.cuda.is_built() or torch.cuda.get_allocator_backend() != "native":
        return False
    library, main_thread = os.fsencode(torch._C.__file__), threading.main_thread().ident or 0
    try:
        _allocator.install(library, _segments.retire_for_torch, _scope.task_scopes, main_thread)
    except RuntimeError as error:
        raise Unavailable(f"{error} (PyTorch {torch.__version__})") from None
    _graphs.keep_generator_states_outside_tags()
    return True


def install() -> None:
    """For what is about to allocate."""
    if not try_install():
        raise Unavailable(
            "regions and graphs need a GPU build of PyTorch, with its native allocator"
        )
    torch.cuda.init()
