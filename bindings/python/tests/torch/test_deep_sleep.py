"""A pause that gives back the context too."""

import ctypes
import os
import subprocess
import sys

import pytest
from support import MIB, driver, filled, holds

import vmm.torch

pytestmark = pytest.mark.gpu

RUNNING, CHECKPOINTED = 0, 2


def process_state():
    state = ctypes.c_int()
    assert driver().cuCheckpointProcessGetState(os.getpid(), ctypes.byref(state)) == 0
    return state.value


def test_the_context_goes_and_comes_back_with_the_tags():
    outside = filled(MIB, 2)
    with vmm.torch.region("a", retain=True):
        tensor = filled(16 * MIB, 1)
    for _ in range(2):
        vmm.torch.pause(deep=True)
        vmm.torch.pause(deep=True)
        assert process_state() == CHECKPOINTED
        vmm.torch.resume()
        assert process_state() == RUNNING
        assert holds(tensor, 1)
        assert holds(outside, 2)


@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_CHECKPOINTS="0")
def test_the_pause_stands_where_the_driver_cannot_checkpoint():
    with vmm.torch.region("a"):
        tensor = filled(MIB, 1)
    with pytest.raises(vmm.Unavailable, match=r"are paused.*Checkpoint: operation not supported"):
        vmm.torch.pause(deep=True)
    assert (process_state(), vmm.torch.arena().is_paused("a")) == (RUNNING, True)
    vmm.torch.resume()
    assert holds(tensor, 1)


def test_a_process_can_exit_in_a_deep_sleep():
    program = """
import torch, vmm.torch
with vmm.torch.region("a"):
    tensor = torch.ones(1000).cuda()
buffer = vmm.torch.arena().allocate(8, "b")
vmm.torch.pause("a", deep=True)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
