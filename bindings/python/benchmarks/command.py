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
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from children import VMM, python_program
from timing import print_figure, require, wall_seconds_of

VMM_RUN = (VMM, "run", "--")
LAUNCHERS = {"plain": (), "vmm": VMM_RUN, "--limit": (VMM, "run", "--limit=4g", "--")}
NEIGHBOURS = 40
KIB, MIB = 1 << 10, 1 << 20

START = "import torch; torch.ones(1, device='cuda').item()"
COUNT_LAUNCHES = f"""
{START}
import ctypes
print(ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "launches_ended").value)
"""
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


def compare_loops(
    name: str, source: str, launchers: Mapping[str, Sequence[str]], processes: int, rounds: int
) -> None:
    """A loop that the CPU limits has a speed of its own in each process, so this starts several
    for each launcher. All stay alive and take turns, so that the machine's drift is the same for
    them."""
    launchers = {"plain": (), **launchers}
    with contextlib.ExitStack() as stack:
        programs = [
            stack.enter_context(python_program(source, launcher))
            for launcher in [*launchers.values()] * processes
        ]
        _, *times = [[program("run()") for program in programs] for _ in range(rounds + 1)]
    medians = [statistics.median(each) for each in zip(*times, strict=True)]
    by_launcher = {who: medians[i :: len(launchers)] for i, who in enumerate(launchers)}
    for who, each in by_launcher.items():
        if who != "plain":
            ratio = statistics.mean(each) / statistics.mean(by_launcher["plain"])
            print_figure(f"{name}, {who}: relative time", ratio, at_most=1.01)
        print(f"  ms in each process, {who}:", *(f"{time * 1e3:.1f}" for time in sorted(each)))


@contextlib.contextmanager
def bare_interposer() -> Iterator[Sequence[str]]:
    """Yields a launcher that puts only bare_interposer.c between a program and the driver."""
    driver = subprocess.check_output([*VMM_RUN, "printenv", "VMM_RUN_DRIVER"], text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        # The interposer has the driver's soname, so it must depend on the driver by its path.
        # Linking with an empty library whose soname is that path does so.
        link = ["cc", "-O2", "-D_GNU_SOURCE", "-shared", "-fPIC", "-Wl,--no-as-needed", "-o"]
        empty, library = Path(folder, "empty.so"), Path(folder, "libcuda.so.1")
        subprocess.run([*link, empty, f"-Wl,-soname,{driver}", "-xc", os.devnull], check=True)
        source = Path(__file__).with_name("bare_interposer.c")
        subprocess.run([*link, library, "-Wl,-soname,libcuda.so.1", source, empty], check=True)
        launcher = ("env", f"LD_PRELOAD={library}")
        launches = subprocess.check_output([*launcher, sys.executable, "-c", COUNT_LAUNCHES])
        require(int(launches) > 0, "PyTorch's launches pass the bare interposer")
        yield launcher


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
    parser.add_argument("--processes", type=int, default=10, help="of PyTorch, for each launcher")
    parser.add_argument("--rounds", type=int, default=11, help="of each loop")
    parser.add_argument("--only", choices=["allocations", "frameworks"])
    arguments = parser.parse_args()
    if arguments.only != "frameworks":
        time_allocations()
    if arguments.only == "allocations":
        return
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.3"  # Two must fit.
    compare_starts(arguments.repeats)
    with bare_interposer() as bare:
        launchers = {"vmm": VMM_RUN, "a bare interposer": bare}
        compare_loops(
            "a launch-bound loop", LAUNCH_LOOP, launchers, arguments.processes, arguments.rounds
        )
    if importlib.util.find_spec("jax"):
        compare_loops("a JAX training step", JAX_TRAINING, {"vmm": VMM_RUN}, 1, arguments.rounds)


if __name__ == "__main__":
    main()
