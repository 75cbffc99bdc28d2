"""load_model with little room, and with a failure at each of its steps."""

import os
import tempfile
from pathlib import Path

import pytest
from loaded_models import assert_same_model, state_of
from support import MIB, torch

import vmm
import vmm.torch
from vmm.torch._checkpoints import _loading

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = [pytest.mark.gpu, pytest.mark.fills_device]

MODEL_BYTES = 160 * MIB


def layers(count=5, width=2048):
    """Each has 32 MiB by default."""
    return torch.nn.Sequential(*(torch.nn.Linear(width, 2 * width, False) for _ in range(count)))


def save(model, folder, stem="model"):
    safetensors.save_file(model.state_dict(), folder / f"{stem}.safetensors")
    return folder / f"{stem}.safetensors"


def leave_free(size):
    """Returns the tensor that takes the rest of the device."""
    torch.cuda.empty_cache()
    return torch.empty(torch.cuda.mem_get_info()[0] - size, dtype=torch.uint8, device="cuda")


def fail_at_the_end(model, error):
    def fail(*_):
        raise error

    return model.register_load_state_dict_post_hook(fail)


@pytest.mark.parametrize("device", ["meta", "cpu", "cuda"])
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_after_a_failure_the_model_is_as_before_and_can_be_loaded(
    device, dtype, tmp_path, monkeypatch
):
    wanted, model = layers(2, 64), layers(2, 64).to(device)
    gradient = model[0].weight.grad = torch.empty_like(model[0].weight)
    before, allocated = state_of(model), torch.cuda.memory_allocated()

    def check_fails(kind, reason):
        with pytest.raises(kind, match=reason) as kept:
            vmm.torch.load_model(model, save(wanted, tmp_path), "w", dtype=dtype)
        assert state_of(model) == before
        assert model[0].weight.grad is gradient
        assert torch.cuda.memory_allocated() == allocated, kept

    for error in (ValueError("late"), KeyboardInterrupt("late")):
        with fail_at_the_end(model, error):
            check_fails(type(error), "late")

    path, load_entries = tmp_path / "model.safetensors", _loading.load_entries
    with monkeypatch.context() as patches:
        replace = lambda *arguments: (load_entries(*arguments), path.unlink())  # noqa: E731
        patches.setattr(_loading, "load_entries", replace)
        check_fails(vmm.Damaged, "changed while it was being loaded")
        cut = lambda *arguments: (os.truncate(path, 40_000), load_entries(*arguments))  # noqa: E731
        patches.setattr(_loading, "load_entries", cut)
        check_fails(vmm.Error, "model.safetensors")

    vmm.torch.load_model(model, save(wanted, tmp_path), "w", dtype=dtype)
    assert_same_model(model, wanted.to(dtype))


def test_a_model_that_does_not_fit_is_as_before_and_holds_no_memory(tmp_path):
    model = layers()
    before, path = state_of(model), save(layers(), tmp_path)
    rest = leave_free(MODEL_BYTES // 2)
    with pytest.raises(torch.OutOfMemoryError) as kept:
        vmm.torch.load_model(model, path, "w")
    assert state_of(model) == before
    assert torch.cuda.memory_allocated() < rest.nbytes + 4 * MIB, kept


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_a_model_on_a_full_gpu_needs_no_second_copy_even_to_be_put_back(dtype, tmp_path):
    wanted, model = layers(), layers().cuda()
    before, path = state_of(model), save(wanted, tmp_path)
    vmm.torch.load_file(save(layers(1, 4), tmp_path, "first"), "first")  # It takes working memory.
    _rest = leave_free(MODEL_BYTES // 4)
    with fail_at_the_end(model, ValueError("late")), pytest.raises(ValueError, match="late"):
        vmm.torch.load_model(model, path, "w", dtype=dtype)
    assert state_of(model) == before
    vmm.torch.load_model(model, path, "w", dtype=dtype)
    assert_same_model(model, wanted.to(dtype))


@pytest.mark.parametrize("holder", ["state_dict", "graph"])
def test_a_model_whose_old_memory_is_held_keeps_it_when_the_new_does_not_fit(holder, tmp_path):
    model, graph, row = layers().cuda(), torch.cuda.CUDAGraph(), torch.zeros(2048).cuda()
    before, path = state_of(model), save(layers(), tmp_path)
    addresses = [each.data_ptr() for each in model.parameters()]
    _views = model.state_dict() if holder == "state_dict" else None
    if holder == "graph":
        with torch.cuda.graph(graph):
            row.copy_(model[4].weight.detach()[0])
    _rest = leave_free(MODEL_BYTES // 4)
    with pytest.raises(torch.OutOfMemoryError):
        vmm.torch.load_model(model, path, "w", dtype=torch.float16)
    assert state_of(model) == before
    assert [each.data_ptr() for each in model.parameters()] == addresses
    if holder == "graph":
        graph.replay()
        assert row.cpu().equal(model[4].weight.cpu()[0])


def test_with_no_room_on_the_gpu_or_the_disk_the_model_is_as_before(tmp_path, monkeypatch):
    model = layers().cuda()
    before, path = state_of(model), save(layers(), tmp_path)
    _rest = leave_free(MODEL_BYTES // 4)
    open_file = Path("/dev/full").open
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open_file("r+b"))
    for dtype in (None, torch.float16):
        with pytest.raises(OSError, match="No space left"):
            vmm.torch.load_model(model, path, "w", dtype=dtype)
        assert state_of(model) == before


def test_a_paused_model_is_refused_and_wakes_as_it_was(tmp_path):
    model = layers(2, 64)
    vmm.torch.load_model(model, save(layers(2, 64), tmp_path, "first"), "w")
    before = state_of(model)
    vmm.torch.pause("w")
    for tag in ("w", "other"):
        with pytest.raises(RuntimeError, match='"w"'):
            vmm.torch.load_model(model, save(layers(2, 64), tmp_path), tag)
    vmm.torch.resume("w")
    assert state_of(model) == before
