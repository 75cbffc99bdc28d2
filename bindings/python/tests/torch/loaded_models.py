"""Compares a model that vmm has loaded with one that its own library has loaded on the CPU."""

from collections import defaultdict

from support import torch

import vmm.torch


def tensors_of(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return dict(parameters) | dict(model.named_buffers(remove_duplicate=False))


def bytes_of(tensor):
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def ties_of(model):
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return sorted(each for each in names.values() if len(each) > 1)


def assert_same_model(model, wanted, *, random=()):
    """Also that it is on the GPU. The tensors named in `random` need only be finite."""
    got, expected = tensors_of(model), tensors_of(wanted)
    assert got.keys() == expected.keys()
    for name, other in expected.items():
        tensor = got[name]
        assert tensor.is_cuda, name
        assert (type(tensor), tensor.dtype) == (type(other), other.dtype), name
        assert (tensor.shape, tensor.requires_grad) == (other.shape, other.requires_grad), name
        if name in random:
            assert tensor.cpu().isfinite().all(), name
        else:
            assert torch.equal(bytes_of(tensor), bytes_of(other)), name
    assert ties_of(model) == ties_of(wanted)
    assert [each.training for each in model.modules()] == [m.training for m in wanted.modules()]


def load_and_sleep(model, path, **options):
    """The whole model must be in the tag, and come back from a pause."""
    result = vmm.torch.load_model(model, path, "w", **options)
    storages = {each.untyped_storage() for each in tensors_of(model).values()}
    assert vmm.torch.stats("w").tensor_bytes >= sum(each.nbytes() for each in storages)
    vmm.torch.pause("w")
    vmm.torch.resume("w")
    return result


def state_of(model):
    """All that a failed load must leave as it was."""
    return [
        (name, id(each), each.device, each.dtype, each.shape, each.requires_grad, values_of(each))
        for name, each in tensors_of(model).items()
    ], [(name, id(each), each.training) for name, each in model.named_modules()]


def values_of(tensor):
    return None if tensor.is_meta else bytes_of(tensor).numpy().tobytes()
