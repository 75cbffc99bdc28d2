"""Keeps PyTorch's allocator in step with the tags, which the preload library holds."""

import contextlib
import ctypes
import os
import warnings
from typing import Any

import torch

import vmm
from vmm.torch import integration
from vmm.torch.integration import Kind, Target, Threads, check, text

from ._binary import BinaryWrapper
from ._expandable import ExpandableSegments, has_unpausable_segment


class Saver:
    """What `TorchMemorySaver._impl` is. vmm's tags are named "<tag>/<kind of backup>"."""

    def __init__(self) -> None:
        vmm.built_backend()  # Loads libvmm, so that the preload library finds this copy.
        self._binary_wrapper = binary = BinaryWrapper()
        self._cdll = binary.cdll
        self._is_whole_process = bool(binary.cdll.tms_vmm_is_whole_process())
        self._expandable = ExpandableSegments(binary.cdll)
        self.margin = 0
        for pattern in _parts_of("*") or ():
            integration.leave_unguarded(pattern)
        if self._is_whole_process:
            if binary.preloaded:
                integration.set_default_pool_pausable()
            if integration.try_install():
                integration.avoid_blocks(binary.address_of("tms_vmm_is_needless_substitute"))
            if not binary.preloaded:
                _warn_of_missed_tensors("the library is not in LD_PRELOAD")

    def region(
        self,
        tag: str,
        enable_cpu_backup: bool,
        enable_disk_backup: bool,
        cpu_backup_backend: str | None,
        all_threads: bool | None = None,
    ) -> integration.Scope:
        def find_target() -> Target:
            if enable_disk_backup and (directory := self._cdll.tms_vmm_disk_backup_dir()):
                make_backup_directory(os.fsdecode(directory))
            backup = enable_cpu_backup, enable_disk_backup, cpu_backup_backend
            threads = Threads.of(all_threads)
            return self._target(Kind.REGION, torch.cuda.current_device(), tag, *backup, threads)

        return integration.Scope(find_target)

    def disable(self) -> integration.Scope:
        def find_target() -> Target:
            integration.install()
            outside = self._thread_settings(self._binary_wrapper.settings())
            return Target(Kind.PLAIN, torch.cuda.current_device(), settings=outside)

        return integration.Scope(find_target)

    def cuda_graph(
        self,
        cuda_graph: Any,
        pool: Any,
        stream: Any,
        capture_error_mode: str,
        tag: str,
        enable_cpu_backup: bool,
        cpu_backup_backend: str | None,
    ) -> contextlib.AbstractContextManager[None]:
        device = torch.cuda.current_device() if stream is None else stream.device.index
        target = self._target(
            Kind.CAPTURE, device, tag, enable_cpu_backup, False, cpu_backup_backend
        )
        return integration.capture(cuda_graph, pool, stream, capture_error_mode, target)

    def pause(self, tag: str | None) -> None:
        if self._is_whole_process and has_unpausable_segment():
            _warn_of_missed_tensors("an expandable segment lies outside the tag")
        with contextlib.ExitStack() as stack:
            if tag in (None, "", "default"):
                stack.enter_context(self._expandable.around_pause())
            for device in self._devices():
                stack.enter_context(integration.around_pause(device, _parts_of(tag)))
            check(self._cdll.tms_pause(text(tag or "")))

    def resume(self, tag: str | None) -> None:
        with contextlib.ExitStack() as stack:
            for device in self._devices():
                stack.enter_context(integration.around_resume(device, _parts_of(tag)))
                # PyTorch's own cache is pausable too, and what has died in it need not come back.
                if (
                    self._is_whole_process
                    and integration.try_install()
                    and not integration.is_capturing(device)
                ):
                    integration.empty_cache()
            integration.with_room(
                lambda: check(self._cdll.tms_resume(text(tag or ""))), self._devices()
            )
        self._expandable.turn_on_if_resident()

    def get_cpu_backup(self, tensor: torch.Tensor, zero_copy: bool) -> torch.Tensor | None:
        if tensor.numel() == 0 or not self._cdll.tms_vmm_uses_device(tensor.get_device()):
            return None
        arena = vmm.Arena.of_process(tensor.device.index)
        address = tensor.data_ptr()
        owner = arena.find(address)
        if not (owner and owner.tag.endswith("/cpu")):
            return None
        size = integration.bytes_spanned(tensor)
        find = (
            self._cdll.tms_get_cpu_backup_pointer if zero_copy else self._cdll.tms_vmm_view_backup
        )
        saved: Any
        if view := find(address, size):
            in_place = (ctypes.c_uint8 * size).from_address(ctypes.addressof(view.contents))
            saved = in_place if zero_copy else bytearray(in_place)
        elif arena.is_paused(owner.tag):
            saved = arena.read_backup(address, size)
        else:
            return None
        flat = torch.frombuffer(saved, dtype=tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride())

    def _target(
        self,
        kind: Kind,
        device: int,
        tag: str,
        cpu: bool,
        disk: bool,
        backend: str | None,
        threads: Threads = Threads.OWN,
    ) -> Target:
        text(tag)  # Refuses None, which would mean no region below.
        integration.install()
        values = self._binary_wrapper.settings(tag, cpu, disk, backend)
        name = ctypes.c_char_p()
        check(self._cdll.tms_vmm_open_part(values, device, ctypes.byref(name)))
        if self._cdll.tms_vmm_missed_renewal(device):
            reason = "the program opened the device's arena before its first region"
            warnings.warn(f"VMM_RENEW_ADDRESSES has no effect: {reason}", RuntimeWarning, 1)
        part = (name.value or b"").decode()
        return Target(kind, device, part, threads, settings=self._thread_settings(values))

    def _thread_settings(self, values: bytes) -> integration.ThreadSettings:
        functions = "tms_vmm_exchange_settings", "tms_vmm_current_part"
        exchange, current_part = map(self._binary_wrapper.address_of, functions)
        return integration.ThreadSettings(
            exchange, current_part, values, self._binary_wrapper.preloaded
        )

    def _devices(self) -> list[int]:
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        return list(filter(self._cdll.tms_vmm_uses_device, range(count)))


def make_backup_directory(path: str | os.PathLike[str]) -> str:
    """Returns its absolute path. It raises now what would otherwise fail a pause."""
    os.makedirs(os.path.expanduser(path), exist_ok=True)
    return integration.backup_directory(path)


def _parts_of(tag: str | None) -> list[str] | None:
    return [f"{tag}/{backup}" for backup in ("discard", "cpu", "disk")] if tag else None


def _warn_of_missed_tensors(reason: str) -> None:
    warnings.warn(f"TMS_INIT_ENABLE misses tensors outside region(): {reason}", stacklevel=2)
