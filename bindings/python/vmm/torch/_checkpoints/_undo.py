"""Puts a model back as it was before a load that has failed."""

import contextlib
import os
import tempfile
import weakref
from collections.abc import Callable
from typing import IO, Any

import torch
from torch.nn import Module

from ._destination import as_bytes
from ._modules import attributes_of, is_container

_PIECE_BYTES = 16 << 20


class Undo:
    """Each change is noted before it is made. Old values on the device are copied there while it
    has ample room, and else go to a temporary file, so that they need no room in either memory."""

    def __init__(self, model: Module) -> None:
        self._modules = [(each, dict(vars(each)), attributes_of(each)) for each in model.modules()]
        self._steps: list[Callable[[], object]] = []
        self._file: IO[bytes] | None = None

    def note(self, step: Callable[[], object]) -> None:
        """The steps are taken in reverse."""
        self._steps.append(step)

    def keep_values(self, tensors: list[torch.Tensor]) -> None:
        """Of contiguous tensors on one device, which are about to be overwritten."""
        room = torch.cuda.mem_get_info(tensors[0].device)[0] // 2 if tensors else 0
        for tensor in tensors:
            values, room = as_bytes(tensor), room - tensor.nbytes
            with contextlib.suppress(torch.OutOfMemoryError):
                if room >= 0:
                    self._keep_on_device(values)
                    continue
            self._keep_in_file(values)

    def give_up_memory(self, parameter: torch.Tensor) -> None:
        """Of a contiguous parameter that is about to be replaced."""
        shape, offset = parameter.shape, self._write(as_bytes(parameter))
        old, start = weakref.ref(parameter.untyped_storage()), parameter.storage_offset()

        def bring_back() -> None:
            # A view or a graph has kept the memory, so there may be no room for more.
            if (storage := old()) is not None:
                parameter.data = parameter.new_empty(0).set_(storage, start, shape)
                return
            parameter.data = parameter.new_empty(shape)
            self._read(as_bytes(parameter), offset)

        self.note(bring_back)
        parameter.data = parameter.new_empty(0)

    def run(self) -> None:
        for module, attributes, contents in self._modules:
            vars(module).clear()
            vars(module).update(attributes)
            for name, value in attributes.items():
                if is_container(value):
                    _refill(value, contents[name])
        while self._steps:
            self._steps.pop()()

    def close(self) -> None:
        self._steps.clear()
        self._modules.clear()
        if self._file is not None:
            with contextlib.suppress(OSError):  # It flushes again what a full disk has refused.
                self._file.close()

    def _keep_on_device(self, values: torch.Tensor) -> None:
        saved = values.clone()
        self.note(lambda: values.copy_(saved))

    def _keep_in_file(self, values: torch.Tensor) -> None:
        offset = self._write(values)
        self.note(lambda: self._read(values, offset))

    def _write(self, values: torch.Tensor) -> int:
        self._file = self._file or tempfile.TemporaryFile(prefix="vmm-")  # noqa: SIM115
        offset = self._file.tell()
        for piece in values.split(_PIECE_BYTES) if len(values) else ():
            data = bytearray(len(piece))
            torch.frombuffer(data, dtype=torch.uint8).copy_(piece)
            self._file.write(data)
        self._file.flush()
        return offset

    def _read(self, values: torch.Tensor, offset: int) -> None:
        assert self._file is not None
        for piece in values.split(_PIECE_BYTES) if len(values) else ():
            data = bytearray(len(piece))
            offset += os.preadv(self._file.fileno(), [data], offset)
            piece.copy_(torch.frombuffer(data, dtype=torch.uint8))


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
