"""Times SGLang's release and resume with the drop-in, and with the published torch-memory-saver.

pip install sglang==0.5.16   # and then the drop-in
pip install --no-deps --target /tmp/published torch-memory-saver
python sglang_sleep.py /tmp/published
"""

import argparse
import contextlib
import multiprocessing
import multiprocessing.util
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from children import unused_port
from llama import llama_config
from timing import print_figure, require, wall_seconds_of

PROMPT = [1, 5, 9]
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1",
}
ENGINE_OPTIONS = {
    "load_format": "dummy",  # Nothing is compressed, so the values do not affect the times.
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "enable_memory_saver": True,
    "enable_weights_cpu_backup": True,
    "attention_backend": "triton",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_prefill_cuda_graph": True,
    "cuda_graph_bs_decode": [1],
    "max_running_requests": 1,
    "context_length": 1024,
    "mem_fraction_static": 0.9,  # Never reached: the next option limits the KV cache.
    "max_total_tokens": 32768,
    "random_seed": 1,
    "host": "127.0.0.1",
}


class Cycle(NamedTuple):
    """In seconds."""

    release: float
    resume: float
    next_request: float


class EngineProcess(ProcessPoolExecutor):
    """An engine in a process of its own. It uses the drop-in, unless `published` is given."""

    engine: Any  # Only that process has it.

    def __init__(self, folder: str, published: Path | None, retains: bool) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.start = self.submit(self._start, folder, published, retains)

    def generate(self) -> list[int]:
        return self.submit(self._generate).result()

    def time_cycle(self, expected: list[int]) -> Cycle:
        return self.submit(self._time_cycle, expected).result()

    @classmethod
    def _start(cls, folder: str, published: Path | None, retains: bool) -> None:
        os.environ.update(ENVIRONMENT, TMS_RETAIN_CPU_BACKUP=str(int(retains)))
        if published is not None:
            sys.path.insert(0, str(published))
        from sglang.srt.entrypoints.engine import Engine

        import torch_memory_saver

        is_drop_in = "on vmm" in (torch_memory_saver.__doc__ or "")
        require(
            is_drop_in == (published is None), f"{torch_memory_saver.__file__} is the right one"
        )
        ports = {"port": unused_port(), "nccl_port": unused_port()}
        cls.engine = Engine(model_path=folder, **ports, **ENGINE_OPTIONS)
        multiprocessing.util.Finalize(None, cls.engine.shutdown, exitpriority=0)

    @classmethod
    def _generate(cls) -> list[int]:
        sampling = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}
        return cls.engine.generate(input_ids=PROMPT, sampling_params=sampling)["output_ids"]

    @classmethod
    def _time_cycle(cls, expected: list[int]) -> Cycle:
        time.sleep(1)  # Until this engine is idle, and the other has freed its backup.
        release = wall_seconds_of(cls.engine.release_memory_occupation)
        time.sleep(1)
        resume = wall_seconds_of(cls.engine.resume_memory_occupation)
        tokens: list[int] = []
        next_request = wall_seconds_of(lambda: tokens.extend(cls._generate()))
        require(tokens == expected, "the tokens are the same after a resume")
        return Cycle(release, resume, next_request)


def compare(ours: EngineProcess, theirs: EngineProcess, retains: bool, repeats: int) -> None:
    """The engines take turns, so that the machine's drift is the same for both."""
    expected = theirs.generate()
    require(ours.generate() == expected and any(expected), "both give the same tokens")
    first, *later = [
        (ours.time_cycle(expected), theirs.time_cycle(expected)) for _ in range(repeats + 1)
    ]
    own, other = (median_of(cycles) for cycles in zip(*later, strict=True))
    print("Both retaining their backups" if retains else "Both at their defaults")
    for name, (mine, original), target in (
        ("first", first, None),
        ("later", (own, other), 1.0 if retains else None),
    ):
        for who, cycle in (("drop-in", mine), ("original", original)):
            figures = ", ".join(f"{step} {s * 1e3:.0f}" for step, s in cycle._asdict().items())
            print(f"  {name} cycle with the {who}, ms: {figures}")
        speedup = (original.release + original.resume) / (mine.release + mine.resume)
        print_figure("    release and resume, times as fast", speedup, at_least=target)
    print_figure(
        "    the next request, relative to the original's",
        own.next_request / other.next_request,
        at_most=None if retains else 1.1,
    )


def median_of(cycles: tuple[Cycle, ...]) -> Cycle:
    return Cycle(*map(statistics.median, zip(*cycles, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("published", type=Path, help="where the published wheel is installed")
    parser.add_argument("--layers", type=int, default=19, help="of 416 MiB each")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        llama_config(4096, arguments.layers).save_pretrained(folder)
        pairs = {
            retains: [
                stack.enter_context(EngineProcess(folder, published, retains))
                for published in (None, arguments.published.resolve())
            ]
            for retains in (False, True)
        }
        for pair in pairs.values():
            for process in pair:
                process.start.result()
        for retains, (ours, theirs) in pairs.items():
            compare(ours, theirs, retains, arguments.repeats)


if __name__ == "__main__":
    main()
