"""Times vLLM's sleep mode with the plugin and without, and checks that its tokens stay the same.

pip install vllm==0.24.0
python vllm_sleep.py            # in process: the figures, and each way to sleep and wake
python vllm_sleep.py --server   # `vllm serve` with the plugin, over HTTP
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from children import http_server
from timing import print_figure, require, seconds_of

PROMPT = [1, 5, 9]
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
ENGINE_OPTIONS = {
    "load_format": "dummy",
    "attention_backend": "TRITON_ATTN",
    "max_num_seqs": 4,
    "max_num_batched_tokens": 1024,
    "gpu_memory_utilization": 0.1,  # What must be free at the start.
    "kv_cache_memory_bytes": 22 << 30,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}


def write_config(folder: Path, layers: int) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 32000,
        "max_position_embeddings": 1024,
    }
    (folder / "config.json").write_text(json.dumps(config))


@contextlib.contextmanager
def another_thread_computing() -> Iterator[None]:
    """As a trainer in vLLM's process would, with tensors that must stay awake."""
    has_ended = threading.Event()

    def compute() -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            counts, steps = torch.zeros(1 << 16, dtype=torch.int64, device="cuda"), 0
            while not has_ended.wait(0.001):
                counts, steps = counts + 1, steps + 1
            require(bool((counts == steps).all()) and steps > 0, "the other thread has its data")

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(compute)
        try:
            yield
        finally:
            has_ended.set()
        result.result()


class Engine:
    """vLLM in this process."""

    def __init__(self, folder: str) -> None:
        from vllm import LLM  # After the environment has been set.

        self.llm = LLM(folder, enable_sleep_mode=True, skip_tokenizer_init=True, **ENGINE_OPTIONS)
        self.write_weights(seed=0)

    def write_weights(self, seed: int) -> None:
        def write(model: torch.nn.Module) -> None:
            torch.manual_seed(seed)
            for weight in model.parameters():
                weight.data.normal_(0, 0.02) if weight.dim() > 1 else weight.data.fill_(1)

        self.llm.apply_model(write)

    def generate(self, count: int = 16) -> list[int]:
        from vllm import SamplingParams

        sampling = SamplingParams(
            temperature=0, max_tokens=count, ignore_eos=True, detokenize=False
        )
        (result,) = self.llm.generate([{"prompt_token_ids": PROMPT}], sampling, use_tqdm=False)
        return list(result.outputs[0].token_ids)

    def decode_seconds(self) -> float:
        return seconds_of(lambda: self.generate(64))

    def measure_cycles(self, repeats: int) -> dict[str, Any]:
        tokens, before = self.generate(), psutil.Process().memory_info().rss
        cycles, host_bytes = [], 0
        for _ in range(repeats + 1):
            sleep = seconds_of(lambda: self.llm.sleep(1))
            host_bytes = psutil.Process().memory_info().rss - before
            time.sleep(1)
            cycles.append(sleep + seconds_of(self.llm.wake_up))
            require(self.generate() == tokens, "the tokens are the same after level 1")
        return {"tokens": tokens, "cycles": cycles, "host": host_bytes}

    @another_thread_computing()
    def check_other_ways(self) -> None:
        first = self.generate()
        for level, seed in ((1, 1), (2, 0)):
            self.llm.sleep(level)
            self.llm.wake_up(["weights"])
            self.write_weights(seed)
            self.llm.wake_up(["kv_cache"])
            require((self.generate() == first) == (seed == 0), f"level {level} takes new weights")

        self.llm.sleep(1)
        free = torch.cuda.mem_get_info()[0]
        neighbour = torch.empty(free - (2 << 30), dtype=torch.uint8, device="cuda")
        with contextlib.suppress(torch.OutOfMemoryError):
            self.llm.wake_up()
            require(False, "a wake with no room fails")
        del neighbour
        self.llm.wake_up()
        require(self.generate() == first, "the tokens are the same after a failed wake")


class EngineProcess(ProcessPoolExecutor):
    """An `Engine` in a process of its own."""

    engine: Engine  # Only that process has it.

    def __init__(self, has_plugin: bool) -> None:
        variables = {"VMM_VLLM": str(int(has_plugin)), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.submit(self._set_environment, variables)

    def start(self, folder: str) -> Future[None]:
        return self.submit(self._start, folder)

    def call(self, method: str, *arguments: object) -> Any:
        return self.submit(self._call, method, *arguments).result()

    @staticmethod
    def _set_environment(variables: dict[str, str]) -> None:
        os.environ.update(variables)

    @classmethod
    def _start(cls, folder: str) -> None:
        cls.engine = Engine(folder)

    @classmethod
    def _call(cls, method: str, *arguments: object) -> Any:
        return getattr(cls.engine, method)(*arguments)


def compare(folder: str, repeats: int) -> None:
    """Both engines stay alive and take turns, so that the machine's drift is the same for both."""
    with EngineProcess(has_plugin=True) as plugin, EngineProcess(has_plugin=False) as plain:
        for started in (plugin.start(folder), plain.start(folder)):
            started.result()
        ours, theirs = (each.call("measure_cycles", repeats) for each in (plugin, plain))
        rates = [
            plain.call("decode_seconds") / plugin.call("decode_seconds") for _ in range(4 * repeats)
        ]
        print_figures(ours, theirs, statistics.median(rates))
        plugin.call("check_other_ways")
        print("Level 2, waking by tag and a failed wake gave the right tokens.")


def print_figures(ours: dict[str, Any], theirs: dict[str, Any], rate: float) -> None:
    require(ours["tokens"] == theirs["tokens"], "the tokens are the same with the plugin")
    for name, cycles, target in (("first", slice(1), 12), ("later", slice(1, None), 2.6)):
        own, other = (statistics.median(each["cycles"][cycles]) for each in (ours, theirs))
        print_figure(f"sleep and wake, {name}: ms", own * 1e3)
        print_figure("  with vLLM's allocator: ms", other * 1e3)
        print_figure("  times as fast as vLLM's allocator", other / own, at_least=target)
    print_figure("host memory, by vLLM's", ours["host"] / theirs["host"], at_most=0.62)
    print_figure("decode rate, by vLLM's", rate, at_least=0.99)


def check_server(folder: str) -> None:
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder]
    command += ["--enable-sleep-mode", "--skip-tokenizer-init"]
    for name, value in ENGINE_OPTIONS.items():
        text = value if isinstance(value, str) else json.dumps(value)
        command += [f"--{name.replace('_', '-')}", text]
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 16, "return_token_ids": True}

    with http_server(command, os.environ | {"VMM_VLLM": "1", "VLLM_SERVER_DEV_MODE": "1"}) as post:

        def generate() -> list[int]:
            return post("/v1/completions", body)["choices"][0]["token_ids"]

        tokens = generate()
        for wakes in ([""], ["?tags=weights", "?tags=kv_cache"]):
            post("/sleep?level=1", {})
            for query in wakes:
                post(f"/wake_up{query}", {})
            require(generate() == tokens, "the server's tokens are the same after a sleep")
    print("The server gave the same tokens after each sleep.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=19, help="of 416 MiB each")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--server", action="store_true")
    arguments = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), arguments.layers)
        return check_server(folder) if arguments.server else compare(folder, arguments.repeats)


if __name__ == "__main__":
    main()
