import contextlib
import ctypes
import os
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_char_p, c_uint8, c_uint64, c_void_p
from typing import Any

from .utils import PRELOAD_STEM, get_binary_path_from_package

_SETTINGS = {
    "interesting_region": c_bool,
    "current_tag": c_char_p,
    "enable_cpu_backup": c_bool,
    "cpu_backup_backend": c_char_p,
    "enable_disk_backup": c_bool,
    "retain_cpu_backup": c_bool,
}
_FLAGS = (
    "TMS_INIT_ENABLE",
    "TMS_INIT_ENABLE_CPU_BACKUP",
    "TMS_INIT_ENABLE_DISK_BACKUP",
    "TMS_RETAIN_CPU_BACKUP",
    "VMM_DETECT_AND_PACK",
    "VMM_RENEW_ADDRESSES",
)


def flag(name: str) -> bool:
    value = os.environ.get(name, "").lower()
    if value not in ("1", "true", "yes", "0", "false", "no", ""):
        raise ValueError(f"{name} is {os.environ[name]!r}, not 1, 0, true, false, yes or no")
    return value in ("1", "true", "yes")


class BinaryWrapper:
    """The preloaded library, or else one that is loaded here and interposes nothing."""

    def __init__(self) -> None:
        for name in _FLAGS:  # The library cannot object to them itself.
            flag(name)
        self.preloaded = hasattr(ctypes.CDLL(None), "tms_vmm_uses_device")
        self.path = None if self.preloaded else str(get_binary_path_from_package(PRELOAD_STEM))
        self.cdll = cdll = ctypes.CDLL(self.path)
        for name, kind in _SETTINGS.items():
            getattr(cdll, f"tms_get_{name}").restype = kind
            getattr(cdll, f"tms_set_{name}").argtypes = [kind]
        for function in (cdll.tms_pause, cdll.tms_resume, cdll.tms_set_disk_backup_dir):
            function.argtypes = [c_char_p]
        cdll.set_memory_margin_bytes.argtypes = [c_uint64]
        cdll.tms_get_cpu_backup_pointer.argtypes = [c_void_p, c_uint64]
        cdll.tms_get_cpu_backup_pointer.restype = POINTER(c_uint8)
        cdll.tms_vmm_uses_device.restype = c_bool

    @contextlib.contextmanager
    def settings(self, **values: Any) -> Iterator[None]:
        """Changes this thread's settings for a while, except those given as None."""
        before = {name: getattr(self.cdll, f"tms_get_{name}")() for name in values}
        try:
            self._apply(values)
            yield
        finally:
            self._apply(before)

    def _apply(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if value is not None:
                getattr(self.cdll, f"tms_set_{name}")(value)
