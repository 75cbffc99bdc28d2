"""What the replay of a graph needs, if it has captured streamed layers or read their weights."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator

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

    def end_capture(self, read_graph: Callable[[], captures.Addresses]) -> list[captures.Around]:
        uses_before = getattr(self._capture, "uses_before", None)
        if uses_before is None:
            return []
        has_uses = self._uses.begun != uses_before
        layer = self._uses.layer_of_this_thread()
        if layer is not None and _may_read(read_graph(), layer):
            # It was captured inside a use, as the graphs of `torch.compile` are.
            return [functools.partial(_refuse if has_uses else self._uses.of, layer)]
        return [functools.partial(self._filling_slots, self._generation)] if has_uses else []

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


def _may_read(addresses: captures.Addresses, layer: Layer) -> bool:
    return addresses is None or any(map(layer.covers, addresses))


def _refuse(layer: Layer) -> contextlib.AbstractContextManager[None]:
    raise InvalidState(
        f"this graph calls streamed layers, and was captured while {layer} was in use: "
        "begin that use inside the capture"
    )


def _begin_capture(device: int) -> None:
    for graphs in list(_watched):
        graphs.begin_capture(device)


def _end_capture(read_graph: Callable[[], captures.Addresses]) -> list[captures.Around]:
    return [need for graphs in list(_watched) for need in graphs.end_capture(read_graph)]


captures.before_capture.append(_begin_capture)
captures.find_surroundings.append(_end_capture)
