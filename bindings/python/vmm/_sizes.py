import numbers
import operator
from typing import SupportsIndex

from ._errors import InvalidArgument
from ._library import native
from ._text import text

UNLIMITED = 2**64 - 1

Size = int | float | str


def parse_size(size: Size) -> int:
    """Reads a size such as 4096, 20e9, "8g" or "1.5 GB". Every size parameter takes these."""
    if isinstance(size, str):
        return native.parse_size(text(size))
    count = size if type(size) is int else _whole_number(size)
    if not 0 <= count <= UNLIMITED:
        raise InvalidArgument(f"{size} is not a size: it is not between 0 and {UNLIMITED}")
    return count


def _whole_number(size: object) -> int:
    if isinstance(size, SupportsIndex) and not isinstance(size, bool):
        return operator.index(size)
    if not isinstance(size, numbers.Real) or isinstance(size, numbers.Integral):
        raise TypeError(f"{size!r} is not a size: give a number of bytes, or text such as '8GiB'")
    if not float(size).is_integer():
        raise InvalidArgument(f"{size} is not a size: a number of bytes must be whole")
    return int(float(size))


def format_size(size: int) -> str:
    return native.format_size(size)
