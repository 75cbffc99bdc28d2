"""What knows PyTorch's private parts is in one place, behind a check of its version."""

import pytest
from support import torch

import vmm.torch
from vmm.torch import _internals


@pytest.mark.gpu
def test_builds_of_pytorch_are_judged_by_their_release(monkeypatch):
    def check(version):
        monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
        _internals.check_version()

    for version in ("2.10.0a0+b558c98.nv25.11", "2.10.0", "2.11.0a0+nv26.02", "2.16.3+cu130"):
        check(version)
    with pytest.raises(vmm.Unavailable, match=r"2\.10 or later, and this is 2\.9\.1"):
        check("2.9.1")
    for version in ("2.17.0.dev20270101+cu130", "2.17.0a0+git1234", "2.17.0", "3.0.0"):
        with pytest.raises(vmm.Unavailable, match=r"knows PyTorch 2\.10 to 2\.16"):
            check(version)
    monkeypatch.setenv("VMM_ACCEPT_UNKNOWN_TORCH", "1")
    check("2.17.0")
