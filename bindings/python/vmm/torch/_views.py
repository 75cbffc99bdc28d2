"""Tensors on memory that PyTorch's allocator does not own."""

import torch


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
