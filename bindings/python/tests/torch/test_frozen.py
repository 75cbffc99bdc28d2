"""Writing to a frozen tag."""

import operator

import pytest
from support import MIB, fill, filled, holds, torch
from tensors import has_values, stack, values_of

import vmm.torch

pytestmark = pytest.mark.gpu


def test_every_write_names_the_tag_and_changes_nothing():
    model, inputs = stack(), torch.ones(1, 1024).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    values, earlier_view = values_of(model), model[0].weight.detach()[3]
    vmm.torch.adopt(model, "base", contents="frozen")
    vmm.torch.pause()
    vmm.torch.resume()
    model(inputs).sum().backward()
    weight = model[0].weight.data

    for write in (
        lambda: weight.fill_(1),
        lambda: weight.T.mul_(2),
        lambda: operator.iadd(weight, 1),
        lambda: operator.setitem(weight, 0, 1),
        earlier_view.zero_,
        lambda: torch.add(inputs[0], 1, out=earlier_view),
        lambda: torch._foreach_mul_([inputs, weight], 2),
        lambda: torch.nn.functional.relu(weight, inplace=True),
        lambda: torch.nn.init.normal_(weight),
        lambda: model.load_state_dict(values),
        optimizer.step,
    ):
        with pytest.raises(RuntimeError, match='tag "base" is frozen'):
            write()
    assert not optimizer.state
    assert has_values(model, values)


def test_reading_and_changes_of_metadata_work_and_so_do_writes_after_unfreezing():
    with vmm.torch.region("base"):
        tensor = filled(MIB, 7)
    vmm.torch.freeze("base")
    other = filled(MIB, 0).copy_(tensor)
    other[:10] = tensor[:10]
    assert holds(other, 7)
    assert torch.cat([tensor[:5], tensor[:5]], dim=0, out=other[:10]).shape == (10,)
    assert tensor.unsqueeze_(0).requires_grad_(False).shape == (1, MIB)
    vmm.torch.arena().unfreeze("base")
    assert holds(fill(tensor.copy_(other), 8), 8)


def test_an_optimizer_may_list_frozen_parameters_that_get_no_gradient():
    model = stack()
    vmm.torch.adopt(model[0].requires_grad_(False), "base")
    vmm.torch.freeze("base")
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, 1024).cuda()).sum().backward()
    optimizer.step()
    assert len(optimizer.state) == 2


def test_a_write_to_tensors_that_were_shared_read_only_raises():
    vmm.torch.arena().set_properties("a", shareable=True)
    with vmm.torch.region("a"):
        tensor = filled(MIB, 7)
    opened = vmm.torch.share({"x": tensor}).open()["x"]
    with pytest.raises(vmm.InvalidState, match="read-only"):
        opened[5:].fill_(1)
    tensor.copy_(filled(MIB, 8))
    assert holds(opened, 8)
