"""Times vLLM's sleep mode with the plugin and without, and checks that its tokens stay the same.

pip install vllm==0.24.0
python vllm_sleep.py            # in process: the figures, and each way to sleep and wake
python vllm_sleep.py --server   # `vllm serve` with the plugin, over HTTP
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import psutil
import torch
from timing import print_figure, seconds_of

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


def require(condition: bool, what: str) -> None:
    if not condition:
        raise RuntimeError(f"not so: {what}")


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

    def measure(self, repeats: int) -> dict[str, Any]:
        tokens, before = self.generate(), psutil.Process().memory_info().rss
        cycles, host_bytes = [], 0
        for _ in range(repeats + 1):
            sleep = seconds_of(lambda: self.llm.sleep(1))
            host_bytes = psutil.Process().memory_info().rss - before
            time.sleep(1)
            cycles.append(sleep + seconds_of(self.llm.wake_up))
            require(self.generate() == tokens, "the tokens are the same after level 1")
        decode = statistics.median(seconds_of(lambda: self.generate(256)) for _ in range(repeats))
        return {"tokens": tokens, "cycles": cycles, "host": host_bytes, "rate": 256 / decode}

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


def run_engine(folder: str, repeats: int) -> None:
    engine = Engine(folder)
    figures = engine.measure(repeats)
    if os.environ["VMM_VLLM"] == "1":
        engine.check_other_ways()
    Path(folder, "figures.json").write_text(json.dumps(figures))


def compare(folder: str, repeats: int) -> None:
    def figures_with(plugin: str) -> dict[str, Any]:
        variables = {"VMM_VLLM": plugin, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        command = [sys.executable, __file__, "--engine", folder, "--repeats", str(repeats)]
        subprocess.run(command, env=os.environ | variables, check=True)
        return json.loads(Path(folder, "figures.json").read_text())

    ours, theirs = figures_with("1"), figures_with("0")
    require(ours["tokens"] == theirs["tokens"], "the tokens are the same with the plugin")
    for name, cycles, target in (("first", slice(1), 10), ("later", slice(1, None), 2.5)):
        own, other = (statistics.median(each["cycles"][cycles]) for each in (ours, theirs))
        print_figure(f"sleep and wake, {name}: ms", own * 1e3)
        print_figure("  with vLLM's allocator: ms", other * 1e3)
        print_figure("  times as fast as vLLM's allocator", other / own, at_least=target)
    print_figure("host memory, by vLLM's", ours["host"] / theirs["host"], at_most=0.62)
    print_figure("decode rate, by vLLM's", ours["rate"] / theirs["rate"], at_least=0.99)


def check_server(folder: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def request(path: str, body: object = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        url = f"http://127.0.0.1:{port}{path}"
        with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as response:
            return response.read()

    def generate() -> list[int]:
        body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 16, "return_token_ids": True}
        return json.loads(request("/v1/completions", body))["choices"][0]["token_ids"]

    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder]
    command += [
        "--enable-sleep-mode",
        "--skip-tokenizer-init",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    for name, value in ENGINE_OPTIONS.items():
        text = value if isinstance(value, str) else json.dumps(value)
        command += [f"--{name.replace('_', '-')}", text]
    variables = {"VMM_VLLM": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with subprocess.Popen(command, env=os.environ | variables) as server:
        try:
            while True:
                require(server.poll() is None, "the server starts")
                with contextlib.suppress(urllib.error.URLError, ConnectionError):
                    request("/health")
                    break
                time.sleep(0.5)
            tokens = generate()
            for wakes in ([""], ["?tags=weights", "?tags=kv_cache"]):
                request("/sleep?level=1", {})
                for query in wakes:
                    request(f"/wake_up{query}", {})
                require(generate() == tokens, "the server's tokens are the same after a sleep")
            print("The server gave the same tokens after each sleep.")
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=19, help="of 416 MiB each")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--server", action="store_true")
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    if arguments.engine:
        return run_engine(arguments.engine, arguments.repeats)
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), arguments.layers)
        return check_server(folder) if arguments.server else compare(folder, arguments.repeats)


if __name__ == "__main__":
    main()
