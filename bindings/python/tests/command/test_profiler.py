"""PyTorch's profiler sees the shim's work too, and asserts that no call of the program has two
launches. So a wake must not launch its kernels inside such a call."""

import sys

import pytest
from programs import COMMAND, Machine, needs_command

pytestmark = [pytest.mark.kernels, needs_command]

PROGRAM = """
import os, subprocess, sys, torch
layer, rows = torch.nn.Linear(4096, 4096, device="cuda"), torch.randn(512, 4096, device="cuda")
expected = layer(rows).tanh().sum().item()
with torch.profiler.profile() as profile:
    for _ in range(3):
        subprocess.run([sys.argv[1], "sleep", str(os.getpid())], check=True)
        assert layer(rows).tanh().sum().item() == expected
print(sum(e.device_type.name == "CUDA" and "tanh" in e.name for e in profile.events()))
"""


def test_a_profile_has_each_kernel_of_a_program_that_sleeps_meanwhile():
    pytest.importorskip("torch")
    with Machine() as machine:
        result = machine.vmm("run", sys.executable, "-c", PROGRAM, COMMAND)
    assert (result.returncode, result.stdout) == (0, "3\n"), result.stderr
