"""Where the tensors of a safetensors checkpoint lie. The safetensors package checks each header."""

import json
import math
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

from .._errors import Damaged, InvalidArgument, Unavailable

_INDEX_SUFFIX = ".index.json"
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
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    size: int


class Shard(NamedTuple):
    path: Path
    version: tuple[int, ...]
    """From before the header was read."""
    entries: list[Entry]

    def check_unchanged(self) -> None:
        if _version_of(self.path) != self.version:
            raise Damaged(f"{str(self.path)!r} was changed while it was being loaded")


def shards_of(checkpoint: str | os.PathLike[str]) -> list[Shard]:
    """Of a file, of the index of a sharded checkpoint, or of a directory that has one of those."""
    path = Path(checkpoint).expanduser()
    if path.is_dir():
        path = _checkpoint_in(path)
    if not path.name.endswith(_INDEX_SUFFIX):
        return [_read_shard(path)]
    shards = []
    for file, names in _read_index(path).items():
        shard = _read_shard(path.parent / file)
        if missing := names.difference(entry.name for entry in shard.entries):
            raise Damaged(f"{str(path)!r} puts {min(missing)!r} in {file!r}, which lacks it")
        shards.append(shard._replace(entries=[e for e in shard.entries if e.name in names]))
    return shards


def _checkpoint_in(directory: Path) -> Path:
    # Archives from macOS have a hidden file beside each real one.
    found = sorted(directory.glob(f"[!.]*.safetensors{_INDEX_SUFFIX}")) or sorted(
        directory.glob("[!.]*.safetensors")
    )
    if len(found) != 1:
        names = ", ".join(path.name for path in found) or "none"
        raise InvalidArgument(f"{str(directory)!r} must have one checkpoint, and has {names}")
    return found[0]


def _read_index(path: Path) -> dict[str, set[str]]:
    """The names of the tensors in each file."""
    _version_of(path)
    names = defaultdict(set)
    try:
        for name, file in json.loads(path.read_bytes())["weight_map"].items():
            names[os.fspath(file)].add(name)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{str(path)!r} is no index with a weight_map: {error!r}") from None
    return names


def _version_of(path: Path) -> tuple[int, ...]:
    if not path.is_file():
        reason = "is not a regular file" if path.exists() else "does not exist"
        raise InvalidArgument(f"{str(path)!r} {reason}")
    status = path.stat()
    return status.st_size, status.st_dev, status.st_ino, status.st_mtime_ns


def _read_shard(path: Path) -> Shard:
    try:
        import safetensors
    except ImportError as error:
        raise Unavailable("load_file needs the safetensors package") from error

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
                entries.append(Entry(name, dtype, shape, end, size))
    except safetensors.SafetensorError as error:
        raise Damaged(f"{str(path)!r} is no sound safetensors file: {error}") from None
    return Shard(path, version, entries[::-1])


def _torch_type(name: str, dtype: str, shape: list[int]) -> tuple[torch.dtype, tuple[int, ...]]:
    if dtype not in _TORCH_DTYPES or (dtype == "F4" and shape[-1] % 2 != 0):
        raise Unavailable(f"PyTorch has no type for {name!r}, which is {dtype} of shape {shape}")
    if dtype == "F4":  # PyTorch counts pairs.
        shape = [*shape[:-1], shape[-1] // 2]
    return getattr(torch, _TORCH_DTYPES[dtype]), tuple(shape)
