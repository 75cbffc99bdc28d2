"""What the benchmarks of PyTorch programs have in common."""

import statistics
import time
from collections.abc import Callable

import torch

GIB = 1 << 30


def wall_seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def seconds_of(work: Callable[[], object]) -> float:
    """With all that it has queued on the device."""
    torch.cuda.synchronize()
    return wall_seconds_of(lambda: (work(), torch.cuda.synchronize()))


def copy_seconds(size: int) -> float:
    """L: one pinned copy of that many bytes to the device. Above 1 GiB it is extrapolated."""
    source = torch.ones(min(size, GIB), dtype=torch.uint8, pin_memory=True)
    target = source.cuda()
    times = [seconds_of(lambda: target.copy_(source, non_blocking=True)) for _ in range(5)]
    return statistics.median(times) * max(size / GIB, 1)


def checksums(tensors: list[torch.Tensor]) -> list[int]:
    """A sum of a narrower type would make a copy, which would count in the peak memory."""
    return [tensor.detach().view(torch.int64).sum().item() for tensor in tensors]


def require(condition: bool, what: str) -> None:
    if not condition:
        raise RuntimeError(f"not so: {what}")


def print_figure(
    name: str, value: float, *, at_least: float | None = None, at_most: float | None = None
) -> None:
    verdict = ""
    if at_least is not None:
        verdict = f"at least {at_least}: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        verdict = f"at most {at_most}: {'met' if value <= at_most else 'MISSED'}"
    print(f"{name:58}{value:10.3f}  {verdict}", flush=True)
