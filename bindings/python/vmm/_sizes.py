import operator

from ._errors import InvalidArgument
from ._library import native
from ._text import text

UNLIMITED = 2**64 - 1


def parse_size(size: int | str) -> int:
    """Reads a size such as 4096, "8g", "512MiB" or "1.5 GB". Every size parameter takes these."""
    if isinstance(size, str):
        return native.parse_size(text(size))
    if not 0 <= operator.index(size) <= UNLIMITED:
        raise InvalidArgument(f"{size} is not a size")
    return operator.index(size)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
