"""Where the tensors of a safetensors file lie. The safetensors package checks the header."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from ..._errors import Damaged, InvalidArgument, Unavailable

PIECE_ELEMENTS = 4 << 20
_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = {
    b"PK\3\4": "a zip archive, such as torch.save writes",
    b"\x80\2\x8a\n": "a pickle, such as torch.save writes",
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file",
}
_TORCH_DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}


class Entry(NamedTuple):
    """One tensor in a file."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    path: Path
    offset: int
    size: int

    def placeholder(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def read(self) -> torch.Tensor:
        return self._read_elements(0, math.prod(self.shape)).view(self.shape)

    def pieces(self) -> Iterator[torch.Tensor]:
        """The elements in order, a few megabytes at a time. Equal shapes give equal pieces."""
        count = math.prod(self.shape)
        for first in range(0, count, PIECE_ELEMENTS):
            yield self._read_elements(first, min(PIECE_ELEMENTS, count - first))

    def _read_elements(self, first: int, count: int) -> torch.Tensor:
        if count == 0:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        # The file is not mapped, since a mapped file that is cut short kills the process.
        data = bytearray(count * self.dtype.itemsize)
        with self.path.open("rb") as file:
            file.seek(self.offset + first * self.dtype.itemsize)
            if file.readinto(data) != len(data):
                raise _changed(self.path)
        return torch.frombuffer(data, dtype=torch.uint8).view(self.dtype)


class Shard(NamedTuple):
    """One file."""

    path: Path
    version: tuple[int, ...]
    """From before the header was read."""
    entries: list[Entry]
    metadata: dict[str, str]

    def check_unchanged(self) -> None:
        if not self.path.is_file() or _version_of(self.path) != self.version:
            raise _changed(self.path)


def read_shard(path: Path) -> Shard:
    try:
        import safetensors
    except ImportError as error:
        raise Unavailable("loading a checkpoint needs the safetensors package") from error

    start = read_start(path, len(_LFS_POINTER))
    version = _version_of(path)
    entries = []
    try:
        with safetensors.safe_open(path, "pt") as file:
            # The package has checked that the tensors fill the end of the file, with no gaps.
            end = version[0]
            for name in reversed(file.offset_keys()):
                header = file.get_slice(name)
                dtype, shape = _torch_type(name, header.get_dtype(), header.get_shape())
                size = math.prod(shape) * dtype.itemsize
                end -= size
                entries.append(Entry(name, dtype, shape, path, end, size))
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        for signature, description in _OTHER_FORMATS.items():
            if start.startswith(signature):
                raise InvalidArgument(
                    f"{str(path)!r} is {description}, and only safetensors files can be loaded. "
                    "Load it with its own library, and then adopt the model"
                ) from None
        raise Damaged(f"{str(path)!r} is no sound safetensors file: {error}") from None
    return Shard(path, version, entries[::-1], metadata)


def read_start(path: Path, size: int = -1) -> bytes:
    """The first bytes of a file, or all. If there is no real file, the error says why."""
    if path.is_symlink() and not path.exists():
        raise InvalidArgument(
            f"{str(path)!r} is a link to {str(path.readlink())!r}, which does not exist. "
            "Download the file again, or copy the folder with the files that its links point to"
        )
    if not path.is_file():
        reason = "is not a regular file" if path.exists() else "does not exist"
        raise InvalidArgument(f"{str(path)!r} {reason}")
    with path.open("rb") as file:
        start = file.read(size)
    if start.startswith(_LFS_POINTER):
        raise Damaged(f"{str(path)!r} is only a Git LFS pointer. `git lfs pull` fetches the file")
    return start


def _version_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_dev, status.st_ino, status.st_mtime_ns


def _changed(path: Path) -> Damaged:
    return Damaged(f"{str(path)!r} was changed while it was being loaded")


def _torch_type(name: str, dtype: str, shape: list[int]) -> tuple[torch.dtype, tuple[int, ...]]:
    if dtype not in _TORCH_DTYPES or (dtype == "F4" and shape[-1] % 2 != 0):
        raise Unavailable(f"PyTorch has no type for {name!r}, which is {dtype} of shape {shape}")
    if dtype == "F4":  # PyTorch counts pairs.
        shape = [*shape[:-1], shape[-1] // 2]
    return getattr(torch, _TORCH_DTYPES[dtype]), tuple(shape)
