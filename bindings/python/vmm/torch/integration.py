"""All that the drop-in for `torch_memory_saver` and the plugin for vLLM use besides the public API.

They are released with vmm, so this module can change in any release.
"""

from .._errors import check
from .._options import Contents, backup_directory, names
from .._text import text
from ._guards import tags
from ._internals import _allocator, captures, segments
from ._internals.allocator import install, try_install
from ._internals.graph_pools import capture
from ._internals.scope import Kind, Scope, Target, Threads, ThreadSettings, is_capturing
from ._internals.settings import exchange_expandable_segments
from ._internals.tensors import bytes_spanned
from ._pausing import around_pause, around_resume, with_room

__all__ = [
    "Contents",
    "Kind",
    "Scope",
    "Target",
    "ThreadSettings",
    "Threads",
    "around_pause",
    "around_resume",
    "avoid_blocks",
    "backup_directory",
    "bytes_spanned",
    "capture",
    "check",
    "empty_cache",
    "exchange_expandable_segments",
    "has_untagged_expandable_segment",
    "install",
    "is_capturing",
    "leave_unguarded",
    "names",
    "set_default_pool_pausable",
    "text",
    "try_install",
    "with_room",
]

avoid_blocks = _allocator.avoid_blocks
empty_cache = _allocator.empty_cache


def leave_unguarded(pattern: str) -> None:
    """For an engine that keeps its own work off the tags that match, as for `fnmatch`.

    Finding a region's storages takes a search of all Python objects, which would slow a pause. And
    a guard also refuses calls that read no bytes, such as `set_` and a storage's `resize_(0)`,
    which programs written for the originals may make while paused.
    """
    tags.unguarded_patterns.add(pattern)


def set_default_pool_pausable() -> None:
    """All of the process's memory is in a tag, so what must not pause needs a pool of its own."""
    captures.default_pool_is_pausable = True


def has_untagged_expandable_segment() -> bool:
    """One that holds a tensor."""
    return not segments.is_snapshot_slow() and any(
        each["is_expandable"] and each["allocated_size"] and segments.tag_of(each) is None
        for each in segments.snapshot()
    )
