"""Times adopted models: a trainer's offload beside `.to("cpu")`, and a prefill during a wake.

pip install transformers
python adopted.py
"""

import argparse
import gc
import statistics
from collections.abc import Callable

import torch
from llama import make_llama
from timing import GIB, checksums, print_figure, require, seconds_of

import vmm.torch

MIB = 1 << 20


def packing() -> vmm.TagOptions:
    has_kernels = vmm.torch.arena().device.has_kernels
    return {"retain": True, "detect_changes": has_kernels, "pack": has_kernels}


class Trainer:
    """Its gradients are alive between steps, so an offload has to move them too."""

    def __init__(self, hidden: int, layers: int) -> None:
        gc.collect()
        vmm.torch.trim()
        torch.cuda.reset_peak_memory_stats()
        self.model = make_llama(hidden, layers, torch.float32)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.pinned: list[torch.Tensor] = []
        self.reports: list[vmm.Report] = []

    def step(self) -> None:
        tokens = torch.randint(32000, (2, 512), device="cuda")
        self.optimizer.zero_grad()
        self.model(tokens, labels=tokens, use_cache=False).loss.backward()
        self.optimizer.step()

    def tensors(self) -> list[torch.Tensor]:
        parameters = list(self.model.parameters())
        moments = [
            self.optimizer.state[p][key] for p in parameters for key in ("exp_avg", "exp_avg_sq")
        ]
        return [*parameters, *(p.grad for p in parameters), *moments]

    def offload_and_reload_by_copies(self) -> None:
        tensors = self.tensors()
        self.pinned = self.pinned or [
            torch.empty_like(tensor, device="cpu", pin_memory=True) for tensor in tensors
        ]
        for tensor, pinned in zip(tensors, self.pinned, strict=True):
            tensor.data = pinned.copy_(tensor.data, non_blocking=True)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        for tensor in tensors:
            tensor.data = tensor.data.to("cuda", non_blocking=True)

    def offload_and_reload_by_vmm(self) -> None:
        self.reports = [vmm.torch.pause("trainer"), vmm.torch.resume("trainer")]

    def time_cycles(self, count: int, by_vmm: bool) -> list[float]:
        cycle = self.offload_and_reload_by_vmm if by_vmm else self.offload_and_reload_by_copies
        times = []
        for _ in range(count):
            self.step()
            before = checksums(self.tensors())
            times.append(seconds_of(cycle))
            require(checksums(self.tensors()) == before, "the trainer comes back as it was")
        return times


def time_bare_cycles(size: int, packed_size: int, count: int) -> list[float]:
    """The least that a later cycle can take: plain copies of as many bytes as the packed backup
    has, with memory that is already pinned, and one free and one allocation between them."""
    pinned = torch.empty(min(packed_size, GIB), dtype=torch.uint8, pin_memory=True)
    state = torch.empty(size, dtype=torch.uint8, device="cuda")
    parts = [(start, min(GIB, packed_size - start)) for start in range(0, packed_size, GIB)]

    def cycle() -> None:
        nonlocal state
        for start, length in parts:
            pinned[:length].copy_(state[start : start + length], non_blocking=True)
        torch.cuda.synchronize()
        del state
        torch.cuda.empty_cache()
        state = torch.empty(size, dtype=torch.uint8, device="cuda")
        for start, length in parts:
            state[start : start + length].copy_(pinned[:length], non_blocking=True)

    return [seconds_of(cycle) for _ in range(count)]


def measure_trainer(arguments: argparse.Namespace) -> None:
    size = arguments.hidden // 2, max(arguments.layers // 2, 1)
    plain = Trainer(*size)
    for _ in range(2):
        plain.step()
    plain_peak = torch.cuda.max_memory_reserved()
    theirs = plain.time_cycles(arguments.repeats + 1, by_vmm=False)
    del plain

    trainer = Trainer(*size)
    vmm.torch.adopt([trainer.model, trainer.optimizer], "trainer", **packing())
    trainer.step()
    ours = trainer.time_cycles(arguments.repeats + 1, by_vmm=True)
    peak = torch.cuda.max_memory_reserved()
    state_bytes = sum(tensor.nbytes for tensor in trainer.tensors())
    print_figure("trainer: GiB", state_bytes / GIB)
    vmm.torch.pause("trainer")
    left = torch.cuda.memory_allocated() - vmm.torch.stats().tensor_bytes
    workspaces = sum(row.size for row in vmm.torch.audit().rows if row.kind == "cuBLAS workspaces")
    print_figure("MiB of tensors left by a pause", (left - workspaces) / MIB, at_most=64)
    print_figure("MiB of cuBLAS's workspaces, which stay too", workspaces / MIB)
    print_figure("peak memory, by that without vmm", peak / plain_peak, at_most=1.03)
    print_figure("first offload and reload: ms", ours[0] * 1e3)
    print_figure("  by pinned copies: ms", theirs[0] * 1e3)
    print_figure("  times as fast as pinned copies", theirs[0] / ours[0], at_least=8)
    later, their_later = statistics.median(ours[1:]), statistics.median(theirs[1:])
    print_figure("later ones: ms", later * 1e3)
    print_figure("  by pinned copies: ms", their_later * 1e3)
    print_figure("  times as fast as pinned copies", their_later / later, at_least=1.15)
    for name, report in zip(("pause", "resume"), trainer.reports, strict=True):
        print_figure(f"  the arena's last {name}: ms", report.total_seconds * 1e3)
        print_figure("    of which pinning: ms", report.pin_seconds * 1e3)
    packed_bytes = trainer.reports[1].loaded_bytes
    bare = statistics.median(time_bare_cycles(state_bytes, packed_bytes, arguments.repeats))
    print_figure("  packed size, relative to the trainer's", packed_bytes / state_bytes)
    print_figure("  bare copies of that size: ms", bare * 1e3)
    print_figure("    times as fast as pinned copies", their_later / bare)


@torch.no_grad()
def measure_prefill(arguments: argparse.Namespace, tag: str, options: vmm.TagOptions) -> None:
    model = make_llama(arguments.hidden, arguments.layers, torch.bfloat16).eval()
    vmm.torch.adopt(model, tag, **options)
    prompt = torch.randint(32000, (1, arguments.tokens), device="cuda")
    expected = model(prompt, use_cache=False, logits_to_keep=1).logits

    def time_wake(wake: Callable[[str], object]) -> float:
        vmm.torch.pause(tag)
        results = []

        def wake_and_prefill() -> None:
            results.append(wake(tag))
            results.append(model(prompt, use_cache=False, logits_to_keep=1).logits)

        seconds = seconds_of(wake_and_prefill)
        require(torch.equal(results[1], expected), "the prefill gives the same logits")
        return seconds

    pairs = [
        (time_wake(vmm.torch.resume_async), time_wake(vmm.torch.resume))
        for _ in range(arguments.repeats)
    ]
    streamed, in_turn = map(statistics.median, zip(*pairs, strict=True))
    print_figure(f"wake and prefill at once, {tag}: ms", streamed * 1e3)
    print_figure("  by waking and then computing", streamed / in_turn, at_most=0.65)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hidden", type=int, default=4096, help="a multiple of 1024")
    parser.add_argument("--layers", type=int, default=19)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    measure_trainer(arguments)
    measure_prefill(arguments, "plain", {"retain": True})
    measure_prefill(arguments, "packed", packing())


if __name__ == "__main__":
    main()
