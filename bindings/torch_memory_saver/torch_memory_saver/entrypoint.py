from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import vmm

if TYPE_CHECKING:
    import torch

    from vmm.torch.integration import Scope

    from ._saver import Saver

_opening = threading.Lock()
_saver: Saver | None = None


class TorchMemorySaver:
    """Makes tensors pausable. All instances act on the same memory."""

    def __init__(self) -> None:
        self._impl: Saver | None = None
        self._hook_mode = "preload"
        self._impl_ctor_kwargs: dict[str, Any] = {}  # Programs read it, and delete it.

    def region(
        self,
        tag: str = "default",
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        cpu_backup_backend: str | None = None,
        *,
        all_threads: bool | None = None,
    ) -> Scope:
        """Tensors made inside can be paused. Without a backup, a pause discards their contents.

        `all_threads` is as for `vmm.torch.region`.
        """
        _check_backup(enable_cpu_backup, enable_disk_backup, cpu_backup_backend)
        return self._saver.region(
            tag=tag,
            enable_cpu_backup=enable_cpu_backup,
            enable_disk_backup=enable_disk_backup,
            cpu_backup_backend=cpu_backup_backend,
            **({} if all_threads is None else {"all_threads": all_threads}),
        )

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
        _check_backup(enable_cpu_backup, False, cpu_backup_backend)
        with self._saver.cuda_graph(
            cuda_graph=cuda_graph,
            pool=pool,
            stream=stream,
            capture_error_mode=capture_error_mode,
            tag=tag,
            enable_cpu_backup=enable_cpu_backup,
            cpu_backup_backend=cpu_backup_backend,
        ):
            yield

    def disable(self) -> Scope:
        """Tensors made inside are ordinary ones, also while paused. Leaving frees their cache."""
        return self._saver.disable()

    def pause(self, tag: str | None = None) -> None:
        self._saver.pause(tag=tag)

    def resume(self, tag: str | None = None) -> None:
        self._saver.resume(tag=tag)

    def get_cpu_backup(self, x: torch.Tensor, zero_copy: bool = False) -> torch.Tensor | None:
        """What the last pause saved of a tensor, if that backup is still there.

        With `zero_copy` the result is valid for as long as the backup is, in forked children too.
        """
        return self._saver.get_cpu_backup(x, zero_copy=zero_copy)

    def set_disk_backup_dir(self, path: str | os.PathLike[str]) -> None:
        from ._saver import make_backup_directory  # It imports torch, as any use does.

        self._cdll.tms_set_disk_backup_dir(os.fsencode(make_backup_directory(path)))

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
        getattr(self, "_impl_ctor_kwargs", {})["hook_mode"] = mode

    @property
    def memory_margin_bytes(self) -> int:
        return self._saver.margin

    @memory_margin_bytes.setter
    def memory_margin_bytes(self, size: int) -> None:
        self._saver.margin = size = vmm.parse_size(size)
        self._cdll.set_memory_margin_bytes(size)

    @property
    def retain_cpu_backup(self) -> bool:
        return bool(self._cdll.tms_get_retain_cpu_backup())

    @retain_cpu_backup.setter
    def retain_cpu_backup(self, retain: bool) -> None:
        self._cdll.tms_set_retain_cpu_backup(retain)

    @property
    def _cdll(self) -> Any:
        return self._saver._binary_wrapper.cdll

    @property
    def _saver(self) -> Saver:
        # Programs replace this method, to put an object of their own in `_impl`. So `_impl` is
        # called by keyword, with the names that the original uses.
        self._ensure_initialized()
        return cast("Saver", self._impl)

    def _ensure_initialized(self) -> Saver:
        if self._impl is None:
            self._impl = _shared_saver()
        return self._impl


def _shared_saver() -> Saver:
    global _saver
    from ._saver import Saver  # It imports torch, which a launcher does not need.

    with _opening:
        _saver = _saver or Saver()
        return _saver


def _watch_whole_process() -> None:
    """Every tensor is pausable from the start then, so vmm has to see graphs from the start too."""
    if os.environ.get("TMS_INIT_ENABLE") and sys.modules.get("torch"):
        with contextlib.suppress(vmm.Error):  # The first use raises it.
            _shared_saver()


def _check_backup(cpu: bool, disk: bool, backend: str | None) -> None:
    if cpu and disk:
        raise ValueError("enable_cpu_backup and enable_disk_backup are mutually exclusive")
    if backend is not None and not cpu:
        raise ValueError("cpu_backup_backend requires enable_cpu_backup=True")
    if backend not in (None, "pinned", "mmap"):
        raise ValueError(f"cpu_backup_backend is {backend!r}, not 'pinned' or 'mmap'")
