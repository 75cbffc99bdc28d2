"""What the rows hand back, and the comparison between them."""

import dataclasses
from typing import NamedTuple

import torch
from timing import GIB, print_figure

TARGET_RATIO = 1.3
"""Most targets are for a model of this size, relative to the memory that it may use."""


class DecodingResult(NamedTuple):
    name: str
    token_seconds: float
    host_bytes: int


@dataclasses.dataclass
class Results:
    """The decoding results are all for the same Llama, at the first ratio."""

    vmm_decodings: list[DecodingResult] = dataclasses.field(default_factory=list)
    peer_decodings: list[DecodingResult] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)

    def check_bits(self, name: str, outputs: list[torch.Tensor], expected: torch.Tensor) -> None:
        """A wrong output fails the run, but the row goes on."""
        bits = expected.view(torch.int16)
        if not all(torch.equal(output.view(torch.int16), bits) for output in outputs):
            self.fail(f"{name}: the output differs from that of the resident model")
        elif not expected.isfinite().all() or not expected.any():
            self.fail(f"{name}: the expected output is all zeros, or is not finite")
        else:
            print("    every output has the bits of the resident model's", flush=True)

    def fail(self, reason: str) -> None:
        print(f"FAILED: {reason}", flush=True)
        self.failures.append(reason)

    def print_comparison(self, ratio: float) -> None:
        if not self.vmm_decodings or not self.peer_decodings:
            return
        print(f"\nDecoding at batch 1, at {ratio} times the memory: ms for a token, and host GiB")
        for name, seconds, host_bytes in self.vmm_decodings + self.peer_decodings:
            print(f"  {name:56}{seconds * 1e3:10.3f}{host_bytes / GIB:10.3f}")
        ours = min(self.vmm_decodings, key=lambda each: each.token_seconds)
        has_target = ratio == TARGET_RATIO
        print_figure(
            "  times as fast as the fastest of the others",
            min(each.token_seconds for each in self.peer_decodings) / ours.token_seconds,
            at_least=2.5 if has_target else None,
        )
        print_figure(
            "  host memory, relative to the least of the others",
            ours.host_bytes / min(each.host_bytes for each in self.peer_decodings),
            at_most=0.7 if has_target else None,
        )
