"""Times allocations, PyTorch and JAX under `vmm run`, each beside itself without it.

python command.py [--only allocations]
"""

import argparse
import contextlib
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from children import VMM, python_program
from timing import print_figure, require, wall_seconds_of

VMM_RUN = (VMM, "run", "--")
LAUNCHERS = {"plain": (), "vmm": VMM_RUN, "--limit": (VMM, "run", "--limit=4g", "--")}
NEIGHBOURS = 40
KIB, MIB = 1 << 10, 1 << 20

START = "import torch; torch.ones(1, device='cuda').item()"
LAUNCH_LOOP = """
import os, torch
x = torch.zeros(8, device="cuda")
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # Both programs get the same core.
def run():
    for _ in range(10_000): x.add_(1)
    torch.cuda.synchronize()
"""
JAX_TRAINING = """
import jax, jax.numpy as jnp
weights = [jax.random.normal(jax.random.key(i), (2048, 2048)) / 45 for i in range(8)]
def loss(weights, x):
    for w in weights: x = jnp.tanh(x @ w)
    return (x * x).mean()
step = jax.jit(lambda ws, x: [w - 0.01 * g for w, g in zip(ws, jax.grad(loss)(ws, x))])
def run(ws=weights, x=jnp.ones((1024, 2048))):
    for _ in range(50): ws = step(ws, x)
    jax.block_until_ready(ws)
"""


def compare_starts(repeats: int) -> None:
    def start(launcher: Sequence[str]) -> float:
        command = [*launcher, sys.executable, "-c", START]
        return wall_seconds_of(lambda: subprocess.run(command, check=True))

    added = [start(VMM_RUN) - start(()) for _ in range(repeats)]
    print_figure("seconds added to a start", statistics.median(added), at_most=0.2)


def compare_loops(name: str, source: str, pairs: int, rounds: int) -> None:
    """A loop that the CPU limits has a speed of its own in each process, so this starts several
    pairs. All stay alive and take turns, so that the machine's drift is the same for them."""
    with contextlib.ExitStack() as stack:
        launchers = [VMM_RUN, ()] * pairs
        programs = [stack.enter_context(python_program(source, each)) for each in launchers]
        _, *times = [[program("run()") for program in programs] for _ in range(rounds + 1)]
    medians = [statistics.median(each) for each in zip(*times, strict=True)]
    ours, theirs = medians[::2], medians[1::2]
    ratio = statistics.mean(ours) / statistics.mean(theirs)
    print_figure(f"{name}: time, by that without vmm", ratio, at_most=1.01)
    for who, each in (("with vmm", ours), ("without", theirs)):
        print(f"  ms in each process {who}:", *(f"{seconds * 1e3:.1f}" for seconds in sorted(each)))


@contextlib.contextmanager
def allocation_loops(
    program: Path, launchers: Sequence[Sequence[str]]
) -> Iterator[list[subprocess.Popen]]:
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        loops = [
            stack.enter_context(subprocess.Popen([*launcher, program], **pipes))
            for launcher in launchers
        ]
        require(all(loop.stdout.readline() for loop in loops), "the programs have started")
        yield loops
        for loop in loops:  # So that they end at the same time.
            loop.stdin.close()


def ask(loop: subprocess.Popen, kind: str, size: int) -> float:
    loop.stdin.write(f"{kind} {size}\n".encode())
    return float(loop.stdout.readline())


def compare_pairs(name: str, loops: list[subprocess.Popen], kind: str, size: int) -> None:
    rounds = [[ask(loop, kind, size) for loop in loops] for _ in range(9)]
    times = (f"{statistics.median(each):.2f}" for each in zip(*rounds, strict=True))
    print(f"{name}: microseconds", *map(" ".join, zip(LAUNCHERS, times, strict=True)), sep=", ")
    for index, launcher in list(enumerate(LAUNCHERS))[1:]:
        ratio = statistics.median(each[index] / each[0] for each in rounds)
        target = 1.0 if kind == "ordered" else 1.3
        print_figure(f"  {launcher}: time, relative to the driver's", ratio, at_most=target)


def compare_allocations(program: Path, neighbours: int) -> None:
    print(f"An allocation and its free, beside {neighbours} other programs under vmm")
    with (
        allocation_loops(program, [VMM_RUN] * neighbours),
        allocation_loops(program, list(LAUNCHERS.values())) as loops,
    ):
        compare_pairs("cudaMalloc of 4 KiB", loops, "plain", 4 * KIB)
        compare_pairs("cudaMalloc of 8 MiB", loops, "plain", 8 * MIB)
        compare_pairs("cudaMallocAsync of 1 MiB", loops, "ordered", MIB)
        # Now a small allocation fits in memory that the allocator already has.
        for loop in loops:
            for size in [MIB] * 32 + [512]:
                ask(loop, "keep", size)
        compare_pairs("cudaMalloc of 4 KiB, with 32 MiB of small ones", loops, "plain", 4 * KIB)
        for loop in loops:
            ask(loop, "keep", 4 * MIB)
        compare_pairs("cudaMalloc of 8 MiB, with another buffer", loops, "plain", 8 * MIB)


def time_allocations() -> None:
    """The loop is compiled, since Python's own time for a call would hide the difference."""
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "loop"), Path(__file__).with_name("allocation_loop.cpp")
        subprocess.run(["nvcc", "-O2", "--no-device-link", source, "-o", program], check=True)
        for neighbours in (0, NEIGHBOURS):
            compare_allocations(program, neighbours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3, help="of the start")
    parser.add_argument("--pairs", type=int, default=10, help="of PyTorch processes")
    parser.add_argument("--rounds", type=int, default=11, help="of each loop")
    parser.add_argument("--only", choices=["allocations", "frameworks"])
    arguments = parser.parse_args()
    if arguments.only != "frameworks":
        time_allocations()
    if arguments.only == "allocations":
        return
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.3"  # Two must fit.
    compare_starts(arguments.repeats)
    compare_loops("a launch-bound PyTorch loop", LAUNCH_LOOP, arguments.pairs, arguments.rounds)
    if importlib.util.find_spec("jax"):
        compare_loops("a JAX training step", JAX_TRAINING, 1, arguments.rounds)


if __name__ == "__main__":
    main()
