from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import vmm

if TYPE_CHECKING:
    import torch

    from ._saver import Saver

_opening = threading.Lock()
_saver: Saver | None = None


class TorchMemorySaver:
    """Makes tensors pausable. All instances act on the same memory."""

    def __init__(self) -> None:
        self._impl: Saver | None = None
        self._hook_mode = "preload"

    @contextlib.contextmanager
    def region(
        self,
        tag: str = "default",
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> Iterator[None]:
        """Tensors made inside can be paused. Without a backup, a pause discards their contents."""
        backup = _backup(enable_cpu_backup, enable_disk_backup, cpu_backup_backend)
        with self._ensure_initialized().region(tag, backup, cpu_backup_backend):
            yield

    @contextlib.contextmanager
    def cuda_graph(
        self,
        cuda_graph: torch.cuda.CUDAGraph,
        pool: Any = None,
        stream: torch.cuda.Stream | None = None,
        capture_error_mode: str = "global",
        tag: str = "default",
        enable_cpu_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> Iterator[None]:
        """`torch.cuda.graph`, with memory that can be paused."""
        backup = _backup(enable_cpu_backup, False, cpu_backup_backend)
        with self._ensure_initialized().cuda_graph(
            cuda_graph, pool, stream, capture_error_mode, tag, backup, cpu_backup_backend
        ):
            yield

    @contextlib.contextmanager
    def disable(self) -> Iterator[None]:
        """Tensors made inside are ordinary ones, also while paused. Leaving frees their cache."""
        with self._ensure_initialized().disable():
            yield

    def pause(self, tag: str | None = None) -> None:
        self._ensure_initialized().pause(tag)

    def resume(self, tag: str | None = None) -> None:
        self._ensure_initialized().resume(tag)

    def get_cpu_backup(self, x: torch.Tensor, zero_copy: bool = False) -> torch.Tensor | None:
        """A paused tensor's saved values. With `zero_copy`, they are valid until it is resumed."""
        return self._ensure_initialized().get_cpu_backup(x, zero_copy)

    def set_disk_backup_dir(self, path: str | os.PathLike[str]) -> None:
        os.makedirs(path, exist_ok=True)
        self._cdll.tms_set_disk_backup_dir(os.fsencode(os.path.abspath(path)))

    @property
    def enabled(self) -> bool:
        return True

    @property
    def hook_mode(self) -> str:
        """Regions work alike in both. `cudaMalloc` is interposed if the library is preloaded."""
        return self._hook_mode

    @hook_mode.setter
    def hook_mode(self, mode: str) -> None:
        if mode not in ("preload", "torch"):
            raise ValueError(f"hook_mode is {mode!r}, not 'preload' or 'torch'")
        self._hook_mode = mode

    @property
    def memory_margin_bytes(self) -> int:
        return self._ensure_initialized().margin

    @memory_margin_bytes.setter
    def memory_margin_bytes(self, size: int) -> None:
        self._ensure_initialized().margin = size = vmm.parse_size(size)
        self._cdll.set_memory_margin_bytes(size)

    @property
    def retain_cpu_backup(self) -> bool:
        return bool(self._cdll.tms_get_retain_cpu_backup())

    @retain_cpu_backup.setter
    def retain_cpu_backup(self, retain: bool) -> None:
        self._cdll.tms_set_retain_cpu_backup(retain)

    @property
    def _cdll(self) -> Any:
        return self._ensure_initialized()._binary_wrapper.cdll

    def _ensure_initialized(self) -> Saver:
        global _saver
        if self._impl is None:
            from ._saver import Saver  # It imports torch, which a launcher does not need.

            with _opening:
                self._impl = _saver = _saver or Saver()
        return self._impl


def _backup(cpu: bool, disk: bool, backend: str | None) -> str:
    if cpu and disk:
        raise ValueError("enable_cpu_backup and enable_disk_backup are mutually exclusive")
    if backend is not None and not cpu:
        raise ValueError("cpu_backup_backend requires enable_cpu_backup=True")
    if backend not in (None, "pinned", "mmap"):
        raise ValueError(f"cpu_backup_backend is {backend!r}, not 'pinned' or 'mmap'")
    return "cpu" if cpu else "disk" if disk else "discard"
