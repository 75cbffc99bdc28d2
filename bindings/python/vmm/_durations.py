import re
from datetime import timedelta
from typing import Any

from ._errors import InvalidArgument

Duration = float | str | timedelta
"""Seconds, or text such as "30s", "1.5m" or "200ms"."""

_SECONDS_IN = {"us": 1e-6, "ms": 1e-3, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_TEXT = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*([a-z]*)\s*")


def seconds_of(name: str, duration: Any) -> float:
    """`name` is the parameter's, for errors."""
    if isinstance(duration, str):
        match = _TEXT.fullmatch(duration)
        if match is None or match[2] not in _SECONDS_IN:
            raise InvalidArgument(
                f"{name}: {duration!r} is not a time such as '30s': it needs a number, and then "
                f"one of {', '.join(filter(None, _SECONDS_IN))}"
            )
        return float(match[1]) * _SECONDS_IN[match[2]]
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
