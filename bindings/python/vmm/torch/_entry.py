"""What every public call does first."""

import torch

from .. import _deep_sleep
from .._arena import Arena
from .._errors import InvalidArgument
from .._options import TagOptions
from .._text import text
from . import _contents
from ._guards import graphs, tags
from ._internals import allocator, captures, exports, search, waits
from ._internals.scope import Kind, Target
from ._out_of_memory import as_torch_error


def enter(device: torch.types.Device) -> int:
    """Ends a deep sleep, in which CUDA cannot be used, and returns the device's ordinal."""
    if _deep_sleep.is_asleep():
        with as_torch_error():
            _deep_sleep.end()
    waits.restore_functions()
    if isinstance(device, int):
        return device
    named = torch.device("cuda" if device is None else device)
    if named.type != "cuda":
        raise InvalidArgument(f"{named} is not a GPU")
    return int(torch.cuda.current_device() if named.index is None else named.index)


def enter_tag(
    device: torch.types.Device, tag: str, options: TagOptions, kind: Kind = Kind.REGION
) -> Target:
    """For a call that puts memory in a tag: makes the tag known and guarded, with its options."""
    ordinal = enter(device)
    text(tag)  # Refuses what can be no tag.
    allocator.install()
    arena = Arena.of_process(ordinal)  # Not later: opening it would break a capture.
    guards = tags.existing_guards(ordinal, [tag])
    if options and guards and guards[0].is_being_woken():
        guards[0].before_use()
    keeps_contents = _contents.apply(ordinal, tag, options, kind)
    if not guards or guards[0].is_removed:
        if tag not in arena.tags():
            arena.update(tag)
        if not tags.is_left_unguarded(tag):
            tags.guard_of(ordinal, tag).is_removed = False
    return Target(kind, ordinal, tag, keeps_contents=keeps_contents)


def watch_pytorch() -> None:
    """At the import, since a graph or an export can come before the first call."""
    captures.watch()
    captures.before_end.append(graphs.checks_before_replay)
    exports.watch()
    search.add_earlier_users()
