import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator

from torch.nn import Module

from ..._errors import InvalidArgument, InvalidState
from ..._results import StreamingStats
from ..._sizes import Size, format_size, parse_size
from ..._weight_streamer import LayerPlace
from .. import _entry, _pausing
from .._internals import scope
from .._module_choice import ModuleChoice
from .._out_of_memory import OutOfMemory, as_torch_error
from .graphs import Graphs
from .modules import streaming_of
from .uses import Uses


class StreamedWeights:
    """The weights of one model, from `stream_weights`. They are freed with this and the model."""

    def __init__(
        self, model: Module, uses: Uses, choice: ModuleChoice, names: list[str], other_bytes: int
    ) -> None:
        self._model = weakref.ref(model)
        self._uses, self._streamer, self._names = uses, uses.streamer, names
        self._chosen = list(choice.names.values())
        self._graphs = Graphs(uses)
        self._other_bytes = other_bytes

    @classmethod
    def _of(cls, model: Module, tag: str, device: int) -> "StreamedWeights | None":
        """None unless this very model is streamed in that tag of that device."""
        for streaming in filter(None, map(streaming_of, model.modules())):
            found = streaming.owner
            if isinstance(found, cls) and found._model() is model:
                return found if (found._streamer.tag, found._uses.device) == (tag, device) else None
        return None

    def _has_layers(self, choice: ModuleChoice) -> bool:
        return list(choice.names.values()) == self._chosen

    def places(self) -> dict[str, LayerPlace]:
        """Where each layer's weights are kept, by the layer's name."""
        return {name: self._streamer.place(index) for index, name in enumerate(self._names)}

    def stats(self) -> StreamingStats:
        """Those of the streamer. The device's bytes include the tensors that are not streamed."""
        stats = self._streamer.stats()
        return dataclasses.replace(
            stats,
            device_bytes=stats.device_bytes + self._other_bytes,
            least_device_bytes=stats.least_device_bytes + self._other_bytes,
        )

    @contextlib.contextmanager
    def use(self, layer: Module) -> Iterator[None]:
        """Inside it the layer's weights can be read on the current stream, as during its call."""
        streaming = streaming_of(layer)
        if streaming is None or streaming.owner is not self:
            raise InvalidArgument(f"this {type(layer).__name__} is none of the streamed layers")
        with self._uses.of(streaming.layer):
            yield
        streaming.check_unwritten()

    def set_budget(self, budget: Size) -> None:
        """Between passes. Graphs that call the layers must be captured again afterwards."""
        for_layers = parse_size(budget) - self._other_bytes
        check_budget(budget, self._streamer.stats().least_device_bytes, self._other_bytes)
        with self._uses.of(None):
            self._before_new_plan()
            set_budget = functools.partial(self._streamer.set_budget, for_layers)
            _pausing.with_room(set_budget, [self._uses.device])

    def tune(self, one_pass: Callable[[], object]) -> None:
        """Calls `one_pass`, times each layer in it, and places the layers for such passes.

        Graphs that call the layers must be captured again afterwards.
        """

        def checked_pass() -> None:
            uses_before = self._uses.begun
            one_pass()
            if self._uses.begun == uses_before:
                raise InvalidArgument("one_pass has called none of the streamed layers")

        self._before_new_plan()
        with as_torch_error():
            self._streamer.tune(checked_pass)

    def _before_new_plan(self) -> None:
        if scope.is_capturing(_entry.enter(self._uses.device)):
            raise InvalidState("layers cannot be placed anew while a graph is being captured")
        self._uses.tag_guard.before_use()
        self._graphs.forget()


def check_budget(budget: Size, least_for_layers: int, other_bytes: int) -> None:
    if parse_size(budget) < least_for_layers + other_bytes:
        raise OutOfMemory(
            f"a budget of {format_size(parse_size(budget))} is too small: the model needs "
            f"{format_size(least_for_layers)} to stream its layers, and {format_size(other_bytes)} "
            "for its other tensors"
        )
