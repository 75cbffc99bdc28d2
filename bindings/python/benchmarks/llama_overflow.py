"""Times `llama-server` under `vmm run --overflow`, with a context that makes it 1.3 times its card.

pip install gguf
python llama_overflow.py PATH_OF_LLAMA_SERVER

A ballast shrinks the GPU to --card. The other server has a context that would fit such a card, and
runs without vmm, outside the card. The two take requests in turn.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from children import VMM
from llama_server import LAYER_BYTES, serving, status_of, write_model
from timing import print_figure, require, wall_seconds_of
from turns_setting import Card

SERVER = "vmm-benchmark-overflow"
CACHE_BYTES_PER_TOKEN_AND_LAYER = 2 * 1024 * 2  # A key and a value, of 1,024 fp16 numbers each.
TOKENS = 128
QUIET_SECONDS = 3


def context_for(total_bytes: float, layers: int) -> list[str]:
    """The option for a context with which the weights and the KV cache take that much."""
    tokens = (total_bytes / layers - LAYER_BYTES) / CACHE_BYTES_PER_TOKEN_AND_LAYER
    require(tokens >= 1024, "the model leaves room on the card for a context")
    return ["--ctx-size", str((int(tokens) // 256 + 1) * 256)]


def moves_in(log: Path) -> list[dict[str, float]]:
    events = map(json.loads, log.read_text().splitlines())
    return [event for event in events if event["event"] == "move"]


def work_until_nothing_moves(work: Callable[[], object], log: Path) -> float:
    """Returns the seconds until the last move."""
    start = last_move = time.perf_counter()
    count = len(moves_in(log))
    while time.perf_counter() < last_move + QUIET_SECONDS:
        require(time.perf_counter() < start + 60, "the moves end within a minute")
        work()
        if len(moves := moves_in(log)) > count:
            count, last_move = len(moves), time.perf_counter()
    return last_move - start


def measure(server: list[str], layers: int, card_bytes: int, log: Path, repeats: int) -> None:
    overflowing = [VMM, "run", f"--name={SERVER}", f"--overflow={card_bytes // 2}", f"--log={log}"]
    card = Card()
    with serving(*server, *context_for(0.8 * card_bytes, layers)) as fitting:
        tokens = fitting(TOKENS)
        card.leave_free(card_bytes)
        context = context_for(1.3 * card_bytes, layers)
        with serving(*overflowing, "--", *server, *context) as ours:

            def our_request() -> None:
                require(ours(TOKENS) == tokens, "the tokens are the same with an overflow")

            def speed() -> float:
                return wall_seconds_of(lambda: fitting(TOKENS)) / wall_seconds_of(our_request)

            first = speed()
            settling = work_until_nothing_moves(our_request, log)
            later = statistics.median(speed() for _ in range(repeats))
            status = status_of(SERVER)
    moves = moves_in(log)
    size = status["resident_bytes"] + status["offloaded_bytes"]
    print_figure("llama-server: its memory, in cards", size / card_bytes, at_least=1.3)
    print_figure("  GiB offloaded", status["offloaded_bytes"] / 2**30)
    print_figure("  GiB moved to the GPU", sum(move["to_device_bytes"] for move in moves) / 2**30)
    print_figure("  seconds stopped for moves", sum(move["seconds"] for move in moves))
    print_figure("  seconds from its first answer to the last move", settling)
    print_figure("first request: speed, relative to a context that fits", first)
    print_figure("later requests: the same", later, at_least=0.95)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("server", help="the path of llama-server")
    parser.add_argument("--card", type=float, default=24, help="GiB that the ballast leaves")
    parser.add_argument("--layers", type=int, default=21, help="of 416 MiB each")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--directory", default="/var/tmp", help="needs room for the model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        write_model(model := f"{directory}/model.gguf", options.layers)
        server, log = [options.server, "-m", model], Path(directory, "events")
        measure(server, options.layers, int(options.card * 2**30), log, options.repeats)


if __name__ == "__main__":
    main()
