"""Keyword options, and their translation for C."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict, get_args

from ._durations import Duration, seconds_of
from ._errors import InvalidArgument
from ._quota import Quota
from ._sizes import UNLIMITED, parse_size
from ._sizes import Size as Size
from ._text import text

Tags = str | Iterable[str] | None
"""One tag, several, or None for all."""

File = str | os.PathLike[str] | Callable[[int, int], Any]
"""A path, or a function that stands in for a file: `read(offset, size)` gives those bytes."""

# Each is in the order of its enum in vmm.h.
Backend = Literal["auto", "gpu", "host"]
Contents = Literal["keep", "frozen", "discard", "zero", "poison"]
Storage = Literal["host", "disk", "spill"]
Mark = Literal["inherit", "keep", "skip"]
Access = Literal["none", "read", "read_write"]
Wait = Literal["device", "none"]

FindUnused = Callable[[], Iterable[tuple[int, int]]]
"""Gives the (address, size) pairs that need not be saved."""


class ArenaOptions(TypedDict, total=False):
    backend: Backend
    quota: Quota
    margin: Size
    max_cached_bytes: Size
    max_host_bytes: Size
    threads: int
    huge_pages: bool
    renew_addresses: bool
    on_progress: Callable[[int, int], object]
    tracer: tuple[Callable[[str], object], Callable[[], object]]


class TagOptions(TypedDict, total=False):
    contents: Contents
    retain: bool
    detect_changes: bool
    pack: bool
    verify: bool
    storage: Storage
    directory: str | os.PathLike[str]
    overflow: bool
    before_unmap: Callable[[], object]
    after_remap: Callable[[], object]


class ModelOptions(TypedDict, total=False):
    priority: int
    pinned: bool
    minimum_stay: Duration
    idle_timeout: Duration | None


# In the order of the bits of vmm_option.
_OPTION_BITS = (
    "contents",
    "storage",
    "retain",
    "detect_changes",
    "pack",
    "verify",
    "directory",
    "before_unmap",
    "after_remap",
    "overflow",
)


def choice(value: str, choices: Any) -> int:
    if value not in get_args(choices):
        raise InvalidArgument(f"{value!r} is none of {', '.join(get_args(choices))}")
    return get_args(choices).index(value)


def names(tags: Tags) -> list[str] | None:
    return None if tags is None else [tags] if isinstance(tags, str) else list(tags)


def native_tags(tags: Tags) -> list[bytes] | None:
    listed = names(tags)
    return None if listed is None else [text(name) for name in listed]


def native_arena_options(options: ArenaOptions) -> dict[str, object]:
    _refuse_unknown(options, ArenaOptions)
    quota = options.get("quota")
    tracer = options.get("tracer")
    if tracer and not all(map(callable, tracer)):
        raise TypeError(f"tracer must be callable at its begin and its end, and {tracer!r} is not")
    begin, end = tracer or (None, None)
    return {
        "backend": choice(options.get("backend", "auto"), Backend),
        "quota": None if quota is None else quota._handle,
        "margin": parse_size(options.get("margin", 0)),
        "max_cached_bytes": parse_size(options.get("max_cached_bytes", UNLIMITED)),
        "max_host_bytes": parse_size(options.get("max_host_bytes", UNLIMITED)),
        "threads": options.get("threads", 0),
        "huge_pages": options.get("huge_pages", True),
        "renew_addresses": options.get("renew_addresses", False),
        "on_progress": callback("on_progress", options.get("on_progress")),
        "trace_begin": callback("tracer", begin),
        "trace_end": callback("tracer", end),
    }


def native_tag_options(options: TagOptions) -> dict[str, object]:
    _refuse_unknown(options, TagOptions)
    directory = options.get("directory")
    return {
        "contents": choice(options.get("contents", "keep"), Contents),
        "storage": choice(options.get("storage", "host"), Storage),
        "retain": options.get("retain", False),
        "detect_changes": options.get("detect_changes", False),
        "pack": options.get("pack", False),
        "verify": options.get("verify", False),
        "overflow": options.get("overflow", False),
        "directory": os.fsencode(backup_directory(directory)) if directory else None,
        "before_unmap": callback("before_unmap", options.get("before_unmap")),
        "after_remap": callback("after_remap", options.get("after_remap")),
    }


def native_members(options: TagOptions) -> int:
    return sum(1 << bit for bit, name in enumerate(_OPTION_BITS) if name in options)


def native_model_options(options: ModelOptions) -> dict[str, object]:
    _refuse_unknown(options, ModelOptions)
    idle_timeout = options.get("idle_timeout")
    return {
        "priority": options.get("priority", 0),
        "pinned": options.get("pinned", False),
        "minimum_stay": seconds_of("minimum_stay", options.get("minimum_stay", 0)),
        "idle_timeout": None if idle_timeout is None else seconds_of("idle_timeout", idle_timeout),
    }


def native_pause_options(
    find_unused: object,
    contents: Contents | None,
    confirm: object = None,
    wait_for_room: object = None,
) -> dict[str, object]:
    return {
        "confirm": callback("confirm", confirm),
        "wait_for_room": callback("wait_for_room", wait_for_room),
        "find_unused": callback("find_unused", find_unused),
        "contents": None if contents is None else choice(contents, Contents),
    }


def native_file(file: File) -> tuple[bytes, Callable[[int, int], object] | None]:
    """The path, or a name for errors, and the function."""
    if callable(file):
        return getattr(file, "__qualname__", type(file).__name__).encode(errors="replace"), file
    return os.fsencode(_expanded_path(file)), None


def callback(name: str, function: object) -> object:
    if function is not None and not callable(function):
        raise TypeError(f"{name} must be callable, and {function!r} is not")
    return function


def backup_directory(directory: str | os.PathLike[str]) -> str:
    """The absolute path, with `~` and links resolved, of a directory in which files can be made."""
    path = os.path.realpath(_expanded_path(directory))
    try:
        tempfile.TemporaryFile(dir=path).close()
    except OSError as cause:
        error = InvalidArgument(f"{path!r} cannot be the directory for backups: {cause.strerror}")
        error.code = cause.errno or 0
        raise error from None
    return path


def _expanded_path(path: str | os.PathLike[str]) -> str:
    given = os.fsdecode(path)
    if "\0" in given:
        raise InvalidArgument(f"{given!r} holds a null character")
    return os.path.expanduser(given)


def _refuse_unknown(options: Mapping[str, object], kind: type) -> None:
    for name in options:
        if name not in kind.__annotations__:
            raise TypeError(f"{name!r} is none of the options {', '.join(kind.__annotations__)}")
