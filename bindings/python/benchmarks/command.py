"""Times programs under `vmm run`, each beside itself without it.

pip install gguf
python command.py                       # PyTorch and JAX
python command.py --llama-server PATH
"""

import argparse
import contextlib
import importlib.util
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from timing import print_figure, seconds_of

import vmm

VMM = str(Path(vmm.__file__).with_name("bin") / "vmm")
NAME = "vmm-benchmark"
LAYER_BYTES = 416 << 20

START = "import torch; torch.ones(1, device='cuda').item(); print(0)"
LAUNCH_LOOP = """
import time, torch
x = torch.zeros(8, device="cuda")
def run():
    start = time.perf_counter()
    for _ in range(100_000): x.add_(1)
    torch.cuda.synchronize()
    return time.perf_counter() - start
print(min(run() for _ in range(5)))
"""
JAX_TRAINING = """
import time, jax, jax.numpy as jnp
weights = [jax.random.normal(jax.random.key(i), (2048, 2048)) / 45 for i in range(8)]
def loss(weights, x):
    for w in weights: x = jnp.tanh(x @ w)
    return (x * x).mean()
step = jax.jit(lambda ws, x: [w - 0.01 * g for w, g in zip(ws, jax.grad(loss)(ws, x))])
def run(ws=weights, x=jnp.ones((1024, 2048))):
    start = time.perf_counter()
    for _ in range(200): ws = step(ws, x)
    jax.block_until_ready(ws)
    return time.perf_counter() - start
print(min(run() for _ in range(5)))
"""
JOB = """
import sys, time, torch
held = [torch.empty(1 << 25, dtype=torch.bfloat16, device="cuda") for _ in range(int(sys.argv[1]))]
for each in held: each.normal_(0, 0.02)
for line in sys.stdin:
    start = time.perf_counter()
    held[0][:8].sum().item()
    print(time.perf_counter() - start, flush=True)
"""


def link_seconds(size: int) -> float:
    """L: one plain pinned copy of that many bytes to the device."""
    pinned = torch.empty(256 << 20, dtype=torch.uint8, pin_memory=True)
    on_device = pinned.cuda()
    return min(seconds_of(lambda: on_device.copy_(pinned)) for _ in range(5)) * size / pinned.nbytes


def status_of(name: str) -> dict[str, int]:
    rows = json.loads(subprocess.check_output([VMM, "ps", "--json"]))
    return next(row for row in rows if row["name"] == name)


def time_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare_python_programs(repeats: int) -> None:
    def run(program: str, is_under_vmm: bool) -> tuple[float, float]:
        command = [*([VMM, "run", "--"] if is_under_vmm else []), sys.executable, "-c", program]
        start = time.perf_counter()
        printed = float(subprocess.check_output(command))
        return time.perf_counter() - start, printed

    added = [run(START, True)[0] - run(START, False)[0] for _ in range(repeats)]
    print_figure("seconds added to a start", statistics.median(added), at_most=0.2)
    for name, program in (("torch", LAUNCH_LOOP), ("jax", JAX_TRAINING)):
        if importlib.util.find_spec(name):
            ratio = run(program, True)[1] / run(program, False)[1]
            print_figure(f"{name}: time, by that without vmm", ratio, at_most=1.01)


def write_model(path: str, layers: int) -> None:
    """A Llama of Gaussian bf16, whose tokens are bytes."""
    import gguf

    width, wide, words = (
        4096,
        14336,
        ["<unk>", "<s>", "</s>", *map("<0x{:02X}>".format, range(256))],
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(wide)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(words)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 256)

    matrices = {"token_embd": (len(words), width)}
    norms = ["output_norm"]
    for block in (f"blk.{layer}" for layer in range(layers)):
        norms += [f"{block}.attn_norm", f"{block}.ffn_norm"]
        matrices |= {f"{block}.attn_{name}": (width, width) for name in ("q", "output")}
        matrices |= {f"{block}.attn_{name}": (1024, width) for name in "kv"}
        matrices |= {f"{block}.ffn_{name}": (wide, width) for name in ("gate", "up")}
        matrices[f"{block}.ffn_down"] = (width, wide)
    values = torch.empty(wide * width + len(matrices), dtype=torch.bfloat16).normal_(0, 0.02)
    for offset, (name, (rows, columns)) in enumerate(matrices.items()):
        data = values[offset : offset + rows * columns].view(torch.uint8).view(rows, -1).numpy()
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType.BF16)
    for name in norms:
        writer.add_tensor(f"{name}.weight", torch.ones(width).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def serving(*command: str) -> Iterator[Callable[[int], list[int]]]:
    """Yields a function that generates so many tokens."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def generate(count: int) -> list[int]:
        body = {"prompt": [1, 75, 104], "n_predict": count, "temperature": 0, "ignore_eos": True}
        body |= {"cache_prompt": False, "return_tokens": True, "response_fields": ["tokens"]}
        url = f"http://127.0.0.1:{port}/completion"
        with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
            return json.load(response)["tokens"]

    with subprocess.Popen([*command, "--port", str(port), "-ngl", "99", "-lv", "1"]) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.1)
            yield generate
        finally:
            server.terminate()


def measure_hand_over(server: str, model: str, repeats: int) -> None:
    """A server that needs 0.4 of the card and a job that needs 0.9 work in turn."""
    card = torch.cuda.mem_get_info()[1]
    write_model(model, round(0.4 * card / LAYER_BYTES))
    tensors = round(0.9 * card) >> 26  # Of 64 MiB.
    command = [VMM, "run", "--minimum-stay=0", sys.executable, "-c", JOB, str(tensors)]
    ratios = []
    with (
        serving(VMM, "run", "--name", NAME, "--minimum-stay=0", server, "-m", model) as generate,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as job,
    ):
        for _ in range(repeats + 1):
            job.stdin.write(b"\n")
            job.stdout.readline()
            time.sleep(0.3)
            overflow = status_of(NAME)["paused_bytes"]
            ratios.append(time_of(lambda: generate(1)) / overflow)
            time.sleep(0.3)
    ratio = statistics.median(ratios[1:]) / link_seconds(1)
    print_figure("overflow: GiB", overflow / 2**30)
    print_figure("a hand-over, in L of the overflow", ratio, at_most=1.2)


def compare_llama(server: str, model: str, repeats: int) -> None:
    def decode_seconds(generate: Callable[[int], list[int]]) -> float:
        return statistics.median(time_of(lambda: generate(256)) for _ in range(repeats))

    with serving(server, "-m", model, "--sleep-idle-seconds", "1") as generate:
        tokens, their_decode, theirs = generate(16), decode_seconds(generate), []
        for _ in range(repeats):
            time.sleep(3)
            theirs.append(time_of(lambda: generate(1)))

    with serving(VMM, "run", "--name", NAME, "--minimum-stay=0", server, "-m", model) as generate:
        generate(16)
        our_decode, sleeps, ours = decode_seconds(generate), [], []
        size = status_of(NAME)["resident_bytes"]
        for _ in range(repeats + 1):
            sleeps.append(time_of(lambda: subprocess.run([VMM, "sleep", NAME], check=True)))
            time.sleep(1)
            ours.append(time_of(lambda: generate(1)))
            if generate(16) != tokens:
                raise RuntimeError("the tokens differ after a sleep")
        first_token = statistics.median(ours)
        print_figure("llama-server: GiB", size / 2**30)
        print_figure("first token after a sleep: ms", first_token * 1e3)
        print_figure("  after its own sleep: ms", statistics.median(theirs) * 1e3)
        sooner = statistics.median(theirs) / first_token
        print_figure("  times sooner than after its own sleep", sooner, at_least=20)
        later_sleep = statistics.median(sleeps[1:]) / link_seconds(size)
        print_figure("later sleeps, in L", later_sleep, at_most=0.15)
        print_figure(
            "tokens a second, by those without vmm", their_decode / our_decode, at_least=0.99
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--llama-server", help="times this, in place of PyTorch and JAX")
    parser.add_argument("--layers", type=int, default=21, help="of 416 MiB each")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--directory", default="/var/tmp")
    arguments = parser.parse_args()
    if not arguments.llama_server:
        return compare_python_programs(arguments.repeats)
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        write_model(model := f"{directory}/model.gguf", arguments.layers)
        compare_llama(arguments.llama_server, model, arguments.repeats)
        return measure_hand_over(arguments.llama_server, model, arguments.repeats)


if __name__ == "__main__":
    main()
