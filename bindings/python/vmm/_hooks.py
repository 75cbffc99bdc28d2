"""The hooks of a whole arena, of which a front end and its user can each have a set."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

TagsHook = Callable[[list[str]], object]


class Hooks(NamedTuple):
    before_unmap: TagsHook | None = None
    after_change: TagsHook | None = None
    find_unused: Callable[[], Iterable[tuple[int, int]]] | None = None

    def around(self, inner: Hooks) -> Hooks:
        """These run first before a change, and last after it."""
        return Hooks(
            _in_turn(self.before_unmap, inner.before_unmap),
            _in_turn(inner.after_change, self.after_change),
            self.find_unused or inner.find_unused,
        )


def _in_turn(first: TagsHook | None, second: TagsHook | None) -> TagsHook | None:
    if first is None or second is None:
        return first or second
    return lambda tags: (first(tags), second(tags))
