from __future__ import annotations

from collections.abc import Iterable

from ._arena import Arena
from ._library import native
from ._options import Contents, Tags, choice, native_tags
from ._results import Report


class ArenaGroup:
    """Arenas that pause, resume and swap at the same time, and all or none.

    Each call returns a report for each arena. Each arena's hooks run on a thread of its own.
    """

    def __init__(self, arenas: Iterable[Arena]) -> None:
        self.arenas = tuple(arenas)
        self._handle = native.create_group([arena._handle for arena in self.arenas])

    def pause(self, tags: Tags = None, *, contents: Contents | None = None) -> list[Report]:
        reports = self._handle.pause(native_tags(tags), _native_contents(contents))
        return [Report(**report) for report in reports]

    def resume(self, tags: Tags = None) -> list[Report]:
        return [Report(**report) for report in self._handle.resume(native_tags(tags))]

    def swap(self, out: Tags, in_: Tags, *, contents: Contents | None = None) -> list[Report]:
        """After a failure `in_` is still paused, and the arenas agree on each tag of `out`."""
        reports = self._handle.swap(native_tags(out), native_tags(in_), _native_contents(contents))
        return [Report(**report) for report in reports]


def _native_contents(contents: Contents | None) -> int | None:
    return None if contents is None else choice(contents, Contents)
