import contextlib
from collections.abc import Iterator

import torch

from .. import _errors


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
