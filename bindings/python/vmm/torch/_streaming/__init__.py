"""Runs a model that is larger than its GPU memory, on a `WeightStreamer`."""

from .setup import Setup
from .streamed_weights import StreamedWeights

__all__ = ["Setup", "StreamedWeights"]
