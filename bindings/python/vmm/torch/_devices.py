"""What each public call does first: find its device, and set up its tag."""

import torch

from .._arena import Arena
from .._errors import InvalidArgument
from .._options import TagOptions
from .._text import text
from . import _deep_sleep, _install


def ordinal_of(device: torch.types.Device) -> int:
    """It also ends a deep sleep, in which even this question would wait."""
    _deep_sleep.end()
    if isinstance(device, int):
        return device
    named = torch.device("cuda" if device is None else device)
    if named.type != "cuda":
        raise InvalidArgument(f"{named} is not a GPU")
    return int(torch.cuda.current_device() if named.index is None else named.index)


def configure(device: int, tag: str, options: TagOptions) -> None:
    text(tag)  # Refuses what can be no tag.
    _install.install()
    owner = Arena.of_process(device)  # Not later: opening it would break a capture.
    if options:
        owner.configure(tag, **options)
