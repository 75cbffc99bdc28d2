"""What happens when a tensor of an adopted object is used while its tag may not be resident."""

import weakref
from typing import Protocol

import torch

from .._arena import Arena
from .._errors import InvalidState
from ._guards import Guard
from ._inventory import storages_of


class Wake(Protocol):
    """A `Transfer`, or a streamed `Lease`."""

    def block(self, stream: int, data: int, size: int, /) -> None: ...
    def wait(self) -> object: ...


class TagGuard(Guard):
    def __init__(self, device: int, tag: str) -> None:
        super().__init__()
        self.device = device
        self.tag = tag
        self.pauses: set[object] = set()
        """One item for each pause that is running."""
        self.model: str | None = None
        """The residency's model that the tag belongs to."""
        self.is_leased = False
        self.wake: Wake | None = None
        self.storages: list[weakref.ref[torch.UntypedStorage]] = []
        """Those of the guarded tensors, in the order in which layers are declared."""

    def before_use(self, tensors: list[torch.Tensor] | None) -> None:
        self.check_lease()
        wake = self.wake
        if self.take_off_if_usable():
            return
        if wake is None or self.pauses:
            raise InvalidState(f'tag "{self.tag}" is paused: resume it before you use its tensors')
        if tensors is None:
            wake.wait()
            self.take_off_all()
        else:
            self._wait_for(wake, tensors)
            self.take_off(tensors)

    def check_lease(self) -> None:
        if self._lacks_lease():
            raise InvalidState(
                f'tag "{self.tag}" can be evicted at any time: use its tensors only '
                f'inside `with residency.acquire("{self.model}")`'
            )

    def take_off_if_usable(self) -> bool:
        with self._lock:
            if self.pauses or self._lacks_lease() or self.is_paused():
                return False
            self.take_off_all()
        self.wake = None
        return True

    def is_paused(self) -> bool:
        return Arena.of_process(self.device).is_paused(self.tag)

    def _lacks_lease(self) -> bool:
        return self.model is not None and not self.is_leased

    def _wait_for(self, wake: Wake, tensors: list[torch.Tensor]) -> None:
        """On the host, so that every stream and thread may use them afterwards."""
        stream = torch.cuda.Stream(self.device)
        with torch._C.DisableTorchFunctionSubclass():
            storages = [storage for tensor in tensors for storage in storages_of(tensor)]
        for storage in storages:
            wake.block(stream.cuda_stream, storage.data_ptr(), storage.nbytes())
        stream.synchronize()
