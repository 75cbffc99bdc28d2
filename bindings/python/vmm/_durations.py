from datetime import timedelta
from typing import Any

from ._errors import InvalidArgument
from ._library import native
from ._text import text

Duration = float | str | timedelta
"""Seconds, or text such as "30s", "1.5m" or "200ms"."""


def seconds_of(name: str, duration: Any) -> float:
    """`name` is the parameter's, for errors."""
    if isinstance(duration, str):
        try:
            return native.parse_duration(text(duration))
        except InvalidArgument as error:
            raise InvalidArgument(f"{name}: {error}") from None
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    # NumPy's timedelta64 converts to a count of its own unit.
    has_unit = getattr(getattr(duration, "dtype", None), "kind", None) == "m"
    if not hasattr(duration, "__float__") or isinstance(duration, bool) or has_unit:
        raise TypeError(
            f"{name}: {duration!r} is not a time: give seconds, text such as '30s', "
            "or a datetime.timedelta"
        )
    return float(duration)
