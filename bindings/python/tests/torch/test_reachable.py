"""Memory that something can still reach by its address is neither moved nor used again."""

import subprocess
import sys
import warnings

import pytest
from support import MIB, fill, filled, holds, torch
from tensors import stack, tag_of
from torch.utils.dlpack import to_dlpack

import vmm.torch

pytestmark = pytest.mark.gpu

SIZE = 64 * 1024


def model_with_buffer(value=7):
    model = torch.nn.Module()
    model.register_buffer("w", filled(SIZE, value))
    return model


def captured_copy(target, source, capture=torch.cuda.graph):
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        target.copy_(source)
    return graph


def unrelated_tensors():
    return [filled(SIZE, 99) for _ in range(8)]


@pytest.mark.parametrize("capture", [torch.cuda.graph, vmm.torch.graph])
def test_a_graph_from_before_adopt_still_reads_and_writes_the_models_tensor(capture):
    model, output, source = model_with_buffer(), filled(SIZE, 0), filled(SIZE, 5)
    read, write = captured_copy(output, model.w, capture), captured_copy(model.w, source, capture)
    with pytest.warns(RuntimeWarning, match="w: a graph that is still alive"):
        assert vmm.torch.adopt(model, "weights") == 0
    vmm.torch.pause()
    vmm.torch.resume()
    others = unrelated_tensors()
    read.replay()
    write.replay()
    assert (holds(output, 7), holds(model.w, 5)) == (True, True)
    assert all(holds(other, 99) for other in others)


def test_a_pause_does_not_move_a_captured_tensor_that_was_attached_afterwards():
    model, table, output = model_with_buffer(), filled(SIZE, 3), filled(SIZE, 0)
    vmm.torch.adopt(model, "weights")
    graph, address = captured_copy(output, table), table.data_ptr()
    model.static_input = table
    vmm.torch.pause()
    vmm.torch.resume()
    others = unrelated_tensors()
    graph.replay()
    assert (table.data_ptr(), holds(output, 3), holds(others[0], 99)) == (address, True, True)


def test_a_tensor_that_is_younger_than_every_graph_is_moved():
    graph = captured_copy(filled(SIZE, 0), filled(SIZE, 1))
    model = model_with_buffer()  # It gets a block that the graph has captured, and has lost.
    assert vmm.torch.adopt(model, "weights") == SIZE
    del graph


@pytest.mark.parametrize("ending", ["rebind", "reset"])
def test_capturing_again_after_adopt_puts_the_model_in_its_tag(ending):
    model, output = model_with_buffer(), filled(SIZE, 0)
    graph = captured_copy(output, model.w)
    with pytest.warns(RuntimeWarning, match="stays outside"):
        vmm.torch.adopt(model, "weights")
    if ending == "reset":
        graph.reset()
    else:
        graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output.copy_(model.w)
    assert tag_of(model.w) == "weights"
    vmm.torch.pause()
    vmm.torch.resume()
    graph.replay()
    assert holds(output, 7)


@pytest.mark.parametrize("export", [torch.from_dlpack, to_dlpack, lambda t: t[100:].__dlpack__()])
def test_a_tensor_stays_until_its_user_of_dlpack_lets_go(export):
    model = model_with_buffer()
    user = export(model.w)
    with pytest.warns(RuntimeWarning, match="w: a user of DLPack has it"):
        vmm.torch.adopt(model, "weights")
    alias = user if isinstance(user, torch.Tensor) else torch.from_dlpack(user)
    others = unrelated_tensors()
    fill(model.w, 8)
    assert (holds(alias, 8), holds(others[0], 99)) == (True, True)
    del user, alias
    vmm.torch.pause()
    assert tag_of(model.w) == "weights"


def test_a_tensor_stays_that_has_given_out_its_array_interface():
    model = model_with_buffer()
    address = model.w.__cuda_array_interface__["data"][0]
    with pytest.warns(RuntimeWarning, match="__cuda_array_interface__"):
        vmm.torch.adopt(model, "weights")
    assert model.w.data_ptr() == address


def answer_with_first_byte(connection):
    tensor = connection.recv()
    while connection.recv():
        connection.send(tensor[:1].cpu().item())


def test_a_tensor_stays_that_another_process_has_through_cuda_ipc():
    context = torch.multiprocessing.get_context("spawn")
    own, theirs = context.Pipe()
    process = context.Process(target=answer_with_first_byte, args=(theirs,), daemon=True)
    process.start()
    model = model_with_buffer()
    own.send(model.w)
    with pytest.warns(RuntimeWarning, match="another process"):
        vmm.torch.adopt(model, "weights")
    fill(model.w, 8)
    torch.cuda.synchronize()
    own.send(True)
    assert own.recv() == 8
    own.send(False)
    process.join()


def test_graphs_and_aliases_from_before_the_import_are_found():
    program = """
import warnings, torch
aliased = torch.ones(1000).cuda()
alias = torch.from_dlpack(aliased)
captured, graph, unused = torch.ones(1000).cuda(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured.clone()
import vmm.torch
warnings.simplefilter("ignore")
moved = [vmm.torch.adopt(each) for each in (captured, torch.ones(1000).cuda())]
del graph
moved += [vmm.torch.adopt(each) for each in (captured, aliased)]
del alias
print(*moved, vmm.torch.adopt(aliased))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
    assert output.split() == ["0", "4000", "4000", "0", "4000"]


def test_a_kept_tensor_is_still_kept_after_it_has_moved():
    with vmm.torch.region("first", contents="zero"):
        scale = filled(SIZE, 7)
    vmm.torch.keep(scale)
    vmm.torch.adopt(scale, "second", contents="zero")
    vmm.torch.pause()
    vmm.torch.resume()
    assert (tag_of(scale), holds(scale, 7)) == ("second", True)


class Packed(torch.Tensor):
    """As the GGUF weights of some libraries: it does not declare its parts."""

    def __new__(cls, like, bytes_):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device="cuda")

    def __init__(self, like, bytes_):
        self.bytes = bytes_

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


class State:
    __slots__ = ("absmax", "nested")


def test_tensors_in_wrappers_states_and_sparse_tensors_are_adopted():
    model, state = stack(1), State()
    state.absmax, state.nested = filled(SIZE, 1), State()
    state.nested.absmax = filled(SIZE, 2)
    model[0].weight.quant_state = state
    model.packed = Packed(state.absmax, filled(MIB, 3))
    parts = torch.tensor([[0, 2]]).cuda(), torch.tensor([4.0, 5.0]).cuda()
    model.sparse = torch.sparse_coo_tensor(*parts, (3,), check_invariants=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        vmm.torch.adopt(model, "a")
    found = state.absmax, state.nested.absmax, model.packed.bytes, model.sparse._values()
    assert {tag_of(tensor) for tensor in found} == {"a"}
    vmm.torch.pause()
    vmm.torch.resume()
    assert holds(model.packed.bytes, 3)


def test_a_wrapper_whose_memory_cannot_be_found_is_named():
    model, hidden = stack(1), filled(MIB, 3)
    model.packed = Packed(hidden, lambda: hidden)
    with pytest.warns(RuntimeWarning, match="packed stays outside"):
        vmm.torch.adopt(model, "a")


def test_a_graph_is_not_replayed_after_a_load_has_replaced_its_tensor(tmp_path):
    save_file = pytest.importorskip("safetensors.torch").save_file
    model, path = torch.nn.Linear(8, 8, bias=False).cuda(), tmp_path / "model.safetensors"
    save_file({"weight": torch.full((8, 8), 3.0)}, path)
    vmm.torch.adopt(model, "a")
    output = torch.zeros(8, 8).cuda()
    graph = captured_copy(output, model.weight.detach())
    vmm.torch.load_model(model, path, "a")
    graph.replay()
    assert holds(output, 3)
    vmm.torch.load_model(model, path, "a", dtype=torch.float16)
    with pytest.raises(vmm.InvalidState, match="captured again"):
        graph.replay()
