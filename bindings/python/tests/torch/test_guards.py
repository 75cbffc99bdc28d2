"""Using an adopted object while it is paused, or on its way back."""

import asyncio
import copy
import pickle
import threading
from concurrent import futures

import pytest
from support import holds, torch
from tensors import has_values, stack, train_step, values_of

import vmm.torch

pytestmark = pytest.mark.gpu


def test_every_use_of_a_paused_model_names_the_tag_and_spares_the_context():
    model, inputs = stack(), torch.ones(1, 1024).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    vmm.torch.adopt([model, optimizer], "policy")
    train_step(model, optimizer)
    values, weight = values_of(model), model[0].weight
    vmm.torch.pause()

    for use in (
        lambda: model(inputs),
        lambda: model.forward(inputs),
        lambda: torch.nn.functional.linear(inputs, weight=weight),
        lambda: torch.cat([inputs, weight.grad]),
        lambda: weight.data,
        lambda: copy.deepcopy(model),
        lambda: pickle.dumps(weight),
        lambda: model.load_state_dict(values),
        model.state_dict,
        model.cpu,
        optimizer.step,
    ):
        with pytest.raises(RuntimeError, match='tag "policy" is paused'):
            use()
    assert (weight.shape, weight.dtype, weight.numel()) == ((1024, 1024), torch.float32, 1 << 20)
    assert isinstance(weight, torch.nn.Parameter)
    optimizer.zero_grad()

    vmm.torch.resume()
    assert type(weight) is torch.nn.Parameter
    assert not model[0]._forward_pre_hooks
    assert has_values(model, values)


@pytest.mark.parametrize("wrap", ["script", "compile"])
def test_a_compiled_model_is_stopped_too(wrap):
    model, inputs = stack(), torch.ones(1, 1024).cuda()
    if wrap == "script":
        if not hasattr(torch.jit, "script"):
            pytest.skip("this PyTorch has no TorchScript")
        model = torch.jit.script(model)
    vmm.torch.adopt(model, "a")
    call = model if wrap == "script" else torch.compile(model, backend="eager")
    call(inputs)
    vmm.torch.pause()
    with pytest.raises(RuntimeError, match='tag "a" is paused'):
        call(inputs)
    vmm.torch.resume()
    call(inputs)
    torch.cuda.synchronize()


def test_a_model_is_usable_after_a_failed_pause_a_swap_and_the_arenas_own_resume():
    first, second = stack(), stack()
    values = values_of(first)
    vmm.torch.adopt(second, "second")
    vmm.torch.pause()
    vmm.torch.adopt(first, "first", before_unmap=lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        vmm.torch.pause()
    assert type(first[0].weight) is torch.nn.Parameter

    vmm.torch.arena().configure("first")
    vmm.torch.swap(None, "second")
    assert type(second[0].weight) is torch.nn.Parameter
    with pytest.raises(vmm.InvalidState, match='"first"'):
        first.state_dict()
    vmm.torch.arena().resume()
    assert has_values(first, values)


def test_a_use_during_a_wake_waits_for_its_own_tensors():
    may_load, tensor = threading.Event(), torch.full((1 << 20,), 3.0).cuda()
    gate = []
    vmm.torch.arena(tracer=(lambda name: gate and may_load.wait(), lambda: None))
    vmm.torch.adopt(tensor, "a")
    vmm.torch.pause()
    gate.append(True)
    transfer = vmm.torch.resume_async()
    with futures.ThreadPoolExecutor() as pool:
        reading = pool.submit(holds, tensor, 3)
        with pytest.raises(futures.TimeoutError):
            reading.result(0.05)
        may_load.set()
        assert reading.result()
    assert transfer.wait().loaded_bytes == tensor.nbytes


def test_a_model_runs_while_it_wakes_and_the_transfer_can_be_awaited():
    model, inputs = stack(8), torch.ones(1, 1024).cuda()
    values = values_of(model)
    vmm.torch.adopt(model, "a")

    async def wake_and_run():
        transfer = vmm.torch.resume_async()
        model(inputs)
        assert has_values(model, values)
        return await transfer

    for _ in range(3):
        vmm.torch.pause()
        assert asyncio.run(wake_and_run()).loaded_bytes >= 32 << 20


def test_a_use_during_a_wake_that_fails_raises_its_error():
    quota = vmm.Quota()
    vmm.torch.arena(quota=quota)
    model = stack()
    values = values_of(model)
    vmm.torch.adopt(model, "a")
    vmm.torch.pause()
    quota.set_limit(0)
    vmm.torch.resume_async()
    with pytest.raises(vmm.OutOfMemory):
        model.state_dict()
    quota.set_limit(vmm.UNLIMITED)
    vmm.torch.resume()
    assert has_values(model, values)
