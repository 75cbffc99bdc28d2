"""Times unchanged programs under `vmm run` that together need 1.3 times the card.

pip install gguf jax[cuda13]
python turns.py --llama-server PATH --ollama PATH [--rows two cache chat ollama four]

A ballast outside vmm shrinks the GPU to --card, beside the contexts that exist by then. The
programs start ahead of their rows, and all runs without vmm come first, while the driver compiles
the servers' kernels. docs/turns_benchmark.md has the method.
"""

import argparse
import bisect
import concurrent.futures
import contextlib
import math
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from children import http_server
from timing import print_figure, require, wall_seconds_of
from turns_hand_overs import print_hand_overs
from turns_ollama import running_ollama
from turns_setting import Card, Program, Programs

NEED = 1.3  # Of all programs together, in cards.
GIB = 1 << 30


class Benchmark(contextlib.ExitStack):
    """What the rows share."""

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.options = options
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=options.directory)))
        self.card = Card()
        self.preparations: list[concurrent.futures.Future[Any]] = []
        self._background = concurrent.futures.ThreadPoolExecutor()

    def prepare(
        self, work: Callable[..., Any], *arguments: object
    ) -> concurrent.futures.Future[Any]:
        """In the background. It may take GPU memory, so no row is measured until it has ended."""
        self.preparations.append(self._background.submit(work, *arguments))
        return self.preparations[-1]

    def write_model(self, name: str, size: float) -> Path:
        import llama_server  # Only two rows need the gguf package.

        path = self.folder / f"{name}.gguf"
        llama_server.write_model(str(path), max(1, round(size / llama_server.LAYER_BYTES)))
        return path

    def build(self, trainer: Program, size: float) -> int:
        total = [self.card.device_bytes] if trainer.framework == "jax" else []
        return trainer("build", round(size), *total)


class Row(NamedTuple):
    """Each of the functions `start_...` starts a row's programs, and returns one of these."""

    measure: Callable[[], None]
    run_alone: Callable[[], None] = lambda: None


def largest_lead(runs: Sequence[list[float]]) -> float:
    """The most by which one run was ever ahead of another, as a part of the whole run."""

    def lead_at(moment: float) -> float:
        done = [bisect.bisect_right(ends, moment) / len(ends) for ends in runs]
        return max(done) - min(done)

    return max(lead_at(moment) for ends in runs for moment in ends)


def start_trainers(
    bench: Benchmark,
    programs: Programs,
    frameworks: Sequence[str],
    seconds: float,
    slowdown: float,
    lead: float | None,
) -> Row:
    """`slowdown` and `lead` are the targets. Trainers of one framework share one run alone."""
    references = {framework: programs.start(None, framework) for framework in set(frameworks)}
    trainers = [programs.start(f"{each}-{i}", each) for i, each in enumerate(frameworks)]
    card = bench.options.card
    size = NEED * card / len(trainers)

    seconds_alone, losses_alone = {}, {}

    def run_alone() -> None:
        for framework, reference in references.items():
            start = time.monotonic()
            bench.build(reference, size)
            losses_alone[framework] = reference("train", None, seconds)["losses"]
            seconds_alone[framework] = time.monotonic() - start
            reference.end()

    def measure() -> None:
        for framework, losses in losses_alone.items():
            print_figure(f"  steps of {framework} alone", len(losses))
        bench.card.leave_free(card)
        start = time.monotonic()
        # One after another, so that no time on the CPU is hidden behind another's work.
        needed = sum(bench.build(trainer, size) for trainer in trainers)
        for trainer in trainers:
            trainer.send("train", len(losses_alone[trainer.framework]), None)
        runs = [trainer.answer() for trainer in trainers]
        ratio = (time.monotonic() - start) / sum(map(seconds_alone.get, frameworks))

        same = [
            len(set(enumerate(run["losses"])) & set(enumerate(losses_alone[framework])))
            / len(run["losses"])
            for run, framework in zip(runs, frameworks, strict=True)
        ]
        distinct = [len(set(losses)) / len(losses) for losses in losses_alone.values()]
        print_figure("  what they need together, in cards", needed / card)
        print_figure("  time to finish all, relative to their times alone", ratio, at_most=slowdown)
        print_figure("  part of the losses that are as alone", min(same), at_least=1)
        print_figure("  part of the losses that are distinct", min(distinct), at_least=0.5)
        ahead = largest_lead([run["ends"] for run in runs])
        print_figure("  largest lead, as a part of all steps", ahead, at_most=lead)
        print_hand_overs(programs.events())

    return Row(measure, run_alone)


def start_two(bench: Benchmark, programs: Programs) -> Row:
    return start_trainers(bench, programs, ["torch"] * 2, bench.options.two_seconds, 1.10, 0.10)


def start_four(bench: Benchmark, programs: Programs) -> Row:
    frameworks = ["torch"] * 3 + ["jax"]
    return start_trainers(bench, programs, frameworks, bench.options.four_seconds, 1.15, None)


def start_cache(bench: Benchmark, programs: Programs) -> Row:
    trainer, other = programs.start("trainer"), programs.start("other")
    card = bench.options.card

    def measure() -> None:
        bench.card.leave_free(card)
        left = card - bench.build(trainer, 0.5 * card)
        trainer.send("train", None, None)
        time.sleep(0.5)
        seconds = other("allocate_beside_cache", round(0.8 * left), round(0.9 * left))
        print_figure("  an allocation that fits once the cache is empty: s", seconds, at_most=1)
        sleeps = sum(event["event"] == "sleep" for event in programs.events())
        print_figure("  sleeps that it caused", sleeps, at_most=0)

    return Row(measure)


def ask_chat(post: Callable[..., Any]) -> tuple[float, int, list[int]]:
    """Returns the wait for the first token, how much of the prompt was not cached, and a reply."""
    body = {"prompt": [1, *(3 + i % 256 for i in range(511))], "cache_prompt": True, "id_slot": 0}
    body |= {"temperature": 0, "ignore_eos": True, "return_tokens": True}
    body |= {"response_fields": ["tokens", "timings"]}
    start = time.monotonic()
    first = post("/completion", body | {"n_predict": 1})
    wait = time.monotonic() - start
    return (
        wait,
        first["timings"]["prompt_n"],
        post("/completion", body | {"n_predict": 16})["tokens"],
    )


def start_chat(bench: Benchmark, programs: Programs) -> Row:
    options, card = bench.options, bench.options.chat_card
    reference, trainer = programs.start(None), programs.start("trainer")
    server = [options.llama_server, "-ngl", "99", "-lv", "1", "-np", "1", "-c", "2048", "-m"]

    def compile_kernels() -> None:
        """The driver may have to compile them. The server stays, or its end would free memory."""
        command = [*server, str(bench.write_model("small", 0))]
        post = bench.enter_context(http_server(command))
        for _ in range(2):
            ask_chat(post)

    compiled = bench.prepare(compile_kernels)
    model = bench.prepare(bench.write_model, "chat", (NEED - 0.9) * card)

    ends_alone: list[float] = []

    def run_alone() -> None:
        bench.build(reference, 0.9 * card)
        ends_alone.extend(reference("train", None, options.interval / 3)["ends"])
        reference.end()

    def measure() -> None:
        compiled.result()
        command = [*programs.vmm_run("chat"), *server, str(model.result())]
        speed_alone = (len(ends_alone) - 1) / (ends_alone[-1] - ends_alone[0])
        bench.card.leave_free(card)
        post = programs.enter_context(http_server(command))
        ask_chat(post)
        wait_alone, not_cached, tokens = ask_chat(post)
        require(not_cached < 16, "the server caches its prompt")
        needed = bench.build(trainer, 0.9 * card) + model.result().stat().st_size
        pauses = [options.interval] * options.intervals + [1.0] * options.further_requests
        trainer.send("train", None, 2 + sum(pauses))
        first = due = time.monotonic() + 2
        answers = []
        for pause in pauses:
            time.sleep(max(0, due - time.monotonic()))
            asked_at, due = time.monotonic(), due + pause
            answers.append(ask_chat(post))
        ends = trainer.answer()["ends"]
        require(asked_at < ends[-1], "the trainer was still busy at the last request")

        waits = sorted(wait for wait, _, _ in answers)
        window = options.interval * options.intervals
        speed = sum(first <= end < first + window for end in ends) / window
        same = sum(answer[1:] == (not_cached, tokens) for answer in answers) / len(answers)
        print_figure("  what they need together, in cards", needed / card)
        print_figure("  wait for the first token, alone: s", wait_alone)
        print_figure("  beside the trainer, median: s", statistics.median(waits))
        p99 = waits[math.ceil(0.99 * len(waits)) - 1]
        print_figure(f"  p99 of {len(waits)} requests: s", p99, at_most=1)
        print_figure("  part with the prompt cached and the same tokens", same, at_least=1)
        name = f"  the trainer's speed with a request every {options.interval:g} s"
        print_figure(name, speed / speed_alone, at_least=0.85)
        print_hand_overs(programs.events())

    return Row(measure, run_alone)


def start_ollama(bench: Benchmark, programs: Programs) -> Row:
    ollama, card = bench.options.ollama, bench.options.card
    idle = programs.start("idle")

    def add_models_and_compile_kernels() -> None:
        server = bench.enter_context(running_ollama([ollama], bench.folder))
        server.add_model("small", bench.write_model("ollama-small", 0))
        server.generate("small")
        server.add_model("large", bench.write_model("ollama-large", (NEED - 0.9) * card))

    prepared = bench.prepare(add_models_and_compile_kernels)

    def measure() -> None:
        prepared.result()
        bench.card.leave_free(card)
        print_figure("  the idle program has, in cards", bench.build(idle, 0.9 * card) / card)
        with running_ollama([*programs.vmm_run("ollama"), ollama], bench.folder) as server:
            seconds = wall_seconds_of(lambda: server.generate("large"))
            print_figure("  part of the model on the GPU", server.part_on_gpu(), at_least=1)
            print_figure("  loading it and answering: s", seconds)

    return Row(measure)


ROWS = {
    "two": ("two busy PyTorch trainers", start_two),
    "cache": ("a program that must empty its cache, beside a busy trainer", start_cache),
    "chat": ("llama-server beside a busy trainer", start_chat),
    "ollama": ("Ollama loads beside an idle program", start_ollama),
    "four": ("four busy trainers, one of them JAX", start_four),
}


def parse_options() -> argparse.Namespace:
    def gib(text: str) -> int:
        return round(float(text) * GIB)

    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="in the order given")
    add("--llama-server", help="its path, for the row chat")
    add("--ollama", help="its path, for the row ollama")
    add("--card", type=gib, default="16", help="GiB that the ballast leaves")
    add("--chat-card", type=gib, default="40", help="the same, for the row chat")
    add("--width", type=int, default=4096, help="of the trainers' layers")
    add("--two-seconds", type=float, default=15, help="of training alone, in the row two")
    add("--four-seconds", type=float, default=6, help="the same, in the row four")
    add("--interval", type=float, default=10, help="seconds between requests")
    add("--intervals", type=int, default=3, help="over which the trainer's speed is taken")
    add("--further-requests", type=int, default=12, help="after those, one each second")
    add("--row-timeout", type=int, default=120, help="seconds after which a row has failed")
    add("--directory", default="/var/tmp", help="needs room for 0.4 of both cards")
    add("--logs", type=Path, help="a folder in which to keep each row's log of events")
    options = parser.parse_args()
    for row, path in (("chat", options.llama_server), ("ollama", options.ollama)):
        if row in options.rows and not path:
            parser.error(f"the row {row} needs the path of its server")
    return options


def attempt(work: Callable[[], None], timeout: int) -> bool:
    """A row that fails does not keep the others from running."""

    def give_up(*_: object) -> None:
        raise RuntimeError(f"the row has not ended in {timeout} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(timeout)
    try:
        work()
    except Exception:
        traceback.print_exc()
        return False
    finally:
        signal.alarm(0)
    return True


def main() -> int:
    options, start = parse_options(), time.monotonic()
    with Benchmark(options) as bench:
        rows = []
        for name in options.rows:
            log = (options.logs or bench.folder).absolute() / f"{name}.jsonl"
            programs = bench.enter_context(Programs(options.width, log))
            title, start_row = ROWS[name]
            rows.append((title, programs, start_row(bench, programs)))
        for _, programs, _ in rows:
            programs.wait_until_ready()
        results = [attempt(row.run_alone, options.row_timeout) for _, _, row in rows]
        concurrent.futures.wait(bench.preparations, options.row_timeout)
        for i, (title, programs, row) in enumerate(rows):
            print(f"{title} (begun at {time.monotonic() - start:.0f} s)", flush=True)
            with programs:
                results[i] = results[i] and attempt(row.measure, options.row_timeout)
                print(programs.table(), flush=True)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
