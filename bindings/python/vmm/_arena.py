from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable
from ctypes import byref, c_bool, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

from . import _native
from ._buffer import Buffer, address_of
from ._device import Device, host_bytes
from ._errors import InvalidState
from ._memory_map import MemoryMap
from ._native import Handle, ask, ask_record, lib, text
from ._options import (
    Access,
    ArenaOptions,
    Mark,
    Size,
    TagOptions,
    Tags,
    choice,
    native_arena_options,
    native_tag_options,
    native_tags,
)
from ._results import BufferInfo, Report, Stats
from ._sizes import parse_size
from ._transfer import Transfer

if TYPE_CHECKING:
    from typing_extensions import Unpack

_process_arenas: dict[int, Arena] = {}
_opening = threading.Lock()


class Arena:
    """Hands out device memory under tags, which can give it back and take it again later.

    Calls are thread-safe and release the GIL. A `stream` is a native handle; 0 is the default one.
    """

    def __init__(self, device: int = 0, **options: Unpack[ArenaOptions]) -> None:
        native = native_arena_options(options)
        self._adopt(ask(c_void_p, lib().vmm_arena_create, device, byref(native)), native)

    @classmethod
    def of_process(cls, device: int = 0, **options: Unpack[ArenaOptions]) -> Arena:
        """The arena that PyTorch and CuPy allocate from. Only its first use can give options."""
        with _opening:
            if device not in _process_arenas:
                native = native_arena_options(options)
                given = byref(native) if options else None
                arena = cls.__new__(cls)
                arena._adopt(ask(c_void_p, lib().vmm_process_arena, device, given), native)
                _process_arenas[device] = arena
            elif options:
                raise InvalidState(f"the process's arena for device {device} is in use already")
            return _process_arenas[device]

    def allocate(self, size: Size, tag: str = "default", *, stream: int | None = None) -> Buffer:
        """The memory can be used at once, or with `stream` by work that is ordered after it."""
        size = parse_size(size)
        if stream is None:
            new = ask(c_void_p, lib().vmm_buffer_create, self._handle, size, text(tag))
        else:
            new = ask(
                c_void_p, lib().vmm_buffer_create_async, self._handle, size, stream, text(tag)
            )
        return Buffer(self, new, size, tag)

    def record_use(self, data: Buffer | int, stream: int) -> None:
        """Makes a later stream-ordered free wait for the work that `stream` holds now."""
        lib().vmm_record_use(self._handle, address_of(data), stream)

    def release_held(self, tags: Tags = None) -> None:
        """Gives back what was freed but held for captured graphs. Call it once they are gone."""
        lib().vmm_release_held(self._handle, native_tags(tags))

    def trim(self, keep: Size = 0) -> int:
        """Gives back cached pages, and returns their bytes."""
        return int(ask(c_size_t, lib().vmm_trim, self._handle, parse_size(keep)))

    def find(self, address: int) -> BufferInfo | None:
        info = _native.BufferInfo()
        lib().vmm_find(self._handle, address, byref(info))
        if not info.data:
            return None
        return BufferInfo(info.data, info.size, info.tag.decode(errors="replace"))

    def configure(self, tag: str, **options: Unpack[TagOptions]) -> None:
        """Replaces all of a tag's options, at any time."""
        native = native_tag_options(options)
        # One at a time, so that the hooks kept here are the ones that the library has.
        with self._configuring.setdefault(tag, threading.RLock()):
            lib().vmm_configure(self._handle, text(tag), byref(native))
            self._tag_options[tag] = native

    def mark(self, data: Buffer | int, size: Size, mark: Mark) -> None:
        """Overrides the tag's `contents` for some bytes of one buffer."""
        lib().vmm_mark(self._handle, address_of(data), parse_size(size), choice(mark, Mark))

    def freeze(self, tag: str) -> None:
        """Makes a tag read-only, so that it is saved only once."""
        lib().vmm_freeze(self._handle, text(tag))

    def unfreeze(self, tag: str) -> None:
        lib().vmm_unfreeze(self._handle, text(tag))

    def set_limit(self, tag: str, size: Size) -> None:
        lib().vmm_set_limit(self._handle, text(tag), parse_size(size))

    def set_properties(self, tag: str, *, shareable: bool = False, rdma: bool = False) -> None:
        """Works only while the tag has no memory."""
        lib().vmm_set_properties(self._handle, text(tag), bool(shareable) + 2 * bool(rdma))

    def set_access(self, tag: str, peer: int, access: Access) -> None:
        lib().vmm_set_access(self._handle, text(tag), peer, choice(access, Access))

    def set_margin(self, size: Size) -> None:
        lib().vmm_set_margin(self._handle, parse_size(size))

    def set_max_cached_bytes(self, size: Size) -> None:
        lib().vmm_set_max_cached_bytes(self._handle, parse_size(size))

    def set_max_host_bytes(self, size: Size) -> None:
        lib().vmm_set_max_host_bytes(self._handle, parse_size(size))

    def prepare(self, tags: Tags = None) -> Report:
        """Gets the backup memory now, so that the next pause runs at link speed."""
        return ask_record(Report, lib().vmm_prepare, self._handle, native_tags(tags))

    def pause(self, tags: Tags = None) -> Report:
        """Waits for the device, saves, and gives the memory back. It does all of that or none."""
        return ask_record(Report, lib().vmm_pause, self._handle, native_tags(tags))

    def resume(self, tags: Tags = None) -> Report:
        """After a failure the tags are all still paused, and their backups whole."""
        return ask_record(Report, lib().vmm_resume, self._handle, native_tags(tags))

    def swap(self, out: Tags, in_: Tags) -> Report:
        """Pauses `out` and resumes `in_` at the same time, even if they do not fit together."""
        return ask_record(Report, lib().vmm_swap, self._handle, native_tags(out), native_tags(in_))

    def pause_async(self, tags: Tags = None) -> Transfer:
        return self._start(lib().vmm_pause_async, native_tags(tags))

    def resume_async(self, tags: Tags = None, order: Iterable[Buffer | int] = ()) -> Transfer:
        """The buffers in `order` arrive first."""
        return self._start(lib().vmm_resume_async, native_tags(tags), _addresses(order))

    def swap_async(self, out: Tags, in_: Tags, order: Iterable[Buffer | int] = ()) -> Transfer:
        sides = native_tags(out), native_tags(in_)
        return self._start(lib().vmm_swap_async, *sides, _addresses(order))

    def read_backup(self, data: Buffer | int, size: Size) -> bytearray:
        """The saved bytes of a paused buffer. It needs no device, so it works after a fault."""
        saved = bytearray(parse_size(size))
        lib().vmm_read_backup(self._handle, host_bytes(saved), address_of(data), len(saved))
        return saved

    def drop_backups(self, tags: Tags = None) -> None:
        """Gives back the retained or prepared backups of resident tags, and waits for that."""
        lib().vmm_drop_backups(self._handle, native_tags(tags))

    def is_paused(self, tag: str) -> bool:
        return bool(ask(c_bool, lib().vmm_is_paused, self._handle, text(tag)))

    def is_frozen(self, tag: str) -> bool:
        return bool(ask(c_bool, lib().vmm_is_frozen, self._handle, text(tag)))

    def generation(self, tag: str) -> int:
        """Rises whenever the tag gets other physical memory."""
        return int(ask(c_uint64, lib().vmm_generation, self._handle, text(tag)))

    def stats(self, tags: Tags = None) -> Stats:
        return ask_record(Stats, lib().vmm_stats, self._handle, native_tags(tags))

    def host_bytes(self) -> int:
        """What counts against `max_host_bytes`: backups, and memory still on its way back."""
        return int(ask(c_size_t, lib().vmm_host_bytes, self._handle))

    def to_json(self) -> str:
        json = ask(c_void_p, lib().vmm_to_json, self._handle)
        try:
            return ctypes.string_at(json).decode(errors="replace")
        finally:
            lib().vmm_text_destroy(json)

    def memory_map(self) -> MemoryMap:
        return MemoryMap(self.to_json())

    def _adopt(self, handle: int, options: _native.ArenaOptions) -> None:
        self._handle = Handle(handle, lib().vmm_arena_destroy)
        self._options = options
        self._tag_options: dict[str, _native.TagOptions] = {}
        self._configuring: dict[str, threading.RLock] = {}
        self.device = Device(self._handle)

    def _start(self, function: Any, *arguments: object) -> Transfer:
        return Transfer(self, ask(c_void_p, function, self._handle, *arguments))


def _addresses(order: Iterable[Buffer | int]) -> ctypes.Array[c_void_p]:
    addresses = [address for address in map(address_of, order) if address]
    return (c_void_p * (len(addresses) + 1))(*addresses)
