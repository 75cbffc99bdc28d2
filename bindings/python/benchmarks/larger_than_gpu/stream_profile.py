"""A summary of what each CUDA stream does during one sample of a workload."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from .workloads import Workload


class Activity(NamedTuple):
    """A kernel or a copy. Times are in milliseconds."""

    start: float
    end: float
    stream: int
    name: str


def print_profile(title: str, workload: Workload) -> None:
    workload.restart()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        workload.run_steps()
        torch.cuda.synchronize()
    activities = [
        Activity(
            each.time_range.start / 1e3,
            each.time_range.end / 1e3,
            each.device_resource_id,
            each.name,
        )
        for each in profiler.events()
        if each.device_type == DeviceType.CUDA
    ]
    print(f"    profile of {title}, in ms for a step:")
    for line in summarise(sorted(activities), workload.steps):
        print(f"      {line}")


def summarise(activities: list[Activity], steps: int) -> Iterable[str]:
    """`activities` are in the order of their starts. The driver picks the streams of a graph."""
    if not activities:
        yield "the profiler recorded nothing"
        return
    start, end = activities[0].start, max(each.end for each in activities)
    for stream in sorted({each.stream for each in activities}):
        own = [each for each in activities if each.stream == stream]
        gaps = _gaps(own, start, end)
        yield (
            f"stream {stream}: busy {(end - start - sum(gaps)) / steps:.2f}, "
            f"idle {sum(gaps) / steps:.2f}. The gap at the start is {gaps[0]:.2f}, "
            f"at the end {gaps[-1]:.2f}, and the longest between {max(gaps[1:-1], default=0):.2f}"
        )
        times, counts = collections.Counter(), collections.Counter(each.name for each in own)
        for each in own:
            times[each.name] += each.end - each.start
        for name, time in times.most_common(2):
            yield f"  {time / steps:8.2f} in {counts[name] / steps:4.0f} of {name[:60]}"


def _gaps(activities: list[Activity], start: float, end: float) -> list[float]:
    """The idle time before each activity, and after the last."""
    gaps, busy_until = [], start
    for each in activities:
        gaps.append(max(each.start - busy_until, 0))
        busy_until = max(busy_until, each.end)
    return [*gaps, end - busy_until]
