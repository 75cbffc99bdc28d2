"""The rows for `vmm.torch.stream_weights`.

A streamed model and a resident copy of it take turns, so that the GPU's clocks are alike for both.
"""

import collections
import copy
import functools
import gc
import statistics
import time
from collections.abc import Callable

import psutil
import torch
from timing import GIB, copy_seconds, print_figure, wall_seconds_of

import vmm.torch

from . import models
from .results import TARGET_RATIO, DecodingResult, Results
from .settings import Settings, budget_for
from .stream_profile import print_profile
from .workloads import Decoding, Graphed, Prefill, Workload

LARGE_TARGET_RATIO = 3
MOST_RELATIVE_TIME = 1.05


def prefill(settings: Settings, results: Results) -> None:
    name = f"A Llama's prefill of {settings.tokens} tokens"
    workload = functools.partial(Prefill, tokens=settings.tokens)
    comparison = Comparison(name, models.llama(settings), workload, settings, results)
    for ratio in settings.ratios:
        comparison.measure(ratio, target=MOST_RELATIVE_TIME)


def decoding(settings: Settings, results: Results) -> None:
    name = "A Llama's decoding at batch 1"
    comparison = Comparison(name, models.llama(settings), Decoding, settings, results)
    for mode, seconds in comparison.measure(settings.ratios[0]).items():
        results.vmm_decodings.append(DecodingResult(f"vmm, {mode}", seconds, comparison.host_bytes))
    for ratio in settings.ratios[1:]:
        comparison.measure(ratio)


def short_prefill(settings: Settings, results: Results) -> None:
    """Streaming costs much here: there is too little computation to hide it behind."""
    name = f"A Llama's prefill of {settings.short_tokens} tokens"
    workload = functools.partial(Prefill, tokens=settings.short_tokens)
    comparison = Comparison(name, models.llama(settings), workload, settings, results)
    for ratio in settings.ratios:
        comparison.measure(ratio)


def streamed_experts(settings: Settings, results: Results) -> None:
    """Streaming is the wrong way here: it brings in every expert, of which a token reads few."""
    model = models.mixture_of_experts(settings)
    model.set_experts_implementation("batched_mm")
    name = "Decoding at batch 1 with a mixture of experts"
    Comparison(name, model, Decoding, settings, results).measure(settings.ratios[0])


class Comparison:
    """`model` stays resident, and a copy of it is streamed. A quota enforces the budget."""

    def __init__(
        self,
        name: str,
        model: torch.nn.Module,
        make_workload: Callable[[torch.nn.Module], Workload],
        settings: Settings,
        results: Results,
    ) -> None:
        self.name, self.settings, self.results = name, settings, results
        self.size, self.quota = models.weight_bytes(model), vmm.Quota()
        vmm.torch.arena(quota=self.quota)
        self.resident = make_workload(model)
        self.resident.sample()
        self.resident_graph = Graphed(self.resident)
        self.resident_graph.sample()
        copy_seconds(self.size)  # Its pinned buffer stays, and is not the streamer's.
        self.free_before, self.host_before = _free_device_bytes(), _process_host_bytes()

        start, twin = time.perf_counter(), copy.deepcopy(model)
        self.weights = vmm.torch.stream_weights(twin, budget_for(self.size, settings.ratios[0]))
        print_figure("stream_weights, s", time.perf_counter() - start)
        self.streamed = make_workload(twin)
        self.streamed.sample()
        # The default plan is for decoding. Tuning would time its launches, which a graph saves.
        if settings.tunes_decoding or not isinstance(self.streamed, Decoding):
            self.streamed.restart()
            seconds = wall_seconds_of(lambda: self.weights.tune(self.streamed.step))
            print_figure("tune, s", seconds)
        self.host_bytes = 0

    def measure(self, ratio: float, target: float | None = None) -> dict[str, float]:
        """Returns the streamed model's time for a step, by how it was launched."""
        print(f"{self.name}: {self.size / GIB:.2f} GiB, which is {ratio} times its memory")
        self._plan(budget_for(self.size, ratio))
        times = {"eager": self._time("eager", self.resident, self.streamed, ratio, target)}
        mode, graph = "as one graph", Graphed(self.streamed)
        graph.sample()
        times[mode] = self._time(mode, self.resident_graph, graph, ratio, target)
        return times

    def _plan(self, budget: int) -> None:
        self.quota.set_limit(self.size)
        seconds = wall_seconds_of(lambda: self.weights.set_budget(budget))
        self.quota.set_limit(budget)
        self.streamed.sample()

        plan = self.weights.stats()
        places = collections.Counter(self.weights.places().values())
        growth = _process_host_bytes() - self.host_before
        self.host_bytes = max(vmm.torch.arena().host_bytes(), growth)
        taken = self.free_before - _free_device_bytes()
        print(
            f"  layers: {', '.join(f'{count} {place}' for place, count in places.items())}. "
            f"set_budget took {seconds:.1f} s, and expects {plan.pass_seconds * 1e3:.1f} ms. "
            f"GB/s: link {plan.speeds.link / 1e9:.0f}, unpacking {plan.speeds.unpack / 1e9:.0f}\n"
            f"  GiB: budget {budget / GIB:.2f}, charged {self.quota.used() / GIB:.2f}, "
            f"taken from the driver {taken / GIB:.2f}, host {plan.host_bytes / GIB:.2f}, "
            f"growth of the process {growth / GIB:.2f}, "
            f"copied in a step {plan.copied_bytes / GIB:.2f}"
        )
        if self.quota.used() > budget:
            self.results.fail(f"{self.name}: the weights take more than their budget")

    def _time(
        self, mode: str, resident: Workload, streamed: Workload, ratio: float, target: float | None
    ) -> float:
        # A GPU at its power limit changes its clock in cycles of about a second. Strict turns would
        # give one model the fast part of each, so each runs twice in a row.
        rounds = [
            [each.sample() for each in (resident, streamed, streamed, resident)]
            for _ in range(self.settings.repeats)
        ]
        baseline = statistics.mean(each[i].step_seconds for each in rounds for i in (0, 3))
        seconds = statistics.mean(each[i].step_seconds for each in rounds for i in (1, 2))
        copying = copy_seconds(self.weights.stats().copied_bytes)
        print(
            f"  {mode}, ms: streamed {seconds * 1e3:.1f}, resident {baseline * 1e3:.1f}, "
            f"a plain copy of what a step copies {copying * 1e3:.1f}"
        )
        print_figure(
            "    relative to resident",
            seconds / baseline,
            at_most=target if ratio == TARGET_RATIO else None,
        )
        print_figure(
            "    relative to the longer of resident and that copy",
            seconds / max(baseline, copying),
            at_most=target if ratio == LARGE_TARGET_RATIO else None,
        )
        outputs = [sample.output for samples in rounds for sample in samples]
        self.results.check_bits(f"{self.name}, {mode}, at {ratio}", outputs[1:], outputs[0])
        if self.settings.prints_profiles:
            print_profile("the streamed model", streamed)
        return seconds


def _free_device_bytes() -> int:
    gc.collect()
    vmm.torch.trim()
    return torch.cuda.mem_get_info()[0]


def _process_host_bytes() -> int:
    return psutil.Process().memory_info().rss
