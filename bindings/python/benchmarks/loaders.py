"""Times `vmm.torch.load_file` beside other loaders, on one safetensors file in the page cache.

pip install safetensors fastsafetensors instanttensor runai-model-streamer
python loaders.py
"""

import argparse
import functools
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from unittest import mock

import fastsafetensors
import instanttensor
import runai_model_streamer
import safetensors.torch
import torch
from timing import seconds_of

import vmm.torch

Tensors = dict[str, torch.Tensor]

TAG = "weights"
LLAMA_3_8B_LAYER = {
    "input_norm": (4096,),
    "q": (4096, 4096),
    "k": (1024, 4096),
    "v": (1024, 4096),
    "o": (4096, 4096),
    "post_attention_norm": (4096,),
    "gate": (14336, 4096),
    "up": (14336, 4096),
    "down": (4096, 14336),
}


def by_vmm(path: str) -> Tensors:
    return vmm.torch.load_file(path, TAG)


def by_safetensors(path: str, backend: str) -> Tensors:
    return safetensors.torch.load_file(path, device="cuda:0", backend=backend)


def by_fastsafetensors(path: str, block_mib: int, buffer_mib: int) -> Tensors:
    loader = fastsafetensors.SafeTensorsFileLoader(
        None, "cuda:0", bbuf_size_kb=buffer_mib << 10, max_threads=16, nogds=True
    )
    loader.add_filenames({0: [path]})
    buffers = loader.copy_files_to_device(max_copy_block_size=block_mib << 20)
    tensors = {name: buffers.get_tensor(name) for name in loader.get_keys()}
    buffers.close()
    loader.close()
    return tensors


def by_instanttensor(path: str, backend: str, **settings: int) -> Tensors:
    chosen = instanttensor.Backend[backend]
    with instanttensor.safe_open(path, "pt", device=0, backend=chosen, **settings) as file:
        return dict(file.tensors())


def by_runai(path: str, strategy: str, concurrency: int) -> Tensors:
    settings = {
        "RUNAI_STREAMER_FS_STRATEGY": strategy,
        "RUNAI_STREAMER_CONCURRENCY": str(concurrency),
    }
    with mock.patch.dict(os.environ, settings), runai_model_streamer.SafetensorsStreamer() as files:
        files.stream_file(path, device="cuda:0")
        return dict(files.get_tensors())


# Each loader's settings to try. All of them read through the page cache.
LOADERS: dict[Callable[..., Tensors], list[dict[str, object]]] = {
    by_vmm: [{}],
    by_safetensors: [{"backend": "mmap"}, {"backend": "pread"}],
    by_fastsafetensors: [
        {"block_mib": block, "buffer_mib": buffer} for block in (64, 512) for buffer in (32, 128)
    ],
    by_instanttensor: [
        {"backend": "URING_BUFFERED"},
        {"backend": "MMAP"},
        {"backend": "MMAP", "concurrency": 14, "chunk_size": 2 << 20},
        {"backend": "MMAP", "concurrency": 14, "chunk_size": 8 << 20},
    ],
    by_runai: [
        {"strategy": "sync_buffered", "concurrency": 8},
        {"strategy": "sync_buffered", "concurrency": 16},
        {"strategy": "io_uring_buffered,sync_buffered", "concurrency": 16},
    ],
}


class Checkpoint:
    """A file, the tensors that it must give, and a plain copy to compare times with."""

    def __init__(self, path: str, layers: int) -> None:
        self.path = path
        self.expected = {
            f"layers.{layer}.{name}": torch.empty(shape, dtype=torch.bfloat16, device="cuda")
            for layer in range(layers)
            for name, shape in LLAMA_3_8B_LAYER.items()
        }
        for tensor in self.expected.values():
            tensor.normal_(0, 0.02)
        safetensors.torch.save_file(self.expected, path)
        self.size = sum(tensor.nbytes for tensor in self.expected.values())
        self.on_device = torch.randint(256, (1 << 30,), dtype=torch.uint8, device="cuda")
        self.pinned = self.on_device.cpu().pin_memory()

    def time_in_l(self, work: Callable[[], object]) -> float:
        time.sleep(0.05)  # The driver is still clearing memory that was freed.
        copy = seconds_of(lambda: self.on_device.copy_(self.pinned))
        return seconds_of(work) / (copy * self.size / self.pinned.nbytes)

    def check(self, tensors: Tensors) -> None:
        for name, expected in self.expected.items():
            if not torch.equal(tensors[name], expected):
                raise RuntimeError(f"{name} came back wrong")

    def time_load(self, load: Callable[[str], Tensors]) -> float:
        """Nothing is cached on the device beforehand, so the time includes getting the memory."""
        gc.collect()
        vmm.torch.trim()
        tensors: Tensors = {}
        ratio = self.time_in_l(lambda: tensors.update(load(self.path)))
        self.check(tensors)
        return ratio

    def time_resume(self, tensors: Tensors) -> float:
        vmm.torch.pause(TAG)
        ratio = self.time_in_l(lambda: vmm.torch.resume(TAG))
        self.check(tensors)
        return ratio


def print_row(name: str, ratios: list[float]) -> None:
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"{statistics.median(ratios):6.2f} L {spread:17} {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=20, help="of 416 MiB each")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--directory", default="/var/tmp")
    arguments = parser.parse_args()
    os.environ["FASTSAFETENSORS_ODIRECT"] = "0"
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        checkpoint = Checkpoint(f"{directory}/model.safetensors", arguments.layers)
        for loader, candidates in LOADERS.items():
            tried = {}
            for settings in candidates:
                load = functools.partial(loader, **settings)
                try:
                    tried[load] = checkpoint.time_load(load)
                    print(f"    tried {loader.__name__} {settings}: {tried[load]:.2f} L")
                except Exception as error:  # The system may lack what a setting needs.
                    print(f"    tried {loader.__name__} {settings}: {error!r}")
            best = min(tried, key=tried.__getitem__)
            ratios = [checkpoint.time_load(best) for _ in range(arguments.repeats)]
            print_row(f"load {loader.__name__} {best.keywords}", ratios)
        tensors = by_vmm(checkpoint.path)
        print_row("resume", [checkpoint.time_resume(tensors) for _ in range(arguments.repeats)])


if __name__ == "__main__":
    main()
