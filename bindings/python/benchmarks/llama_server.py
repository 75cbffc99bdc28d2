"""Times `llama-server` under `vmm run`: beside its own sleep, and in turns with a PyTorch job.

pip install gguf
python llama_server.py PATH_OF_LLAMA_SERVER
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator

import gguf
import torch
from children import VMM, http_server, python_program
from timing import print_figure, require, seconds_of, wall_seconds_of
from turns_setting import Card

SERVER, JOB = "vmm-benchmark-server", "vmm-benchmark-job"
LAYER_BYTES = 416 << 20
IDLE_SECONDS = 2

JOB_SOURCE = """
import torch
held = [torch.empty(1 << 25, dtype=torch.bfloat16, device="cuda") for _ in range({count})]
for each in held: each.normal_(0, 0.02)
def checksums(): return torch.stack([each.view(torch.int64).sum() for each in held]).tolist()
expected = checksums()
"""


def link_seconds(size: int) -> float:
    """L: one plain pinned copy of that many bytes to the device."""
    pinned = torch.empty(256 << 20, dtype=torch.uint8, pin_memory=True)
    on_device = pinned.cuda()
    return min(seconds_of(lambda: on_device.copy_(pinned)) for _ in range(5)) * size / pinned.nbytes


def status_of(name: str) -> dict[str, int]:
    rows = json.loads(subprocess.check_output([VMM, "ps", "--json"]))
    return next(row for row in rows if row["name"] == name)


def vmm_run(name: str) -> list[str]:
    return [VMM, "run", "--name", name, "--minimum-stay=0", "--"]


def write_model(path: str, layers: int) -> None:
    """A Llama of Gaussian bf16, whose tokens are bytes."""
    width, wide = 4096, 14336
    words = ["<unk>", "<s>", "</s>", *map("<0x{:02X}>".format, range(256))]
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
    body = {"prompt": [1, 75, 104], "temperature": 0, "ignore_eos": True, "cache_prompt": False}
    body |= {"return_tokens": True, "response_fields": ["tokens"]}
    with http_server([*command, "-ngl", "99", "-lv", "1"]) as post:
        yield lambda count: post("/completion", body | {"n_predict": count})["tokens"]


def compare_sleeps(server: str, model: str, repeats: int) -> None:
    with (
        serving(*vmm_run(SERVER), server, "-m", model) as ours,
        serving(server, "-m", model, "--sleep-idle-seconds", str(IDLE_SECONDS)) as theirs,
    ):
        tokens = theirs(16)
        require(ours(16) == tokens, "the tokens are the same under vmm run")
        rates = [
            wall_seconds_of(lambda: theirs(64)) / wall_seconds_of(lambda: ours(64))
            for _ in range(2 * repeats)
        ]
        size = status_of(SERVER)["resident_bytes"]
        sleeps, our_wakes, their_wakes = [], [], []
        for _ in range(repeats + 1):
            sleeps.append(wall_seconds_of(lambda: subprocess.check_call([VMM, "sleep", SERVER])))
            left = status_of(SERVER)["resident_bytes"]
            time.sleep(IDLE_SECONDS + 1.5)
            our_wakes.append(wall_seconds_of(lambda: ours(1)))
            their_wakes.append(wall_seconds_of(lambda: theirs(1)))
            require(ours(16) == tokens, "the tokens are the same after a sleep")
    our_wake, their_wake = statistics.median(our_wakes), statistics.median(their_wakes)
    link = link_seconds(size)
    print_figure("llama-server: GiB", size / 2**30)
    print_figure("  MiB left by a sleep, besides the context", left / 2**20)
    print_figure("first token after a sleep: ms", our_wake * 1e3)
    print_figure("  after its own sleep: ms", their_wake * 1e3)
    print_figure("  times sooner than after its own sleep", their_wake / our_wake, at_least=20)
    print_figure("first sleep, in L", sleeps[0] / link)
    print_figure("later sleeps, in L", statistics.median(sleeps[1:]) / link, at_most=0.15)
    print_figure("tokens a second, by those without vmm", statistics.median(rates), at_least=0.99)


def measure_hand_overs(server: str, model: str, card_bytes: int, repeats: int) -> None:
    """The server and a job that needs 0.9 of the card work in turn."""
    link_per_byte = link_seconds(1)
    costs: dict[str, list[float]] = {JOB: [], SERVER: []}

    def hand_over(to: str, work: Callable[[], object]) -> int:
        time.sleep(0.3)  # The other program must have been idle for a while.
        overflow = status_of(to)["paused_bytes"]
        costs[to].append(wall_seconds_of(work) / (overflow * link_per_byte))
        return overflow

    with serving(*vmm_run(SERVER), server, "-m", model) as generate:
        tokens = generate(16)
        source = JOB_SOURCE.format(count=round(0.9 * card_bytes) >> 26)  # Tensors of 64 MiB.
        with python_program(source, vmm_run(JOB)) as job:
            job("pass")
            for _ in range(repeats + 1):
                overflow = hand_over(SERVER, lambda: generate(1))
                require(generate(16) == tokens, "the tokens are the same after a hand-over")
                hand_over(JOB, lambda: job("held[0][:8].sum().item()"))
                job("assert checksums() == expected")
    print_figure("overflow: GiB", overflow / 2**30)
    for name, to in (("the server", SERVER), ("the job", JOB)):
        later = statistics.median(costs[to][1:])
        print_figure(f"a hand-over to {name}, in L of the overflow", later, at_most=1.2)
    print_figure("the first one, which pins the job's backup", costs[SERVER][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("server", help="the path of llama-server")
    parser.add_argument("--layers", type=int, default=21, help="of 416 MiB each")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--card", type=float, default=40, help="GiB that a ballast leaves")
    parser.add_argument("--directory", default="/var/tmp", help="needs room for 0.4 of the card")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        write_model(model := f"{directory}/model.gguf", arguments.layers)
        compare_sleeps(arguments.server, model, arguments.repeats)
        card_bytes = min(round(arguments.card * 2**30), torch.cuda.mem_get_info()[0])
        card = Card()
        card.leave_free(card_bytes)
        write_model(model, round(0.4 * card_bytes / LAYER_BYTES))
        measure_hand_overs(arguments.server, model, card_bytes, arguments.repeats)


if __name__ == "__main__":
    main()
