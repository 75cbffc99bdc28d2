"""vmm's wrappers around PyTorch's caching allocator. `install` comes before all else."""

from collections.abc import Callable
from contextvars import ContextVar

FIRST_TAG_POOL: int
"""The pools of tags, retired or not, have ids of (0, this) and above."""

class Scope:
    """Calls `self._describe()` before it opens, and `self._closed(addresses)` once it is closed."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

def install(
    torch_library: bytes,
    retire_pools: Callable[[bool], bool],
    task_scopes: ContextVar[tuple[int, ...]],
    main_thread: int,
    /,
) -> None:
    """Only the first call that succeeds has an effect."""

def new_serial() -> int: ...
def is_open(serial: int, /) -> bool: ...
def retirable_pools() -> list[tuple[int, int]] | None:
    """The pools that tags allocate from now. None before the first region, and during a capture."""

def retire_pool(pool: tuple[int, int], /) -> None:
    """Lets `empty_cache` free its empty segments. Its other free blocks are never used again."""

def empty_cache() -> None:
    """As `torch.cuda.empty_cache`, but it retires no pool."""

def free_placeholders() -> bool:
    """Frees the blocks of paused memory that were kept from new tensors, if there are any."""

def drop_workspaces(device: int, tag: str | None, /) -> None:
    """Frees cuBLAS's workspaces in one tag, or in all."""

def share_untagged_workspaces() -> object:
    """While the result lives, so do the workspaces outside tags that a graph may have captured."""

def workspaces() -> list[int]:
    """The addresses of cuBLAS's workspaces."""
