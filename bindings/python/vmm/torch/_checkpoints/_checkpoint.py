"""The tensors of all files of a checkpoint."""

import os
from pathlib import Path

from ..._errors import Damaged
from . import _files
from ._safetensors import Entry, Shard, read_shard


class Checkpoint:
    """Making one reads and checks the headers, and nothing else."""

    def __init__(
        self, path: str | os.PathLike[str], variant: str | None = None, stem: str | None = None
    ) -> None:
        self.path = _files.choose(path, variant, stem)
        self.folder = self.path.parent
        self.is_folder = os.path.isdir(os.path.expanduser(path))
        is_sharded = _files.is_index(self.path)
        self.shards = _shards_of(self.path) if is_sharded else [read_shard(self.path)]
        self.entries: dict[str, Entry] = {
            entry.name: entry for shard in self.shards for entry in shard.entries
        }

    def __str__(self) -> str:
        return repr(str(self.path))

    def check_unchanged(self) -> None:
        for shard in self.shards:
            shard.check_unchanged()


def _shards_of(index: Path) -> list[Shard]:
    """The libraries take only the files from an index. They load every tensor of each, in the
    order of the files' names, so of two tensors with one name the later counts."""
    weight_map = _files.read_weight_map(index)
    shards = {file: read_shard(index.parent / file) for file in sorted(set(weight_map.values()))}
    _check_none_is_left_out(index, set(shards))
    holders: dict[str, list[str]] = {}
    for file, shard in shards.items():
        for entry in shard.entries:
            holders.setdefault(entry.name, []).append(file)
    for name, file in weight_map.items():
        if file not in holders.get(name, ()):
            raise Damaged(f"{str(index)!r} puts {name!r} in {file!r}, which lacks it")
    for name, files in holders.items():
        if len(files) > 1 and weight_map.get(name) != files[-1]:
            raise Damaged(f"{str(index)!r} has {name!r} twice: in {files[0]!r} and {files[-1]!r}")
    return list(shards.values())


def _check_none_is_left_out(index: Path, files: set[str]) -> None:
    def series_of(name: str) -> str:
        return _files.SHARD_NUMBER.sub(r"-of-\1", name)

    series = {series_of(file) for file in files}
    for name in sorted(os.listdir(index.parent)):
        if name not in files and series_of(name) in series:
            raise Damaged(f"{str(index)!r} leaves out the shard {name!r}")
