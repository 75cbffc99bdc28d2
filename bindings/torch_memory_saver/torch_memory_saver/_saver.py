"""Keeps PyTorch's caches in step with the tags, which the preload library holds."""

import atexit
import contextlib
import ctypes
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

import vmm
from vmm._native import check, lib, text
from vmm.torch import _pools
from vmm.torch._out_of_memory import as_torch_error, with_room

from ._binary import BinaryWrapper, flag

_DEFAULT_POOL = (0, 0)


class Saver:
    """`backup` is "discard", "cpu" or "disk", and vmm's tags are named "<tag>/<backup>"."""

    def __init__(self) -> None:
        lib()  # First, so that the preload library finds this copy.
        self._binary_wrapper = binary = BinaryWrapper()
        self._allocator = torch.cuda.memory.CUDAPluggableAllocator(
            binary.path, "tms_vmm_torch_malloc", "tms_vmm_torch_free"
        )
        self.margin = 0
        self._tags: set[str] = set()
        self._detours: list[_pools.Pool] = []
        self._detouring = threading.RLock()
        atexit.register(self._end_detours)  # Others' pools would abort when they are destroyed.
        if flag("TMS_INIT_ENABLE"):
            _warn_if_tensors_escape(binary.preloaded)

    @contextlib.contextmanager
    def region(self, tag: str, backup: str, backend: str | None) -> Iterator[None]:
        device = torch.cuda.current_device()
        self._tags.add(tag)
        with self._outside():
            _pools.make_blas_workspaces(device)
        with (
            _pools.region(device, f"{tag}/{backup}", self._allocator),
            self._inside(tag, backup, backend),
        ):
            yield

    @contextlib.contextmanager
    def cuda_graph(
        self,
        graph: Any,
        pool: Any,
        stream: Any,
        mode: str,
        tag: str,
        backup: str,
        backend: str | None,
    ) -> Iterator[None]:
        with (
            self._outside(),
            _pools.capture(graph, f"{tag}/{backup}", self._allocator, pool, stream, mode),
            self._inside(tag, backup, backend),
        ):
            yield

    @contextlib.contextmanager
    def disable(self) -> Iterator[None]:
        device = torch.cuda.current_device()
        try:
            with self._outside(), _pools.scratch(device, self._allocator):
                yield
        finally:
            if not _pools.is_capturing(device):
                with self._redrawing_detours(), _pools.suspended():
                    torch.cuda.empty_cache()

    def pause(self, tag: str | None) -> None:
        tags = [tag] if tag else list(self._tags)
        names = [f"{each}/{backup}" for each in tags for backup in ("discard", "cpu", "disk")]
        with self._redrawing_detours():
            for device in self._devices():
                _pools.retire(device, names)
            with as_torch_error():
                check(self._binary_wrapper.cdll.tms_pause(text(tag or "")))

    def resume(self, tag: str | None) -> None:
        with self._redrawing_detours():
            with_room(lambda: check(self._binary_wrapper.cdll.tms_resume(text(tag or ""))))

    def get_cpu_backup(self, tensor: torch.Tensor, zero_copy: bool) -> torch.Tensor | None:
        if tensor.numel() == 0 or tensor.device.index not in self._devices():
            return None
        arena = vmm.Arena.of_process(tensor.device.index)
        address = tensor.data_ptr()
        owner = arena.find(address)
        if not (owner and owner.tag.endswith("/cpu") and arena.is_paused(owner.tag)):
            return None
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        size = (1 + sum((count - 1) * step for count, step in steps)) * tensor.element_size()
        view = self._binary_wrapper.cdll.tms_get_cpu_backup_pointer(address, size)
        saved: Any
        if zero_copy and view:
            saved = (ctypes.c_uint8 * size).from_address(ctypes.addressof(view.contents))
        else:
            saved = arena.read_backup(address, size)
        flat = torch.frombuffer(saved, dtype=tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride())

    def _outside(self) -> contextlib.AbstractContextManager[None]:
        return self._binary_wrapper.settings(interesting_region=False)

    def _inside(
        self, tag: str, backup: str, backend: str | None
    ) -> contextlib.AbstractContextManager[None]:
        return self._binary_wrapper.settings(
            interesting_region=True,
            current_tag=text(tag),
            enable_cpu_backup=backup == "cpu",
            enable_disk_backup=backup == "disk",
            cpu_backup_backend=backend and text(backend),
        )

    def _devices(self) -> list[int]:
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        return list(filter(self._binary_wrapper.cdll.tms_vmm_uses_device, range(count)))

    @contextlib.contextmanager
    def _redrawing_detours(self) -> Iterator[None]:
        """With preloading, PyTorch's default pool can have paused segments. It cannot be retired,
        so for as long as it has them all threads are sent around it, to a pool of ordinary memory.
        """
        if not self._binary_wrapper.preloaded:
            yield
            return
        with self._detouring:
            self._end_detours()
            try:
                yield
            finally:
                for device in filter(_has_paused_cache, self._devices()):
                    with _pools.suspended():  # This thread's regions stay on top.
                        self._detours.append(_pools.Pool(device))
                        self._detours[-1].route_all_threads()

    def _end_detours(self) -> None:
        while self._detours:
            detour = self._detours.pop()
            detour.stop_routing()
            detour.release()


def _has_paused_cache(device: int) -> bool:
    arena = vmm.Arena.of_process(device)
    if arena.stats().paused_bytes == 0:
        return False
    addresses = (
        segment["address"]
        for segment in _pools.segments(device)
        if segment["segment_pool_id"] == _DEFAULT_POOL
    )
    return any(owner and arena.is_paused(owner.tag) for owner in map(arena.find, addresses))


def _warn_if_tensors_escape(preloaded: bool) -> None:
    settings = (os.environ.get(f"PYTORCH_{kind}ALLOC_CONF", "") for kind in ("", "CUDA_", "HIP_"))
    if not preloaded:
        reason = "the library is not in LD_PRELOAD"
    elif any("expandable_segments:True" in each.replace(" ", "") for each in settings):
        reason = "expandable segments do not come from cudaMalloc"
    else:
        return
    warnings.warn(f"TMS_INIT_ENABLE misses tensors outside region(): {reason}", stacklevel=2)
