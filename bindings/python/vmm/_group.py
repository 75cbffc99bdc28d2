from __future__ import annotations

from collections.abc import Callable, Iterable

from ._arena import Arena
from ._library import native
from ._options import Contents, FindUnused, Tags, native_pause_options, native_tags
from ._results import Report
from ._sizes import UNLIMITED, Size, parse_size


class ArenaGroup:
    """Arenas that pause, resume, swap and offload at the same time, and all or none.

    Each call returns a report for each arena. Each arena has a thread of its own, which runs its
    hooks and calls `find_unused`. The calling thread calls `confirm` once, when no arena can fail.
    """

    def __init__(self, arenas: Iterable[Arena]) -> None:
        self.arenas = tuple(arenas)
        self._handle = native.create_group([arena._handle for arena in self.arenas])

    def pause(
        self,
        tags: Tags = None,
        *,
        find_unused: FindUnused | None = None,
        contents: Contents | None = None,
        confirm: Callable[[], object] | None = None,
    ) -> list[Report]:
        options = native_pause_options(find_unused, contents, confirm)
        reports = self._handle.pause(native_tags(tags), options)
        return [Report(**report) for report in reports]

    def resume(self, tags: Tags = None) -> list[Report]:
        return [Report(**report) for report in self._handle.resume(native_tags(tags))]

    def swap(
        self,
        out: Tags,
        in_: Tags,
        *,
        find_unused: FindUnused | None = None,
        contents: Contents | None = None,
        confirm: Callable[[], object] | None = None,
    ) -> list[Report]:
        """After a failure `in_` is still paused, and the arenas agree on each tag of `out`."""
        options = native_pause_options(find_unused, contents, confirm)
        reports = self._handle.swap(native_tags(out), native_tags(in_), options)
        return [Report(**report) for report in reports]

    def offload(self, tags: Tags, size: Size = UNLIMITED) -> list[Report]:
        """Offloads `size` in each arena."""
        reports = self._handle.offload(native_tags(tags), parse_size(size))
        return [Report(**report) for report in reports]
