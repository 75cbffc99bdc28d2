"""Starts Ollama for turns.py, with a folder of its own and no use of the network."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from children import running_server, unused_port


class Ollama:
    def __init__(self, request: Callable[..., Any], folder: Path) -> None:
        self._request, self._blobs = request, folder / "blobs"

    def add_model(self, name: str, file: Path) -> None:
        """It moves the GGUF file, which saves an upload."""
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while piece := stream.read(1 << 24):
                digest.update(piece)
        self._blobs.mkdir(exist_ok=True)
        file.rename(self._blobs / f"sha256-{digest.hexdigest()}")
        files = {"model.gguf": f"sha256:{digest.hexdigest()}"}
        self._request("/api/create", {"model": name, "files": files, "stream": False})

    def generate(self, model: str) -> None:
        body = {"model": model, "prompt": "Hello", "raw": True, "stream": False, "keep_alive": -1}
        self._request("/api/generate", body | {"options": {"num_predict": 4, "num_ctx": 2048}})

    def part_on_gpu(self) -> float:
        """Of the bytes of the one loaded model."""
        (model,) = self._request("/api/ps")["models"]
        return model["size_vram"] / model["size"]


@contextlib.contextmanager
def running_ollama(command: Sequence[str], folder: Path) -> Iterator[Ollama]:
    port = unused_port()
    environment = os.environ | {
        "HOME": str(folder),  # It writes a key there.
        "OLLAMA_MODELS": str(folder),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }
    with (
        open(folder / f"{port}.log", "w") as log,
        running_server([*command, "serve"], port, "/api/version", environment, log) as request,
    ):
        yield Ollama(request, folder)
