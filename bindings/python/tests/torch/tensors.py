"""What the tests of both front ends ask about tensors."""

from support import torch

import vmm


def tag_of(tensor):
    found = vmm.Arena.of_process(tensor.device.index).find(tensor.data_ptr())
    return found and found.tag


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def stats(tags=None):
    return vmm.Arena.of_process().stats(tags)


def resident_bytes(tags=None):
    return stats(tags).resident_bytes


class Product:
    """A matrix product that is long and thin, so that cuBLAS uses its workspace for it."""

    def __init__(self):
        self.factor = torch.ones(64, 65536, dtype=torch.bfloat16).cuda()
        self.bias = torch.zeros(64, dtype=torch.bfloat16).cuda()

    def __call__(self):
        return self.factor @ self.factor.T, torch.addmm(self.bias, self.factor, self.factor.T)


def stack(layers=2, width=1024, device="cuda"):
    """Square layers of 4 MiB by default. The values are copied, so the stand-in has them."""
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers))).to(device)


def values_of(module):
    return {name: tensor.cpu().clone() for name, tensor in module.state_dict().items()}


def has_values(module, values):
    return all(torch.equal(tensor, values[name]) for name, tensor in values_of(module).items())


def wait_for_autograd_thread():
    """PyTorch sometimes aborts at an exit just after a failed backward pass, with or without vmm.
    Probably this thread is still destroying that pass. It runs the next one only afterwards."""
    leaf = torch.ones(1).cuda().requires_grad_()
    leaf.clone().backward(leaf.detach())


def train_step(model, optimizer, width=1024):
    optimizer.zero_grad()
    model(torch.ones(8, width, device="cuda")).sum().backward()
    optimizer.step()
