"""Times PyTorch and JAX under `vmm run`, each beside itself without it.

python command.py
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence

from children import VMM, python_program
from timing import print_figure, wall_seconds_of

VMM_RUN = (VMM, "run", "--")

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


def time_ratio(source: str, pairs: int) -> float:
    """Both programs stay alive and take turns, so that the machine's drift is the same for both."""
    with python_program(source, VMM_RUN) as ours, python_program(source) as theirs:
        ratios = [ours("run()") / theirs("run()") for _ in range(pairs + 1)]
    return statistics.median(ratios[1:])


def compare_loops(name: str, source: str, starts: int, pairs: int) -> None:
    """A loop that the CPU limits has a speed of its own in each process, so take several."""
    ratios = [time_ratio(source, pairs) for _ in range(starts)]
    print_figure(f"{name}: time, by that without vmm", statistics.median(ratios), at_most=1.01)
    print("  in each pair of processes:", *(f"{ratio:.3f}" for ratio in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5, help="of the start, and of PyTorch")
    parser.add_argument("--pairs", type=int, default=40, help="of each loop")
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.3"  # Two must fit.
    compare_starts(arguments.repeats)
    compare_loops("a launch-bound PyTorch loop", LAUNCH_LOOP, arguments.repeats, arguments.pairs)
    if importlib.util.find_spec("jax"):
        compare_loops("a JAX training step", JAX_TRAINING, 1, arguments.pairs)


if __name__ == "__main__":
    main()
