import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from .. import _errors
from . import _pools

T = TypeVar("T")


class OutOfMemory(torch.OutOfMemoryError, _errors.OutOfMemory):
    """Raised by pauses and resumes. Making a tensor raises a plain `torch.OutOfMemoryError`."""


@contextlib.contextmanager
def as_torch_error() -> Iterator[None]:
    try:
        yield
    except _errors.OutOfMemory as error:
        both = OutOfMemory(*error.args)
        both.__dict__ = error.__dict__
        raise both from None


def with_room(call: Callable[[], T]) -> T:
    """Tries again with an empty cache, as PyTorch does for its own allocations."""
    with contextlib.suppress(_errors.OutOfMemory):
        return call()
    with _pools.suspended():
        torch.cuda.empty_cache()
    with as_torch_error():
        return call()
