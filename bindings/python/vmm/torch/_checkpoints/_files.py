"""Which file or index a path means, by the rules of transformers and diffusers."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ..._errors import Damaged, InvalidArgument
from ._safetensors import read_start

TRANSFORMERS_STEM = "model"
DIFFUSERS_STEM = "diffusion_pytorch_model"
SHARD_NUMBER = re.compile(r"-\d+-of-(\d+)")

_STEMS = (TRANSFORMERS_STEM, DIFFUSERS_STEM)
_SAFETENSORS = re.compile(r".+\.safetensors(|(\.[^.]+)?\.index(\.[^.]+)?\.json)")
_OTHER_WEIGHTS = re.compile(r".+\.(bin|pt|pth|ckpt|gguf|h5|msgpack|onnx)")
_PICKLED_MODEL = re.compile(r"(diffusion_)?pytorch_model.*\.bin")


def choose(path: str | os.PathLike[str], variant: str | None, stem: str | None) -> Path:
    """A safetensors file or an index. `stem` decides if a folder has both libraries' names."""
    if not os.fspath(path):
        raise InvalidArgument('the path of the checkpoint is empty. The current folder is "."')
    chosen = Path(os.path.expanduser(os.fsdecode(path)))
    if chosen.is_dir():
        return _Folder(_snapshot_in(chosen)).choose(variant, stem)
    if not os.path.lexists(chosen) and re.fullmatch(r"[\w.-]+/[\w.-]+", str(chosen)):
        raise InvalidArgument(
            f"{str(chosen)!r} does not exist. If it is the name of a model on a hub, "
            "give the folder that huggingface_hub.snapshot_download returns for it"
        )
    if variant is not None and f".{variant}." not in SHARD_NUMBER.sub("", chosen.name):
        raise InvalidArgument(
            f"{str(chosen)!r} is neither a folder nor a file of the variant {variant!r}"
        )
    return chosen


def is_index(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def read_json(path: Path) -> dict[str, Any]:
    text = read_start(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{str(path)!r} is not valid JSON: {error}") from None
    return value if isinstance(value, dict) else {}


def read_weight_map(index: Path) -> dict[str, str]:
    """The file of each tensor."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(each, str) for each in files.values()):
        raise Damaged(f"{str(index)!r} is no index with a weight_map")
    if not files:
        raise Damaged(f"{str(index)!r} has an empty weight_map")
    return files


def config_in(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    return read_json(path) if path.is_file() else {}


def _snapshot_in(folder: Path) -> Path:
    """A repository in a hub's cache stands for its main revision. Other folders are themselves."""
    snapshots, main = folder / "snapshots", folder / "refs/main"
    if not snapshots.is_dir() or not folder.resolve().name.startswith("models--"):
        return folder
    revisions = sorted(each.name for each in snapshots.iterdir() if each.is_dir())
    wanted = [main.read_text().strip()] if main.is_file() else revisions
    if len(wanted) != 1 or wanted[0] not in revisions:
        raise InvalidArgument(
            f"{str(folder)!r} has no snapshot of the main revision. Give one of the folders in "
            f"its snapshots/, which has {', '.join(revisions) or 'none'}"
        )
    return snapshots / wanted[0]


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        # Archives from macOS have a hidden file beside each real one.
        self._names = sorted(name for name in os.listdir(path) if not name.startswith("."))

    def choose(self, variant: str | None, stem: str | None) -> Path:
        if isinstance(named := config_in(self._path).get("transformers_weights"), str):
            return self._path / named
        found = {each: name for each in _STEMS if (name := self._with_stem(each, variant))}
        if stem in found:
            return self._path / found[stem]
        if len(found) > 1:
            raise self._several(list(found.values()))
        return self._path / (found.popitem()[1] if found else self._with_any_name(variant))

    def _with_stem(self, stem: str, variant: str | None) -> str | None:
        infix = "" if variant is None else f".{variant}"
        whole = self._find(f"{stem}{infix}.safetensors")
        index = (
            self._find(f"{stem}.safetensors.index{infix}.json")
            or self._find(f"{stem}.safetensors{infix}.index.json")
            or self._find(f"{stem}{infix}.safetensors.index.json")
        )
        # transformers prefers the whole file, and diffusers the index. Both leave the index behind
        # when they save a whole file in place of shards.
        if whole and index and stem == DIFFUSERS_STEM:
            shards = read_weight_map(self._path / index).values()
            return index if any(os.path.lexists(self._path / each) for each in shards) else whole
        return whole or index

    def _with_any_name(self, variant: str | None) -> str:
        """The only checkpoint, unless there is a sign that it is not the model."""
        if self._find("model_index.json"):
            parts = [name for name in self._names if (self._path / name / "config.json").exists()]
            raise self._error(f"is a pipeline. Give the folder of one model: {', '.join(parts)}")
        files = self._matching(_SAFETENSORS)
        others = self._matching(_PICKLED_MODEL if files else _OTHER_WEIGHTS)
        variants = {name: _variant_of(name) for name in files}
        usual = [name for name in files if name.lower().split(".")[0] in _STEMS]
        candidates = [name for name in usual or files if variants[name] == variant]
        if not usual and variant is None:
            candidates = files  # In other names a dot need not start a variant.
        if others and (not candidates or variant is None):
            raise self._error(
                f"has its weights in {others[0]}, and only safetensors files can be loaded. "
                "Load it with its own library, and then adopt the model" + _choices(usual)
            )
        if files and not candidates:
            wanted = "without a variant" if variant is None else f"of the variant {variant!r}"
            raise self._error(f"has no checkpoint {wanted}{_choices(files)}")
        if not candidates:
            raise self._error("must have a safetensors checkpoint, and has none")
        return self._only_one(candidates)

    def _only_one(self, names: list[str]) -> str:
        indexes = [name for name in names if is_index(Path(name))]
        listed = {file for each in indexes for file in read_weight_map(self._path / each).values()}
        names = [name for name in names if name not in listed]
        for name in names:
            if not indexes and (number := SHARD_NUMBER.search(name)) and int(number[1]) > 1:
                raise self._error(f"has {name}, one shard of {int(number[1])}, and no index")
        if len(names) != 1:
            raise self._several(names)
        return names[0]

    def _find(self, name: str) -> str | None:
        alike = [each for each in self._names if each.lower() == name.lower()]
        if name not in alike and len(alike) > 1:
            raise self._several(alike)
        return name if name in alike else next(iter(alike), None)

    def _matching(self, pattern: re.Pattern[str]) -> list[str]:
        return [name for name in self._names if pattern.fullmatch(name.lower())]

    def _several(self, names: list[str]) -> InvalidArgument:
        return self._error(f"has several checkpoints. Give the path of one: {', '.join(names)}")

    def _error(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{str(self._path)!r} {problem}")


def _variant_of(name: str) -> str | None:
    parts = SHARD_NUMBER.sub("", name).split(".")[1:]
    rest = [part for part in parts if part.lower() not in ("safetensors", "index", "json")]
    return rest[-1] if rest else None


def _choices(names: list[str]) -> str:
    choices = sorted({f"variant={_variant_of(name)!r}" for name in names})
    return f". It has safetensors files for {' and '.join(choices)}" if choices else ""
