"""Pausable CuPy arrays. `vmm.Arena.of_process(device)` pauses and resumes them."""

from collections.abc import Callable
from typing import Any

import cupy

from ._arena import Arena
from ._text import text

__all__ = ["allocator"]


def allocator(tag: str = "default") -> Callable[[int], Any]:
    """For `cupy.cuda.using_allocator`. It caches nothing, and each free waits for the device.

    An array that is made during a capture belongs to the graph: once freed, its memory is held
    until `release_held`.
    """
    text(tag)

    # Not CuPy's CFunctionAllocator, which holds the GIL while an allocation waits for its tag.
    def allocate(size: int) -> Any:
        device = cupy.cuda.runtime.getDevice()
        arena = Arena.of_process(device)
        buffer = arena.allocate(size, tag)
        arena.record_use(buffer, cupy.cuda.get_current_stream().ptr)
        memory = cupy.cuda.UnownedMemory(buffer.data, size, buffer, device)
        return cupy.cuda.MemoryPointer(memory, 0)

    return allocate
