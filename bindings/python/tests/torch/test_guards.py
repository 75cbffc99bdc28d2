"""Using a tensor, a model or an optimizer while it is paused."""

import copy
import gc
import io
import pickle

import pytest
from support import MIB, filled, holds, torch
from tensors import has_values, stack, train_step, values_of, wait_for_autograd_thread

import vmm.torch

pytestmark = pytest.mark.gpu


def test_every_use_of_a_paused_model_names_the_tag_and_spares_the_context():
    model, inputs = stack(), torch.ones(1, 1024).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    vmm.torch.adopt([model, optimizer], "policy")
    train_step(model, optimizer)
    values, weight, earlier_state = values_of(model), model[0].weight, model.state_dict()
    loss, address = model(inputs).sum(), weight.data_ptr()
    vmm.torch.pause()

    for use in (
        lambda: model(inputs),
        lambda: model.forward(inputs),
        lambda: torch.nn.functional.linear(inputs, weight=weight),
        lambda: torch.cat([inputs, weight.grad]),
        lambda: weight.data.cpu(),
        lambda: copy.deepcopy(model),
        lambda: pickle.dumps(weight),
        lambda: model.load_state_dict(values),
        lambda: earlier_state["0.bias"].cpu(),
        lambda: weight.T[3].sum(),
        lambda: weight.untyped_storage().cpu(),
        lambda: weight.detach().__cuda_array_interface__,
        weight.detach().__dlpack__,
        loss.backward,
        model.cpu,
        optimizer.step,
    ):
        with pytest.raises(RuntimeError, match='tag "policy" is paused'):
            use()
    assert (weight.shape, weight.dtype, weight.numel()) == ((1024, 1024), torch.float32, 1 << 20)
    assert isinstance(weight, torch.nn.Parameter)
    assert weight[1].data_ptr() - 4096 == weight.untyped_storage().data_ptr() == address
    assert {int(state["step"]) for state in optimizer.state.values()} == {1}
    optimizer.zero_grad()

    vmm.torch.resume()
    assert type(weight) is torch.nn.Parameter
    assert not model[0]._forward_pre_hooks
    assert has_values(model, values)


def test_inductors_launcher_is_stopped_and_does_not_crash():
    """It takes the addresses before it looks at the kernel, so it needs no real one."""
    with vmm.torch.region("weights"):
        weight = filled(MIB, 1)
    vmm.torch.pause()
    launcher = {
        "__name__": "torch._inductor.runtime.static_triton_launcher",
        "launch": torch._C._StaticCudaLauncher._launch_kernel,
    }
    exec("def run(*tensors): launch(0, 1, 1, 1, 1, 0, 'O', tensors, 0)", launcher)
    with pytest.raises(vmm.InvalidState, match='tag "weights" is paused'):
        launcher["run"](weight)


@pytest.mark.kernels
def test_inductors_kernels_are_stopped():
    model, inputs = torch.nn.LayerNorm(1024).cuda(), torch.rand(4, 1024).cuda()
    vmm.torch.adopt(model, "weights")
    compiled = torch.compile(model)
    wanted = compiled(inputs)
    vmm.torch.pause()
    with pytest.raises(vmm.InvalidState, match='tag "weights" is paused'):
        compiled(inputs)
    vmm.torch.resume()
    assert compiled(inputs).equal(wanted)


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
        first.cpu()
    vmm.torch.arena().resume()
    assert has_values(first, values)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("through", [lambda: vmm.torch, vmm.torch.arena], ids=["torch", "arena"])
def test_the_tensors_of_regions_and_graphs_are_guarded_whoever_pauses(through, is_frozen):
    graph, leaf = torch.cuda.CUDAGraph(), torch.ones(1000).cuda().requires_grad_()
    with vmm.torch.region("a"):
        tensor, storage = filled(MIB, 7), torch.UntypedStorage(1000, device="cuda")
        leaf.grad = torch.ones(1000).cuda()
    with vmm.torch.graph(graph, "a"):
        output = filled(MIB, 1)
    if is_frozen:
        gc.freeze()
    through().pause()
    for use in (tensor.cpu, storage.cpu, output.cpu, lambda: leaf.grad.fill_(1)):
        with pytest.raises(vmm.InvalidState, match='tag "a" is paused'):
            use()
    through().resume()
    assert holds(tensor, 7)


def test_a_backward_pass_over_activations_in_a_paused_tag_raises():
    leaf, labels = torch.ones(4, 1000).cuda().requires_grad_(), torch.arange(4).cuda()
    with vmm.torch.region("activations"):
        losses = torch.nn.functional.cross_entropy(leaf, labels, reduction="none")
    loss = losses.sum()
    del losses
    vmm.torch.pause()
    with pytest.raises(vmm.InvalidState, match='"activations"'):
        loss.backward()
    wait_for_autograd_thread()
    vmm.torch.resume()
    torch.cuda.synchronize()


@pytest.mark.parametrize("make", ["of a tensor", "of a buffer", "script"])
def test_storages_that_come_after_the_first_pause_are_guarded_too(make):
    buffer, tensor = vmm.torch.arena().allocate(MIB, "a"), filled(MIB, 1)
    if make != "of a buffer":
        buffer.free()
        vmm.torch.adopt(tensor, "a")
    vmm.torch.pause()
    vmm.torch.resume()
    if make == "script":
        if not hasattr(torch.jit, "script"):
            pytest.skip("this PyTorch has no TorchScript")
        file = io.BytesIO()
        torch.jit.save(torch.jit.script(stack(1, device="cpu")), file)
        with vmm.torch.region("a"):
            script = torch.jit.load(io.BytesIO(file.getvalue()), "cuda")
        use = lambda: next(script.parameters()).cpu()  # noqa: E731
    else:
        use = torch.from_dlpack(tensor if make == "of a tensor" else buffer).cpu
    vmm.torch.pause()
    with pytest.raises(vmm.InvalidState, match='"a"'):
        use()


def test_a_users_hooks_for_the_arena_run_outside_the_guards():
    seen, tensor = [], filled(MIB, 7)
    vmm.torch.adopt(tensor, "a")
    arena = vmm.torch.arena()
    arena.set_hooks(
        before_unmap=lambda tags: seen.append(holds(tensor, 7)),
        after_change=lambda tags: seen.append(arena.is_paused("a") or holds(tensor, 7)),
    )
    vmm.torch.pause()
    with pytest.raises(vmm.InvalidState, match='"a"'):
        tensor.cpu()
    vmm.torch.resume()
    assert seen == [True] * 3


def test_a_tags_own_hooks_can_use_its_tensors():
    seen = []

    def hook():
        seen.append(holds(tensor, 7))

    with vmm.torch.region("a", before_unmap=hook, after_remap=hook):
        tensor = filled(MIB, 7)
    vmm.torch.pause()
    vmm.torch.resume_async().wait()
    assert seen == [True, True]


def test_a_tag_with_odd_characters_is_named_as_it_is():
    tag = 'a "b" vmm guard 99 says: \N{SNOWMAN} %s {}'
    with vmm.torch.region(tag):
        tensor = filled(MIB, 7)
    vmm.torch.pause()
    with pytest.raises(vmm.InvalidState) as raised:
        tensor.cpu()
    assert tag in str(raised.value)


def test_the_state_dict_of_a_paused_model_can_be_saved_and_is_the_models_after_the_resume():
    model, other, file = stack(), stack(), io.BytesIO()
    values = values_of(model)
    vmm.torch.adopt(model, "a")
    vmm.torch.pause()
    state = model.state_dict()
    torch.save(state, file)
    other.load_state_dict(state)
    assert has_values(other, values)
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), values, rtol=0, atol=0)
    assert torch.equal(state["0.weight"].detach().T[5:].to("cpu"), values["0.weight"].T[5:])
    with pytest.raises(vmm.InvalidState, match='"a"'):
        state["0.weight"].fill_(1)
    assert vmm.torch.stats().resident_bytes == 0

    vmm.torch.resume()
    state["0.bias"].copy_(torch.full((1024,), 3.0))
    assert holds(model[0].bias, 3)
    assert type(state["0.bias"]) is torch.Tensor
    assert "state_dict" not in vars(model)
