from ._errors import InvalidArgument


def text(string: str) -> bytes:
    """A tag or another name, as C takes it."""
    if not isinstance(string, str):
        raise TypeError(f"expected a string, not {string!r}")
    if "\0" in string:
        raise InvalidArgument(f"{string!r} holds a null character")
    return string.encode()
