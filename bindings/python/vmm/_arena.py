from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, cast, get_args

from ._buffer import Buffer, Order, address_of, range_of
from ._device import Device
from ._errors import InvalidArgument
from ._growable_buffer import GrowableBuffer
from ._hooks import Hooks
from ._imported_buffer import ImportedBuffer
from ._library import native
from ._memory_map import MemoryMap
from ._options import (
    Access,
    ArenaOptions,
    Contents,
    File,
    FindUnused,
    Mark,
    Size,
    Storage,
    TagOptions,
    Tags,
    callback,
    choice,
    names,
    native_arena_options,
    native_file,
    native_members,
    native_pause_options,
    native_tag_options,
    native_tags,
)
from ._results import BufferInfo, Report, Stats
from ._sizes import UNLIMITED, parse_size
from ._text import text
from ._transfer import Transfer

if TYPE_CHECKING:
    from socket import socket

    from typing_extensions import Unpack

Range = tuple[int, int]

_process_arenas: dict[int, Arena] = {}

around_process_wakes: (
    Callable[[int, list[str] | None, Callable[[list[Range]], Transfer], list[Range]], Transfer]
    | None
) = None
"""`vmm.torch` sets it, to make tensors wait for their bytes whoever starts a wake.

It gets the device, the tags, a function that starts the wake, and the order to pass to that.
"""


class Arena:
    """Hands out device memory under tags, which can give it back and take it again later.

    Calls are thread-safe and release the GIL. A `stream` is a native handle; 0 is the default one.
    """

    def __init__(self, device: int = 0, **options: Unpack[ArenaOptions]) -> None:
        self._adopt(native.create_arena(device, native_arena_options(options)))

    @classmethod
    def of_process(cls, device: int = 0, **options: Unpack[ArenaOptions]) -> Arena:
        """The arena that PyTorch and CuPy allocate from. Only its first use can give options."""
        if not options and device in _process_arenas:
            return _process_arenas[device]
        arena = cls.__new__(cls)
        given = native_arena_options(options) if options else None
        arena._adopt(native.process_arena(device, given))
        return _process_arenas.setdefault(device, arena)

    def allocate(
        self,
        size: Size,
        tag: str = "default",
        *,
        stream: int | None = None,
        alignment: Size | None = None,
        offloaded_bytes: Size = 0,
        chunk_size: Size = 0,
    ) -> Buffer:
        """The memory can be used at once, or with `stream` by work that is ordered after it.

        `alignment` is a power of two, and at most the device's granularity. The buffer's last
        `offloaded_bytes` begin on the host, and `chunk_size` is the unit in which it is offloaded.
        """
        if stream is not None and alignment is not None:
            raise InvalidArgument("an allocation cannot have both a stream and an alignment")
        size = parse_size(size)
        offloading = parse_size(offloaded_bytes), parse_size(chunk_size)
        if not any(offloading):
            multiple = 1 if alignment is None else parse_size(alignment)
            handle = native.allocate(self._handle, size, text(tag), stream, multiple)
        elif stream is None and alignment is None:
            handle = native.allocate_with(self._handle, size, text(tag), *offloading)
        else:
            raise InvalidArgument("offloaded_bytes and chunk_size take no stream and no alignment")
        return Buffer(handle, self.device, size, tag)

    def allocate_growable(
        self, capacity: Size, tag: str = "default", *, page_size: Size = 0
    ) -> GrowableBuffer:
        """Reserves at least `capacity` bytes of addresses, and no memory yet.

        `page_size` is a multiple of the device's granularity, which is the default.
        """
        sizes = parse_size(capacity), parse_size(page_size)
        return GrowableBuffer(native.allocate_growable(self._handle, *sizes, text(tag)))

    def export_buffer(self, data: Buffer | int, connection: socket) -> None:
        """Sends a buffer of a shareable tag over a Unix socket.

        The tag cannot be paused until every import of it is unmapped or gone.
        """
        native.export_buffer(self._handle, address_of(data), connection.fileno())

    def import_buffer(self, connection: socket, access: Access = "read_write") -> ImportedBuffer:
        """Waits for an export, and maps it on this device. It is in no tag and no quota."""
        rights = choice(access, Access)
        return ImportedBuffer(native.import_buffer(self._handle, connection.fileno(), rights))

    def move_buffer(self, buffer: Buffer, tag: str) -> None:
        """Puts a buffer of at least a page in another tag, at its address and with no copy."""
        native.move_buffer(self._handle, buffer._handle, text(tag))
        buffer.tag = tag

    def record_use(self, data: Buffer | int, stream: int) -> None:
        """Makes a later stream-ordered free wait for the work that `stream` holds now."""
        native.record_use(self._handle, address_of(data), stream)

    def release_held(self, tags: Tags = None) -> None:
        """Gives back what was freed but held for captured graphs. Call it once they are gone."""
        native.release_held(self._handle, native_tags(tags))

    def trim(self, keep: Size = 0) -> int:
        """Gives back cached pages, and returns their bytes."""
        return native.trim(self._handle, parse_size(keep))

    def find(self, address: int) -> BufferInfo | None:
        info = native.find(self._handle, address)
        return None if info is None else BufferInfo(**info)

    def configure(self, tag: str, **options: Unpack[TagOptions]) -> None:
        """Replaces all of a tag's options, at any time."""
        native.configure(self._handle, text(tag), native_tag_options(options), None)

    def update(self, tag: str, **options: Unpack[TagOptions]) -> None:
        """Changes the options that are given, and keeps the rest."""
        native.configure(
            self._handle, text(tag), native_tag_options(options), native_members(options)
        )

    def options(self, tag: str) -> TagOptions:
        """The tag's options, all but its hooks. A tag that was given none has the defaults."""
        options = native.get_options(self._handle, text(tag))
        options["contents"] = get_args(Contents)[options["contents"]]
        options["storage"] = get_args(Storage)[options["storage"]]
        return cast(TagOptions, options)

    def set_hooks(
        self,
        *,
        before_unmap: Callable[[list[str]], object] | None = None,
        after_change: Callable[[list[str]], object] | None = None,
        find_unused: FindUnused | None = None,
    ) -> None:
        """Replaces the hooks that run for all tags, whoever changes them.

        `before_unmap` gets the tags that are about to lose memory, and `after_change` those that
        may have been paused, resumed, frozen, unfrozen or removed, also after a failure.
        `find_unused` stands in for calls that give none.
        """
        hooks = Hooks(before_unmap, after_change, find_unused)
        for name, hook in hooks._asdict().items():
            callback(name, hook)
        self._user_hooks = hooks
        self._install_hooks()

    def contents(self, tag: str) -> Contents:
        """The tag's option of that name."""
        return cast(Contents, get_args(Contents)[native.tag_contents(self._handle, text(tag))])

    def tags(self) -> list[str]:
        """Those that have been used or given a setting, and not removed since."""
        return native.list_tags(self._handle)

    def remove_tag(self, tag: str) -> None:
        """Forgets a tag that has no buffers, with its options, limit and state."""
        native.remove_tag(self._handle, text(tag))

    def mark(self, data: Buffer | int, size: Size, mark: Mark) -> None:
        """Overrides the tag's `contents` for some bytes of one buffer."""
        native.mark(self._handle, address_of(data), parse_size(size), choice(mark, Mark))

    def freeze(self, tag: str) -> None:
        """Makes a tag read-only, so that it is saved only once."""
        native.freeze(self._handle, text(tag))

    def unfreeze(self, tag: str) -> None:
        native.unfreeze(self._handle, text(tag))

    def set_limit(self, tag: str, size: Size) -> None:
        native.set_limit(self._handle, text(tag), parse_size(size))

    def set_properties(self, tag: str, *, shareable: bool = False, rdma: bool = False) -> None:
        """Works only while the tag has no memory."""
        native.set_properties(self._handle, text(tag), shareable, rdma)

    def set_access(self, tag: str, peer: int, access: Access) -> None:
        native.set_access(self._handle, text(tag), peer, choice(access, Access))

    def set_margin(self, size: Size) -> None:
        native.set_margin(self._handle, parse_size(size))

    def margin(self) -> int:
        return native.margin(self._handle)

    def set_max_cached_bytes(self, size: Size) -> None:
        native.set_max_cached_bytes(self._handle, parse_size(size))

    def set_max_host_bytes(self, size: Size) -> None:
        native.set_max_host_bytes(self._handle, parse_size(size))

    def load(
        self,
        data: Buffer | int,
        size: Size,
        file: File,
        offset: Size = 0,
        *,
        immutable: bool = False,
    ) -> Report:
        """Fills some bytes of one buffer from a file, which then is their backup.

        Where the file cannot be protected from writers, a pause saves the bytes as usual, unless
        `immutable` promises that nobody writes to it.
        """
        return self.load_all(file, [(data, size, offset)], immutable=immutable)

    def load_all(
        self,
        file: File,
        ranges: Iterable[tuple[Buffer | int, Size, Size]],
        *,
        immutable: bool = False,
    ) -> Report:
        """The same for each (data, size, offset). It is faster than a call for each."""
        triples = [
            (address_of(data), parse_size(size), parse_size(offset))
            for data, size, offset in ranges
        ]
        return Report(**native.load(self._handle, *native_file(file), triples, immutable))

    def prepare(self, tags: Tags = None, *, find_unused: FindUnused | None = None) -> Report:
        """Gets the backup memory now, so that the next pause runs at link speed."""
        options = native_pause_options(find_unused, None)
        return Report(**native.prepare(self._handle, native_tags(tags), options))

    def prepare_release(self, tags: Tags, size: Size) -> Report:
        """As `prepare`, but only for what a `release` of `size` would save."""
        return Report(**native.prepare_release(self._handle, native_tags(tags), parse_size(size)))

    def save_ahead(self, tags: Tags = None, *, find_unused: FindUnused | None = None) -> Report:
        """Saves while the device works, so that the next pause copies only what changed since."""
        options = native_pause_options(find_unused, None)
        return Report(**native.save_ahead(self._handle, native_tags(tags), options))

    def pause(
        self,
        tags: Tags = None,
        *,
        find_unused: FindUnused | None = None,
        contents: Contents | None = None,
        confirm: Callable[[], object] | None = None,
    ) -> Report:
        """Waits for the device, saves, and gives the memory back. It does all of that or none.

        `find_unused` gives the (address, size) pairs that this one call need not save, and
        `contents` stands in for each tag's own. `confirm` is called once, when all that is left
        cannot fail, and can still call it off by raising.
        """
        return self.release(
            tags, UNLIMITED, find_unused=find_unused, contents=contents, confirm=confirm
        )

    def release(
        self,
        tags: Tags,
        size: Size,
        *,
        find_unused: FindUnused | None = None,
        contents: Contents | None = None,
        confirm: Callable[[], object] | None = None,
    ) -> Report:
        """As `pause`, but gives back only `size`, rounded up to whole chunks."""
        options = native_pause_options(find_unused, contents, confirm)
        return Report(**native.release(self._handle, native_tags(tags), parse_size(size), options))

    def resume(
        self,
        tags: Tags = None,
        *,
        confirm: Callable[[], object] | None = None,
        wait_for_room: Callable[[], bool] | None = None,
        keep_offloaded: bool = False,
    ) -> Report:
        """Ends a pause, and brings offloaded memory back unless `keep_offloaded` is set.

        After a failure the tags are all as they were, and their backups whole.

        With `wait_for_room` it loads what fits, and calls that whenever the device or the quota is
        full. If that returns true the resume tries again, and otherwise it fails as usual.
        """
        options = native_pause_options(None, None, confirm, wait_for_room)
        return Report(**native.resume(self._handle, native_tags(tags), options, keep_offloaded))

    def swap(
        self,
        out: Tags,
        in_: Tags,
        *,
        find_unused: FindUnused | None = None,
        contents: Contents | None = None,
        confirm: Callable[[], object] | None = None,
    ) -> Report:
        """Pauses `out` and resumes `in_` at the same time, even if they do not fit together."""
        options = native_pause_options(find_unused, contents, confirm)
        return Report(**native.swap(self._handle, native_tags(out), native_tags(in_), options))

    def pause_async(self, tags: Tags = None) -> Transfer:
        return Transfer(native.pause_async(self._handle, native_tags(tags)))

    def resume_async(
        self, tags: Tags = None, order: Order = (), *, confirm: Callable[[], object] | None = None
    ) -> Transfer:
        """The buffers in `order`, and the (data, size) pairs, arrive first."""
        listed, options = names(tags), native_pause_options(None, None, confirm)
        start = functools.partial(native.resume_async, self._handle, native_tags(listed), options)
        return self._start_wake(listed, start, order)

    def swap_async(
        self,
        out: Tags,
        in_: Tags,
        order: Order = (),
        *,
        confirm: Callable[[], object] | None = None,
    ) -> Transfer:
        listed, options = names(in_), native_pause_options(None, None, confirm)
        sides = native_tags(out), native_tags(listed)
        start = functools.partial(native.swap_async, self._handle, *sides, options)
        return self._start_wake(listed, start, order)

    def offload(self, tags: Tags, size: Size = UNLIMITED) -> Report:
        """Moves `size` more of the tags to host memory at the same addresses, in whole chunks.

        Kernels, copies and graphs go on working, at the link's speed. `resume` brings it back.
        """
        return Report(**native.offload(self._handle, native_tags(tags), parse_size(size)))

    def prepare_offload(self, tags: Tags, size: Size = UNLIMITED) -> None:
        """Returns at once, and gets the host memory for such an `offload` in the background."""
        native.prepare_offload(self._handle, native_tags(tags), parse_size(size))

    def offload_range(self, data: Buffer | int, size: Size = UNLIMITED) -> Report:
        """Offloads every chunk that these bytes touch, or without a `size` all of the buffer."""
        return self.offload_ranges([(data, size)])

    def offload_ranges(self, ranges: Order) -> Report:
        """The same for several buffers and (data, size) pairs, all or none."""
        return Report(**native.offload_ranges(self._handle, map(range_of, ranges)))

    def resume_range(self, data: Buffer | int, size: Size = UNLIMITED) -> Report:
        """Brings back to the device what `offload_range` would offload."""
        return self.resume_ranges([(data, size)])

    def resume_ranges(self, ranges: Order) -> Report:
        return Report(**native.resume_ranges(self._handle, map(range_of, ranges)))

    def read_backup(self, data: Buffer | int, size: Size) -> bytearray:
        """The saved bytes of a paused buffer. It needs no device, so it works after a fault."""
        saved = bytearray(parse_size(size))
        native.read_backup(self._handle, address_of(data), saved)
        return saved

    def move_backups(self, tags: Tags, to: Storage) -> int:
        """Moves backups to "host" or to "disk", all or none, and returns their bytes."""
        return native.move_backups(self._handle, native_tags(tags), choice(to, Storage))

    def drop_backups(self, tags: Tags = None) -> None:
        """Gives back the retained or prepared backups of resident tags, and waits for that."""
        native.drop_backups(self._handle, native_tags(tags))

    def is_paused(self, tag: str) -> bool:
        return native.is_paused(self._handle, text(tag))

    def is_frozen(self, tag: str) -> bool:
        return native.is_frozen(self._handle, text(tag))

    def is_writable(self, data: Buffer | int) -> bool:
        """False in a tag that is paused or frozen, or that a call is changing."""
        return native.is_writable(self._handle, address_of(data))

    def generation(self, tag: str) -> int:
        """Rises whenever the tag gets other physical memory."""
        return native.generation(self._handle, text(tag))

    def stats(self, tags: Tags = None) -> Stats:
        return Stats(**native.stats(self._handle, native_tags(tags)))

    def host_bytes(self) -> int:
        """What counts against `max_host_bytes`: backups, offloaded memory and streamed layers.

        So does memory that is still on its way back.
        """
        return native.host_bytes(self._handle)

    def to_json(self) -> str:
        return native.to_json(self._handle)

    def memory_map(self) -> MemoryMap:
        return MemoryMap(self.to_json())

    def _set_front_end_hooks(self, hooks: Hooks) -> None:
        """For `vmm.torch`. They stay whatever `set_hooks` is given."""
        self._front_end_hooks = hooks
        self._install_hooks()

    def _install_hooks(self) -> None:
        native.set_hooks(self._handle, *self._user_hooks.around(self._front_end_hooks))

    def _start_wake(
        self,
        tags: list[str] | None,
        start: Callable[[list[Range]], native.Transfer],
        order: Order,
    ) -> Transfer:
        device, first = self.device.ordinal, list(map(range_of, order))
        if around_process_wakes is None or _process_arenas.get(device) is not self:
            return Transfer(start(first))
        return around_process_wakes(device, tags, lambda ranges: Transfer(start(ranges)), first)

    def _adopt(self, handle: native.Arena) -> None:
        self._handle = handle
        self.device = Device(handle)
        self._user_hooks = self._front_end_hooks = Hooks()
