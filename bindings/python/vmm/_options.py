"""Keyword options, and their translation for C."""

import os
from collections.abc import Callable, Iterable, Mapping
from ctypes import Array, c_char_p
from typing import Any, Literal, TypedDict, get_args

from . import _native
from ._errors import InvalidArgument
from ._quota import Quota
from ._sizes import UNLIMITED, parse_size

Size = int | str
Tags = str | Iterable[str] | None
"""One tag, several, or None for all."""

# Each is in the order of its enum in vmm.h.
Backend = Literal["auto", "gpu", "host"]
Contents = Literal["keep", "frozen", "discard", "zero", "poison"]
Storage = Literal["host", "disk", "spill"]
Mark = Literal["inherit", "keep", "skip"]
Access = Literal["none", "read", "read_write"]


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
    before_unmap: Callable[[], object]
    after_remap: Callable[[], object]


def choice(value: str, choices: Any) -> int:
    if value not in get_args(choices):
        raise InvalidArgument(f"{value!r} is none of {', '.join(get_args(choices))}")
    return get_args(choices).index(value)


def names(tags: Tags) -> list[str] | None:
    return None if tags is None else [tags] if isinstance(tags, str) else list(tags)


def native_tags(tags: Tags) -> "Array[c_char_p] | None":
    listed = names(tags)
    return None if listed is None else (c_char_p * (len(listed) + 1))(*map(_native.text, listed))


def native_arena_options(options: ArenaOptions) -> _native.ArenaOptions:
    """The result keeps the callbacks alive."""
    _refuse_unknown(options, ArenaOptions)
    native = _native.ArenaOptions(
        backend=choice(options.get("backend", "auto"), Backend),
        margin=parse_size(options.get("margin", 0)),
        max_cached_bytes=parse_size(options.get("max_cached_bytes", UNLIMITED)),
        max_host_bytes=parse_size(options.get("max_host_bytes", UNLIMITED)),
        threads=options.get("threads", 0),
        huge_pages=options.get("huge_pages", True),
        renew_addresses=options.get("renew_addresses", False),
    )
    if native.threads != options.get("threads", 0):
        raise InvalidArgument(f"{options['threads']} is not a number of threads")
    if quota := options.get("quota"):
        native.quota = quota._handle.address
    if on_progress := options.get("on_progress"):
        native.on_progress = _native.OnProgress(_native.cancelling(on_progress))
    if tracer := options.get("tracer"):
        begin, end = tracer
        native.trace_begin = _native.TraceBegin(lambda name: begin(name.decode(errors="replace")))
        native.trace_end = _native.TraceEnd(end)
    return native


def native_tag_options(options: TagOptions) -> _native.TagOptions:
    """The result keeps the callbacks alive."""
    _refuse_unknown(options, TagOptions)
    native = _native.TagOptions(
        contents=choice(options.get("contents", "keep"), Contents),
        storage=choice(options.get("storage", "host"), Storage),
        retain=options.get("retain", False),
        detect_changes=options.get("detect_changes", False),
        pack=options.get("pack", False),
        verify=options.get("verify", False),
    )
    if directory := options.get("directory"):
        native.directory = os.fsencode(directory)
    if before_unmap := options.get("before_unmap"):
        native.before_unmap = _native.Hook(_native.cancelling(before_unmap))
    if after_remap := options.get("after_remap"):
        native.after_remap = _native.Hook(_native.cancelling(after_remap))
    return native


def _refuse_unknown(options: Mapping[str, object], kind: type) -> None:
    for name in options:
        if name not in kind.__annotations__:
            raise TypeError(f"{name!r} is none of the options {', '.join(kind.__annotations__)}")
