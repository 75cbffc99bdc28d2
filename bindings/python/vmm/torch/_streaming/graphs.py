"""What the replay of a graph needs, if it has captured streamed layers or read their weights."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator

from ..._errors import InvalidState
from .._internals import captures, tensors
from .uses import Layer, Uses

_watched: weakref.WeakSet["Graphs"] = weakref.WeakSet()


class Graphs:
    """Those of one streamer."""

    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        self._generation = 0
        self._capture = threading.local()
        _watched.add(self)

    def forget(self) -> None:
        """Lets the plan change. The graphs that have captured uses so far raise from now on."""
        self._generation += 1
        self._uses.streamer.forget_graphs()

    def begin_capture(self, device: int) -> None:
        self._capture.uses_before = self._uses.begun if device == self._uses.device else None

    def end_capture(self, is_compiled: bool) -> list[captures.Around]:
        uses_before = getattr(self._capture, "uses_before", None)
        if uses_before is None:
            return []
        has_uses = self._uses.begun != uses_before
        layer = self._uses.layer_of_this_thread()
        if layer is None:
            return [functools.partial(self._filling_slots, self._generation)] if has_uses else []
        if has_uses:
            return [functools.partial(_refuse, layer)]
        # The compiler takes its weights' addresses before a replay, which fails outside their use.
        # Its graphs outlive the model, so they must not refer to the layer.
        return [] if is_compiled else [functools.partial(self._uses.of, layer)]

    @contextlib.contextmanager
    def _filling_slots(self, generation: int) -> Iterator[None]:
        uses = self._uses
        with uses.of(None):
            if generation != self._generation:
                raise InvalidState(
                    "this graph must be captured again, since the streamed layers of tag "
                    f'"{uses.streamer.tag}" have been placed anew'
                )
            uses.tag_guard.before_use()
            with uses.streamer.use_in_replay(tensors.current_stream(uses.device)):
                yield


def _refuse(layer: Layer) -> contextlib.AbstractContextManager[None]:
    raise InvalidState(
        f"this graph calls streamed layers, and was captured while {layer} was in use: "
        "begin that use inside the capture"
    )


def _begin_capture(device: int) -> None:
    for graphs in list(_watched):
        graphs.begin_capture(device)


def _end_capture(is_compiled: bool) -> list[captures.Around]:
    return [need for graphs in list(_watched) for need in graphs.end_capture(is_compiled)]


captures.before_capture.append(_begin_capture)
captures.find_surroundings.append(_end_capture)
