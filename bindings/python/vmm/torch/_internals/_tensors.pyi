"""Access to tensors, storages and graphs that PyTorch's Python API does not give.

Functions that take a tensor, a storage or rows need `set_layout` first, and check no types.
"""

from collections.abc import Callable, Iterable
from types import ModuleType

import torch

def set_layout(*layout: int) -> None:
    """The members of `Layout`, as in layout.hpp."""

def address_of_storage(storage: torch.UntypedStorage, /) -> int:
    """0 if it has no memory. It never raises."""

def address_of_tensor(tensor: torch.Tensor, /) -> int:
    """The same for a tensor's storage."""

def forbidden_storage_of(tensor: torch.Tensor, /) -> int:
    """The id of its storage if that is forbidden, and else 0."""

def unwritable(tensors: list[torch.Tensor], /) -> Iterable[torch.Tensor]:
    """Those that are forbidden, or lie in a tag on a watched device and cannot be written to."""

def is_sole_owner(storage: torch.UntypedStorage, /) -> bool:
    """False if its memory has another owner too: CUDA IPC, a lazy clone, or another library."""

def forbid(rows: int, count: int, /) -> None:
    """`rows` is the address of an array of `StorageRow`, as in storage_table.hpp."""

def allow(rows: int, count: int, /) -> None: ...
def are_in_place(rows: int, count: int, /) -> bool: ...
def explain_refusals(
    tensor_type: type,
    storage_type: type,
    give_address: Callable[[torch.Tensor | torch.UntypedStorage], int | None],
    markers: tuple[bytes, ...],
    give_error: Callable[[bytes], BaseException | None],
    /,
) -> None:
    """See `wrap_address_queries` in methods.hpp, and error_translation.hpp."""

def answer_in_place_of(kind: type, name: str, answer: Callable[[], object], /) -> None:
    """See waits.hpp."""

def wrap_runtime_calls(path: str, /) -> None:
    """See runtime_calls.hpp."""

END_SLEEP_FOR_RUNNING_CALLS: int
"""The address of that function."""

def check_writes(
    tensor_type: type, names: list[str], check: Callable[[torch.Tensor], None], /
) -> None:
    """See `wrap_writes` in methods.hpp."""

def watch_writes(device: int, is_watched: bool, /) -> None: ...
def watch_range(address: int, size: int, is_read_only: bool, /) -> None: ...
def check_function(function: object, offset: int, writes: int, /) -> None:
    """See functions.hpp. `check_writes` comes first."""

def watch_dlpack_exports(module: ModuleType, /) -> None: ...
def dlpack_exports() -> list[int]:
    """The first address of each GPU tensor that a DLPack capsule or consumer has."""

def addresses_in_capture(stream: int, /) -> list[int] | None:
    """See graph_addresses.hpp."""

def clear_unused_stack() -> None: ...
