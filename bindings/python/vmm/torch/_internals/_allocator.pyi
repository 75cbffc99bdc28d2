"""vmm's wrappers around PyTorch's caching allocator. `install` comes before all else."""

from contextvars import ContextVar
from types import ModuleType

FIRST_TAG_POOL: int
"""The pools of tags, retired or not, have ids of (0, this) and above."""

class Scope:
    """Calls `self._describe()` before it opens, and `self._closed(addresses)` once it is closed."""

    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, value: object, traceback: object, /) -> None: ...

def install(
    torch_library: bytes,
    segments: ModuleType,
    task_scopes: ContextVar[tuple[int, ...]],
    main_thread: int,
    /,
) -> None:
    """Only the first call that succeeds has an effect."""

def new_serial() -> int: ...
def is_open(serial: int, /) -> bool: ...
def current_pools() -> list[tuple[tuple[int, int], bool]] | None:
    """The pools that tags allocate from now, and whether a capture forbids freeing their segments.

    None before the first region.
    """

def retire_pool(pool: tuple[int, int], /) -> None:
    """Lets `empty_cache` free its empty segments. Its other free blocks are never used again."""

def avoid_blocks(test: int, /) -> None:
    """`test` is the address of a `BlockTest`, as in allocation.hpp."""

def empty_cache() -> None:
    """As `torch.cuda.empty_cache`, but it retires no pool."""

def free_placeholders() -> bool:
    """Frees the blocks of paused memory that were kept from new tensors, if there are any."""

def withdraw_workspaces(device: int, tag: str | None, /) -> None:
    """Keeps later products from using cuBLAS's workspaces in one tag, or in all."""

def share_untagged_workspaces() -> object:
    """While the result lives, so do the workspaces outside tags that a graph may have captured."""

def workspaces() -> list[int]:
    """The addresses of cuBLAS's workspaces."""

def retire_pools_of_tag(device: int, tag: str, /) -> None:
    """Later tensors of the tag share no segment with those that it has now."""

def pools_that_keep() -> list[tuple[int, int]]:
    """The pools of scopes with `keeps_contents` that are not retired."""

def keep_in_open_scopes(device: int, tag: str, /) -> None:
    """Gives the tag's open scopes `keeps_contents`."""

def allocation_count() -> int: ...
def allocation_count_in_scopes() -> int: ...
def log_allocations(is_on: bool, /) -> None: ...
def allocation_number(address: int, /) -> int:
    """What `allocation_count` was just after the block was handed out, or 0 if it is not logged."""
