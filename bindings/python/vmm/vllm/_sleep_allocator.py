"""The methods of vLLM's `CuMemAllocator`, on `vmm.torch`."""

import contextlib
import sys
from collections.abc import Collection, Iterator
from typing import NoReturn

import torch

import vmm.torch
from vmm import InvalidArgument, Unavailable
from vmm.torch import integration
from vmm.torch.integration import Contents, names

_PREFIX = "vllm/"  # A trainer in the same process may have a tag "weights" too.
_DEFAULT_TAG = "default"
_GRAPH_TAG = "cudagraph"


def unknown_interface(found: str) -> Unavailable:
    version = getattr(sys.modules.get("vllm"), "__version__", "of an unknown version")
    return Unavailable(
        f"vmm knows the sleep interfaces of vLLM 0.24 and 0.36, but vLLM {version} has {found}. "
        "Upgrade vmm, or unset VMM_VLLM"
    )


class _UnknownAttribute(Unavailable, AttributeError):
    pass


class SleepAllocator:
    """vLLM names its tags without the prefix that they have in the arena."""

    def __init__(self, deferrable_tags: Collection[str] | None) -> None:
        """A wake of some tags also wakes all that are not deferrable. None means that all are."""
        integration.leave_unguarded(_PREFIX + "*")
        self._deferrable_tags = deferrable_tags
        self._devices: dict[str, int] = {}  # By tag. vLLM may call on a thread with another one.
        self._graph_pool: tuple[int, int] | None = None
        self._skipped: list[tuple[int, int]] = []

    def __getattr__(self, name: str) -> NoReturn:
        raise _UnknownAttribute(*unknown_interface(f"asked for CuMemAllocator.{name}").args)

    @contextlib.contextmanager
    def use_memory_pool(self, tag: str | None = None) -> Iterator[None]:
        own_tag = self._set_up(tag or _DEFAULT_TAG)
        with vmm.torch.region(own_tag, all_threads=False):
            yield
        if not torch.cuda.is_current_stream_capturing():
            vmm.torch.trim(own_tag)  # Such as the weights from before they were quantized.

    @contextlib.contextmanager
    def cudagraph_pool(self) -> Iterator[tuple[int, int]]:
        with vmm.torch.graph_pool(self._set_up(_GRAPH_TAG), self._graph_pool) as pool:
            self._graph_pool = pool
            yield pool

    def sleep(
        self, offload_tags: tuple[str, ...] | str | None = None, discardable: Collection[int] = ()
    ) -> None:
        """`discardable` has the addresses of weights that will be written again after the wake."""
        kept = names(_DEFAULT_TAG if offload_tags is None else offload_tags) or []
        # Saving is what can fail, so it comes before anything is discarded.
        if awake := self._awake(kept):
            self._skip(discardable if "weights" in awake else (), awake)
            try:
                vmm.torch.pause(_own(awake), device=self._device())
            finally:
                self._stop_skipping()
        self.discard(tuple(self._devices))

    def discard(self, tags: tuple[str, ...] | str) -> None:
        if awake := self._awake(names(tags) or []):
            # As with vLLM's own allocator, since ROCm can hand out memory with old contents.
            contents: Contents = "zero" if torch.version.hip else "discard"
            vmm.torch.arena(self._device()).drop_backups(_own(awake))
            vmm.torch.pause(_own(awake), device=self._device(), contents=contents)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """After a failure all of them still sleep, and it can be tried again."""
        wanted = [tag for tag in self._devices if tags is None or self._wakes_with(tag, tags)]
        if wanted:
            vmm.torch.resume(_own(wanted), device=self._device())
            self._stop_skipping()

    def get_current_usage(self) -> int:
        if not self._devices:
            return 0
        return vmm.torch.stats(_own(self._devices), device=self._device()).tensor_bytes

    def release_pools(self) -> None:
        """vLLM has shut down. Its next engine starts with tags that are awake, once it can."""
        self._graph_pool = None
        if self._devices:
            vmm.torch.trim(_own(self._devices), device=self._device())

    close = release_pools

    def _set_up(self, tag: str) -> str:
        own_tag, arena = _PREFIX + tag, vmm.torch.arena()
        self._devices.setdefault(tag, arena.device.ordinal)
        if own_tag not in arena.tags():  # Otherwise the user has set it up.
            _make_exportable(arena, own_tag)
            if tag == "weights":
                can_compare = arena.device.has_kernels
                arena.configure(own_tag, retain=True, detect_changes=can_compare, pack=can_compare)
        if arena.is_paused(own_tag) and vmm.torch.stats(own_tag).tensor_bytes == 0:
            vmm.torch.resume(own_tag)  # An earlier engine was shut down in its sleep.
        return own_tag

    def _device(self) -> int:
        return next(iter(self._devices.values()))

    def _awake(self, tags: Collection[str]) -> list[str]:
        known = [tag for tag in self._devices if tag in tags]
        return [
            tag for tag in known if not vmm.torch.arena(self._device()).is_paused(_PREFIX + tag)
        ]

    def _wakes_with(self, tag: str, tags: list[str]) -> bool:
        return tag in tags or (
            self._deferrable_tags is not None and tag not in self._deferrable_tags
        )

    def _skip(self, discardable: Collection[int], tags: list[str]) -> None:
        """Leaves those weights out of the next pause, and the working memory of graphs."""
        if not discardable and _GRAPH_TAG not in tags:
            return
        arena, addresses = vmm.torch.arena(self._device()), set(discardable)
        if addresses:
            arena.drop_backups(_PREFIX + "weights")
        for segment in torch.cuda.memory_snapshot():
            found = arena.find(segment["address"])
            if found is None or found.tag not in _own(tags):
                continue
            for block in segment["blocks"]:
                is_idle = segment["allocated_size"] == 0 and found.tag == _PREFIX + _GRAPH_TAG
                if is_idle or (block["address"] in addresses and found.tag == _PREFIX + "weights"):
                    self._skipped.append((block["address"], block["size"]))
                    arena.mark(block["address"], block["size"], "skip")

    def _stop_skipping(self) -> None:
        """Marks cannot change in a paused tag, so those wait for its wake."""
        arena = vmm.torch.arena(self._device())
        for block in list(self._skipped):
            found = arena.find(block[0])
            if found is None or not arena.is_paused(found.tag):
                with contextlib.suppress(InvalidArgument):  # Its segment has gone since.
                    arena.mark(*block, "inherit")
                self._skipped.remove(block)


def _make_exportable(arena: vmm.Arena, tag: str) -> None:
    """KV connectors export the memory to other processes, or register it with a network card."""
    for shareable, rdma in ((True, True), (False, True), (True, False)):
        with contextlib.suppress(Unavailable):
            return arena.set_properties(tag, shareable=shareable, rdma=rdma)
    return None


def _own(tags: Collection[str]) -> list[str]:
    return [_PREFIX + tag for tag in tags]
