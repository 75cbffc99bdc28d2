"""Questions about tensors that work whatever state their memory is in, and ways to make some."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from . import _tensors, layout

layout.measure()

address_of = _tensors.address_of_storage
storage_address_of = _tensors.address_of_tensor
is_sole_owner = _tensors.is_sole_owner


def without_subclass_overrides() -> contextlib.AbstractContextManager[None]:
    """Inside it no `__torch_function__` of a subclass runs."""
    manager: contextlib.AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return manager


def tensors_among(arguments: object) -> list[torch.Tensor]:
    leaves = torch.utils._pytree.tree_leaves(arguments)
    return [each for each in leaves if isinstance(each, torch.Tensor)]


def current_stream(device: int) -> int:
    """The handle alone, which is many times quicker to get than `torch.cuda.current_stream`."""
    handle: int = torch._C._cuda_getCurrentRawStream(device)
    return handle


def versions_of(tensors: list[torch.Tensor]) -> list[int]:
    """Each rises with every write to its tensor, or to a view of that."""
    with torch._C.DisableTorchFunction():
        return [each._version for each in tensors]


def and_base(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor, and the one that it is a view of, if any."""
    return [tensor] if tensor._base is None else [tensor, tensor._base]


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold its bytes: itself, unless it is sparse or wraps others."""
    parts = _parts_of(tensor)
    return [each for part in parts for each in plain_parts(part)] if parts else [tensor]


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """Those that have memory on a GPU. A subclass that does not declare its parts has none."""
    parts = plain_parts(tensor)
    return [each.untyped_storage() for each in parts if each.is_cuda and storage_address_of(each)]


def _parts_of(tensor: Any) -> list[torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for part in parts if isinstance(part, torch.Tensor)]
    if tensor.layout == torch.strided:
        return []
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def storage_on(owner: object, address: int, size: int, device: int) -> torch.UntypedStorage:
    """It keeps `owner` alive. Unlike DLPack, this asks nothing of memory that is not mapped yet."""
    place = torch.device("cuda", device)
    storage = torch._C._construct_storage_from_data_pointer(address, place, size)
    storage._vmm_owner = owner  # PyTorch keeps a storage's Python object as long as the storage.
    return storage


def empty_tensor(dtype: torch.dtype | None, device: int) -> torch.Tensor:
    """One that `set_` can change both inside and outside inference mode."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=torch.device("cuda", device))


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return empty_tensor(torch.uint8, storage.device.index).set_(storage)


def put_on(tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int) -> None:
    """Gives a tensor a storage on a GPU. It keeps its identity, its shape and its strides."""
    with without_subclass_overrides(), torch.inference_mode(tensor.is_inference()):
        data = torch.empty(0, dtype=tensor.dtype, device=storage.device)
        tensor.data = data.set_(storage, offset, tensor.shape, tensor.stride())


def copy_on_cpu(tensor: torch.Tensor, read: Callable[[int, int], bytearray]) -> torch.Tensor:
    """For a tensor whose memory is not there. `read` takes an address and a size."""
    if tensor.numel() == 0:
        return torch.empty_like(tensor, device="cpu")
    data = read(tensor.data_ptr(), bytes_spanned(tensor))
    return torch.frombuffer(data, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


def bytes_spanned(tensor: torch.Tensor) -> int:
    """From the start of its first element to the end of its last. It must have one."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int((1 + sum((count - 1) * step for count, step in steps)) * tensor.element_size())
