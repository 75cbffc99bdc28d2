"""vmm.h for ctypes, which releases the GIL around every call."""

import ctypes
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar

from ._errors import Damaged, Error, InvalidArgument, InvalidState, OutOfMemory, Unavailable

PATH = Path(__file__).with_name("libvmm.so")

Hook = ctypes.CFUNCTYPE(c_int, c_void_p)
OnProgress = ctypes.CFUNCTYPE(c_int, c_size_t, c_size_t, c_void_p)
TraceBegin = ctypes.CFUNCTYPE(None, c_char_p)
TraceEnd = ctypes.CFUNCTYPE(None)


class Growable(ctypes.Structure):
    _fields_: ClassVar[Any] = (("struct_size", c_size_t),)

    def __init__(self, **members: object) -> None:
        super().__init__(ctypes.sizeof(self), **members)


class ArenaOptions(Growable):
    _fields_ = (
        ("max_cached_bytes", c_size_t),
        ("max_host_bytes", c_size_t),
        ("huge_pages", c_bool),
        ("renew_addresses", c_bool),
        ("backend", c_int),
        ("threads", c_uint),
        ("margin", c_size_t),
        ("quota", c_void_p),
        ("on_progress", OnProgress),
        ("on_error", c_void_p),
        ("user", c_void_p),
        ("trace_begin", TraceBegin),
        ("trace_end", TraceEnd),
    )


class TagOptions(Growable):
    _fields_ = (
        ("contents", c_int),
        ("storage", c_int),
        ("retain", c_bool),
        ("detect_changes", c_bool),
        ("pack", c_bool),
        ("verify", c_bool),
        ("directory", c_char_p),
        ("before_unmap", Hook),
        ("after_remap", Hook),
        ("user", c_void_p),
    )


class DeviceInfo(Growable):
    _fields_ = (
        ("backend", c_char_p),
        ("ordinal", c_int),
        ("has_kernels", c_bool),
        ("granularity", c_size_t),
    )


class BufferInfo(Growable):
    _fields_ = (("data", c_size_t), ("size", c_size_t), ("tag", c_char_p))


class _LastError(ctypes.Structure):
    _fields_ = (
        ("status", c_int),
        ("code", c_int),
        ("message", c_char_p),
        ("resource", c_int),
        ("requested", c_size_t),
        ("available", c_size_t),
    )


# Results and parameters, a letter each. A result of "!" is a status, which is raised.
_TYPES: dict[str, Any] = {"p": c_void_p, "s": c_char_p, "z": c_size_t, "i": c_int}
_TYPES |= {"!": c_int, "-": None, "b": ctypes.c_uint8, "e": ctypes.POINTER(_LastError)}
_SIGNATURES = """
    last_error=e built_backend=s gpu_count=!p parse_size=!sp
    quota_create=!zpp quota_named=!szp quota_destroy=-p quota_set_limit=!pz
    quota_limit=!pp quota_used=!pp quota_available=!pp
    arena_create=!ipp arena_destroy=-p device=!pp memory_info=!ppp
    copy=!pppz fill=!ppbz synchronize=!p host_register=!ppzpp host_unregister=-p
    set_margin=!pz set_max_cached_bytes=!pz set_max_host_bytes=!pz
    record_use=!ppp release_held=!pp trim=!pzp find=!ppp
    buffer_create=!pzsp buffer_create_async=!pzpsp buffer_data=pp
    buffer_destroy=-p buffer_destroy_async=!ppp buffer_to_dlpack=!pip
    configure=!psp mark=!ppzi freeze=!ps unfreeze=!ps set_limit=!psz set_properties=!psi
    set_access=!psii is_paused=!psp is_frozen=!psp generation=!psp
    prepare=!ppp pause=!ppp resume=!ppp swap=!pppp
    pause_async=!ppp resume_async=!pppp swap_async=!ppppp
    transfer_block=!ppp transfer_is_done=!pp transfer_wait=!pp transfer_destroy=-p
    read_backup=!pppz view_backup=!ppzp drop_backups=!pp
    stats=!ppp host_bytes=!pp to_json=!pp text_destroy=-p
    process_arena=!ipp set_thread_tag=!is thread_tag=si set_process_tag=!s
"""

_CAUSES = {1: InvalidArgument, 2: InvalidState, 3: OutOfMemory, 4: Unavailable, 5: Damaged}
_CANCELLED = 8
_RESOURCES = ("device", "host", "address_space", "quota", "file_descriptors", "disk")

_raised: dict[int, BaseException] = {}
_tickets = itertools.count(1)

T = TypeVar("T")


@functools.cache
def lib() -> ctypes.CDLL:
    """Loads the library at first use, so that it shares a HIP runtime that PyTorch has loaded."""
    library = ctypes.CDLL(str(PATH))
    for signature in _SIGNATURES.split():
        name, letters = signature.split("=")
        function = getattr(library, "vmm_" + name)
        function.restype, *function.argtypes = (_TYPES[letter] for letter in letters)
        if letters[0] == "!":
            function.errcheck = lambda status, *_: check(status)
    return library


def check(status: int) -> None:
    if status != 0:
        raise last_error()


def last_error() -> BaseException:
    last = lib().vmm_last_error().contents
    if last.status == _CANCELLED and last.code in _raised:
        return _raised.pop(last.code)
    error: Error = _CAUSES.get(last.status, Error)(last.message.decode(errors="replace"))
    error.code = last.code
    if isinstance(error, OutOfMemory):
        error.resource = _RESOURCES[last.resource]
        error.requested, error.available = last.requested, last.available
    return error


def cancelling(function: Callable[..., object]) -> Callable[..., int]:
    """Makes a callback whose exception fails the call, and is raised by it on whichever thread."""

    def callback(*arguments: object) -> int:
        try:
            function(*arguments[:-1])
        except BaseException as error:
            ticket = next(_tickets)
            _raised[ticket] = error
            return ticket
        return 0

    return callback


def ask(result_type: Any, function: Any, *arguments: object) -> Any:
    """Calls a function that returns a value through its last parameter."""
    result = result_type()
    function(*arguments, ctypes.byref(result))
    return result.value


def ask_record(record: type[T], function: Any, *arguments: object) -> T:
    """The same for a struct of counters, as the dataclass `record`."""
    result = _struct_for(record)()  # type: ignore[arg-type]
    function(*arguments, ctypes.byref(result))
    return record(*(getattr(result, member[0]) for member in result._fields_))


@functools.cache
def _struct_for(record: Any) -> type[Growable]:
    members = [
        (f.name, c_size_t if f.type is int else c_double) for f in dataclasses.fields(record)
    ]
    return type(record.__name__, (Growable,), {"_fields_": members})


class Handle:
    """Owns a C handle, and can be passed in its place."""

    def __init__(self, address: int, destroy: Any) -> None:
        self.address = address
        self.finalizer = weakref.finalize(self, destroy, address)
        self.finalizer.atexit = False  # Later exit handlers may yet use it.

    @property
    def _as_parameter_(self) -> c_void_p:
        return c_void_p(self.address)

    def __reduce__(self) -> NoReturn:
        raise TypeError("vmm's objects cannot be copied or pickled")


def text(string: str) -> bytes:
    if not isinstance(string, str):
        raise TypeError(f"expected a string, not {string!r}")
    if "\0" in string:
        raise InvalidArgument(f"{string!r} holds a null character")
    return string.encode()
