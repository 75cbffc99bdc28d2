"""Tensors whose memory is on the host, at their own addresses."""

import pytest
from support import MIB, device_bytes_in_use, driver, fill, filled, holds, torch
from tensors import has_values, stack, stats, tag_of, values_of

import vmm
import vmm.torch

pytestmark = pytest.mark.gpu

EXPERT_BYTES = 16 * MIB


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(1024, 4)
        self.experts = torch.nn.Linear(2048, 2048, bias=False)


def mixtures():
    return torch.nn.Sequential(*(Mixture() for _ in range(4)))


def test_offloaded_tensors_and_their_graphs_go_on_working():
    with vmm.torch.region("experts"):
        first, second = filled(32 * MIB, 1), filled(32 * MIB, 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first.copy_(second)
    assert vmm.torch.offload("experts", "32MiB").offloaded_bytes == 32 * MIB
    assert stats("experts").resident_bytes == 32 * MIB
    vmm.torch.offload("experts")
    assert (stats("experts").resident_bytes, stats("experts").offloaded_bytes) == (0, 64 * MIB)
    assert holds(first, 1)
    fill(second, 3)
    graph.replay()
    vmm.torch.pause()
    with pytest.raises(vmm.InvalidState, match="is paused"):
        first.cpu()
    vmm.torch.resume(keep_offloaded=True)
    assert stats("experts").resident_bytes == 0
    assert holds(first, 3)
    vmm.torch.resume("experts")
    assert (stats("experts").resident_bytes, stats("experts").offloaded_bytes) == (64 * MIB, 0)
    assert holds(first, 3)


def test_a_region_overflows_and_comes_back_when_there_is_room():
    vmm.torch.arena().set_limit("kv", 32 * MIB)
    with vmm.torch.region("kv", overflow=True):
        caches = [filled(32 * MIB, value) for value in range(3)]
    assert (stats("kv").resident_bytes, stats("kv").offloaded_bytes) == (32 * MIB, 64 * MIB)
    del caches[0]
    vmm.torch.resume("kv")
    assert (stats("kv").resident_bytes, stats("kv").offloaded_bytes) == (32 * MIB, 32 * MIB)
    assert holds(caches[0], 1)
    assert holds(caches[1], 2)


def test_an_adopted_model_overflows():
    model = stack(layers=3, width=2048)
    values = values_of(model)
    vmm.torch.arena().set_limit("weights", 20 * MIB)
    vmm.torch.adopt(model, "weights", overflow=True)
    assert stats("weights").offloaded_bytes >= 28 * MIB
    assert {tag_of(each) for each in model.parameters()} == {"weights"}
    assert has_values(model, values)


@pytest.mark.parametrize("source", ["cpu", "cuda", "meta"])
def test_only_the_experts_of_a_model_are_offloaded(tmp_path, source):
    model, options = mixtures(), {}
    values = values_of(model)
    if source == "meta":
        pytest.importorskip("safetensors.torch").save_file(values, tmp_path / "model.safetensors")
        options = {"checkpoint": tmp_path}
    vmm.torch.offload_weights(model.to(source), "*.experts", "experts", **options)
    assert {tag_of(each.experts.weight) for each in model} == {"experts"}
    assert {tag_of(each.router.weight) for each in model} == {"weights"}
    assert stats("experts").offloaded_bytes == 4 * EXPERT_BYTES
    assert stats("experts").resident_bytes == stats("weights").offloaded_bytes == 0
    assert has_values(model, values)


@pytest.mark.stand_in
def test_the_device_holds_one_offloaded_module_at_a_time():
    torch.cuda.init()
    before = device_bytes_in_use()
    vmm.torch.offload_weights(mixtures(), "*.experts")
    assert driver().cuda_stand_in_take_peak_bytes() - before < 2 * EXPERT_BYTES


def test_wrong_arguments_are_refused():
    with pytest.raises(vmm.InvalidArgument, match="exprts"):
        vmm.torch.offload("exprts")
    with pytest.raises(vmm.InvalidArgument, match=r"matches '\*\.exprts'"):
        vmm.torch.offload_weights(mixtures(), "*.exprts")
    with pytest.raises(vmm.InvalidArgument, match="must differ"):
        vmm.torch.offload_weights(mixtures(), "*.experts", "weights")
