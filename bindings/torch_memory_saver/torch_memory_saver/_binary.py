"""The preload library, which holds the tags and each thread's settings."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint8, c_uint64, c_void_p
from typing import Any

import vmm

from .utils import PRELOAD_STEM, get_binary_path_from_package

_SETTINGS = {
    "interesting_region": c_bool,
    "current_tag": c_char_p,
    "enable_cpu_backup": c_bool,
    "cpu_backup_backend": c_char_p,
    "enable_disk_backup": c_bool,
    "retain_cpu_backup": c_bool,
}
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # The result, and then the parameters.
    "set_memory_margin_bytes": (None, c_uint64),
    "tms_get_cpu_backup_pointer": (POINTER(c_uint8), c_void_p, c_uint64),
    "tms_pause": (c_int, c_char_p),
    "tms_resume": (c_int, c_char_p),
    "tms_set_disk_backup_dir": (None, c_char_p),
    "tms_vmm_can_expand_segments": (c_bool,),
    "tms_vmm_disk_backup_dir": (c_char_p,),
    "tms_vmm_environment_problem": (c_char_p,),
    "tms_vmm_has_expandable_segments": (c_bool,),
    "tms_vmm_is_whole_process": (c_bool,),
    "tms_vmm_make_settings": (None, c_void_p, c_char_p, c_bool, c_bool, c_char_p),
    "tms_vmm_missed_renewal": (c_bool, c_int),
    "tms_vmm_open_part": (c_int, c_char_p, c_int, POINTER(c_char_p)),
    "tms_vmm_settings_size": (c_size_t,),
    "tms_vmm_uses_device": (c_bool, c_int),
    "tms_vmm_view_backup": (POINTER(c_uint8), c_void_p, c_uint64),
}


class BinaryWrapper:
    """The preloaded library, or else one that is loaded here and interposes nothing."""

    def __init__(self) -> None:
        self.preloaded = hasattr(ctypes.CDLL(None), "tms_vmm_uses_device")
        path = None if self.preloaded else str(get_binary_path_from_package(PRELOAD_STEM))
        self.cdll = cdll = ctypes.CDLL(path)
        for name, kind in _SETTINGS.items():
            getattr(cdll, f"tms_get_{name}").restype = kind
            getattr(cdll, f"tms_set_{name}").argtypes = [kind]
        for name, (result, *parameters) in _FUNCTIONS.items():
            getattr(cdll, name).restype, getattr(cdll, name).argtypes = result, parameters
        if problem := cdll.tms_vmm_environment_problem():
            raise vmm.InvalidArgument(problem.decode(errors="replace"))

    def settings(
        self,
        tag: str | None = None,
        cpu: bool = False,
        disk: bool = False,
        backend: str | None = None,
    ) -> bytes:
        """A thread's settings inside a region. With no tag, this thread's outside its region."""
        made = ctypes.create_string_buffer(self.cdll.tms_vmm_settings_size())
        c_tag, c_backend = (None if each is None else each.encode() for each in (tag, backend))
        self.cdll.tms_vmm_make_settings(made, c_tag, bool(cpu), bool(disk), c_backend)
        return made.raw

    def address_of(self, function: str) -> int:
        return ctypes.cast(getattr(self.cdll, function), c_void_p).value or 0
