"""Puts vmm's wrappers around PyTorch's allocator, at first use."""

import functools
import os
import threading
import warnings

import torch

from ..._errors import Unavailable
from . import _allocator, scope, segments, unknown_build


@functools.cache
def try_install() -> bool:
    """False if PyTorch has no caching allocator of its own, and so no cache to keep in step."""
    if not torch.backends.cuda.is_built() or torch.cuda.get_allocator_backend() != "native":
        return False
    library, main_thread = os.fsencode(torch._C.__file__), threading.main_thread().ident or 0
    try:
        _allocator.install(library, segments, scope.task_scopes, main_thread)
    except RuntimeError as error:
        raise unknown_build(error) from None
    return True


def install() -> None:
    """For what is about to allocate."""
    if not try_install():
        raise Unavailable(
            "regions and graphs need a GPU build of PyTorch, with its native allocator"
        )
    torch.cuda.init()
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        problem = "with PYTORCH_NO_CUDA_MEMORY_CACHING, PyTorch has no pools to put in a tag"
        warnings.warn(problem, RuntimeWarning, stacklevel=1)
