"""Times how long a PyTorch model stalls while another on the same GPU pauses and resumes.

python neighbour.py
"""

import argparse
import functools
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from timing import checksums, print_figure, require, wall_seconds_of

import vmm.torch

CASES: dict[str, vmm.TagOptions] = {
    "backup retained": {"retain": True},
    "backup returned": {},
    "packed": {"retain": True, "pack": True},
}


class Neighbour:
    """Its step is a small copy in, a graph of 128 layers and a small copy out."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.graph = torch.cuda.CUDAGraph()
        self.on_host = torch.zeros(1, 4096, dtype=torch.bfloat16).pin_memory()
        self.input = self.on_host.cuda()
        layers = (torch.nn.Linear(4096, 4096, device="cuda") for _ in range(128))
        self.model = torch.nn.Sequential(*layers).bfloat16().requires_grad_(False)
        self.model(self.input)
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.output = self.model(self.input)
        self.usual_seconds = statistics.median(wall_seconds_of(self.step) for _ in range(100))

    def step(self) -> None:
        with torch.cuda.stream(self.stream):
            self.input.copy_(self.on_host, non_blocking=True)
            self.graph.replay()
            self.on_host.copy_(self.output, non_blocking=True)
            self.stream.synchronize()

    def stall_during(self, work: Callable[[], object]) -> float:
        """The most seconds that a step took longer than usual."""
        has_ended = threading.Event()

        def longest_step() -> float:
            longest = wall_seconds_of(self.step)
            while not has_ended.is_set():
                longest = max(longest, wall_seconds_of(self.step))
            return longest

        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.step).result()  # A thread's first step is slow.
            steps = pool.submit(longest_step)
            try:
                work()
            finally:
                has_ended.set()
        return steps.result() - self.usual_seconds


def measure(neighbour: Neighbour, tag: str, arguments: argparse.Namespace) -> None:
    with vmm.torch.region(tag, **CASES[tag]):
        weights = [
            torch.empty(64 << 20, dtype=torch.bfloat16, device="cuda").normal_(0, 0.02)
            for _ in range(8 * arguments.gib)
        ]
    expected = checksums(weights)
    stalls: dict[Callable[[str], object], list[float]] = {vmm.torch.pause: [], vmm.torch.resume: []}
    for _ in range(arguments.repeats + 1):
        for call, seconds in stalls.items():
            seconds.append(neighbour.stall_during(functools.partial(call, tag)))
            time.sleep(0.5)  # Memory goes back in the background.
        require(checksums(weights) == expected, "the weights come back as they were")
    for name, seconds in zip(("pause", "resume"), stalls.values(), strict=True):
        print_figure(f"{tag}: ms of stall in a later {name}", statistics.median(seconds[1:]) * 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gib", type=int, default=8, help="of the model that pauses")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    neighbour = Neighbour()
    print_figure("the neighbour's usual step: ms", neighbour.usual_seconds * 1e3)
    for tag in CASES:
        measure(neighbour, tag, arguments)


if __name__ == "__main__":
    main()
