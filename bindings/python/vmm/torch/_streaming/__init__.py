"""Runs a model that is larger than its GPU memory, on a `WeightStreamer`."""

from .modules import check_not_streamed
from .setup import Setup
from .streamed_weights import StreamedWeights
from .uses import is_streamed

__all__ = ["Setup", "StreamedWeights", "check_not_streamed", "is_streamed"]
