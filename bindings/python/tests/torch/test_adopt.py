"""Moving the tensors that exist, and those that come later, into a tag."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB, device_bytes_in_use, driver, filled, holds, torch
from tensors import has_values, resident_bytes, stack, tag_of, train_step, values_of

import vmm.torch

pytestmark = pytest.mark.gpu


def untagged_bytes():
    return sum(row.size for row in vmm.torch.audit().rows if row.kind.endswith("tensors"))


def cut_from_one_segment(count, size):
    """As `from_pretrained` leaves a model."""
    torch.empty(count * size, dtype=torch.uint8, device="cuda")
    return [filled(size, value) for value in range(count)]


def test_ties_views_flat_buffers_and_gradients_keep_identity_and_sharing():
    model = stack(3)
    model[1].weight = model[0].weight
    model.flat = torch.arange(2048.0).cuda()
    model[0].bias.data, model[1].bias.data = model.flat.chunk(2)
    model.register_buffer("table", torch.arange(10).cuda())
    model[2].weight.grad = torch.full((1024, 1024), 3.0).cuda()
    row, parameters, values = model[0].weight[5], list(model.parameters()), values_of(model)

    moved = vmm.torch.adopt(model, "weights")
    assert moved == 12 * MIB + 3 * 4096 + 80
    assert vmm.torch.adopt(model, "weights") == 0
    vmm.torch.pause()
    assert untagged_bytes() == resident_bytes() == 0
    vmm.torch.resume()

    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert row.data_ptr() == model[1].weight.data_ptr() + 5 * 4096
    assert model[1].bias.data_ptr() == model.flat.data_ptr() + 4096
    assert has_values(model, values)
    assert holds(model[2].weight.grad, 3)


def test_gradients_and_optimizer_state_that_come_later_pause_with_their_owners():
    model = stack()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    vmm.torch.adopt(model, "weights")
    vmm.torch.adopt(optimizer, "optimizer")
    for _ in range(2):
        train_step(model, optimizer)
        moment = optimizer.state[model[0].weight]["exp_avg"]
        moment.copy_(torch.full((1024, 1024), 7.0))
        assert untagged_bytes() == 0
        vmm.torch.pause()
        assert untagged_bytes() == resident_bytes() == 0
        assert (tag_of(model[0].weight.grad), tag_of(moment)) == ("weights", "optimizer")
        vmm.torch.resume()
        assert holds(moment, 7)


def test_the_memory_of_gradients_leaves_the_tag_when_they_die():
    model = torch.nn.ParameterList(filled(16 * MIB, 1).view(torch.float32) for _ in range(3))
    for parameter in model:
        parameter.grad = torch.empty_like(parameter)
    vmm.torch.adopt(model, "a")
    model.zero_grad()
    assert resident_bytes("a") <= (3 + 1) * 16 * MIB
    for thread in threading.enumerate():
        if thread.name == "vmm: empty cache":
            thread.join()
    assert resident_bytes("a") == 3 * 16 * MIB


def test_gradients_share_no_segment_with_the_state_that_moves_with_them():
    """A segment of 20 MiB has room for 5 moments, or for one moment and a gradient."""
    model = torch.nn.ParameterList(filled(16 * MIB, 1).view(torch.float32) for _ in range(5))
    vmm.torch.adopt(model, "a")
    fillers = []
    for parameter in model:
        parameter.moment = filled(4 * MIB, 2)
        fillers.append(torch.empty_like(parameter))
        parameter.grad = torch.empty_like(parameter)
    for _ in range(2):
        vmm.torch.pause()
        vmm.torch.resume()
        model.zero_grad()
    assert resident_bytes("a") == 5 * (16 + 4) * MIB


@pytest.mark.stand_in
def test_training_between_pauses_needs_no_more_memory_than_without():
    def peak(adopts):
        model = stack(12, 2048)
        optimizer = torch.optim.AdamW(model.parameters())
        driver().cuda_stand_in_take_peak_bytes()
        if adopts:
            vmm.torch.adopt([model, optimizer], "trainer")
        for _ in range(3):
            optimizer.zero_grad()
            train_step(model, optimizer, 2048)
            vmm.torch.pause()
            vmm.torch.resume()
        return driver().cuda_stand_in_take_peak_bytes()

    plain = peak(False)
    gc.collect()
    torch.cuda.empty_cache()
    assert peak(True) <= 1.03 * plain


@pytest.mark.parametrize("is_one_segment", [False, True])
@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_MIB="300")
def test_it_needs_no_room_for_a_second_copy(is_one_segment):
    size = 32 * MIB
    tensors = (
        cut_from_one_segment(8, size) if is_one_segment else [filled(size, v) for v in range(8)]
    )
    vmm.torch.adopt(tensors, "a")
    assert device_bytes_in_use() == resident_bytes("a") == 8 * size
    assert all(holds(tensor, value) for value, tensor in enumerate(tensors))


def test_a_tag_that_is_too_small_loses_nothing_and_can_be_tried_again():
    quota = vmm.Quota(40 * MIB)
    vmm.torch.arena(quota=quota)
    tensors = cut_from_one_segment(4, 16 * MIB)
    with pytest.raises(vmm.torch.OutOfMemory, match='tag "a"'):
        vmm.torch.adopt(tensors, "a")
    assert [tag_of(tensor) for tensor in tensors] == ["a", "a", None, None]
    with pytest.warns(RuntimeWarning, match="stay on the GPU"):
        vmm.torch.pause()
    vmm.torch.resume()
    quota.set_limit(64 * MIB)
    assert vmm.torch.adopt(tensors, "a") == 32 * MIB
    assert all(holds(tensor, value) for value, tensor in enumerate(tensors))


@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_MIB="100")
def test_tensors_wait_on_the_host_if_their_memory_is_taken_halfway(monkeypatch):
    tensors, taken, empty_cache = cut_from_one_segment(2, 32 * MIB), [], torch.cuda.empty_cache

    def take_it():
        empty_cache()
        taken.append(vmm.torch.arena().allocate(90 * MIB, "neighbour"))

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "empty_cache", take_it)
        with pytest.raises(vmm.torch.OutOfMemory, match="2 tensors are held in host memory"):
            vmm.torch.adopt(tensors, "a")
    with pytest.raises(vmm.InvalidState, match="held in host memory"):
        tensors[0].cpu()
    taken.clear()
    vmm.torch.arena().trim()
    vmm.torch.adopt(tensors, "a")
    assert [(tag_of(t), holds(t, value)) for value, t in enumerate(tensors)] == [("a", True)] * 2


def test_a_part_keeps_its_own_tag_and_an_owner_can_change_tags():
    model = stack()
    values = values_of(model)
    vmm.torch.adopt(model[1], "head")
    vmm.torch.adopt(model, "first")
    vmm.torch.adopt(model, "second")
    assert [tag_of(layer.weight) for layer in model] == ["second", "head"]
    assert vmm.torch.stats("first").tensor_bytes == 0
    assert has_values(model, values)


def test_an_object_that_makes_its_tensors_lazily():
    class Holder:
        pass

    cache, layer = Holder(), Holder()
    cache.layers = [layer]
    vmm.torch.adopt(cache, "kv", contents="zero")
    layer.keys = filled(2 * MIB, 1)
    vmm.torch.pause("kv")
    vmm.torch.resume("kv")
    assert tag_of(layer.keys) == "kv"
    assert holds(layer.keys, 0)


def test_a_pause_never_moves_what_a_graph_may_have_captured():
    model = stack(1)
    vmm.torch.adopt(model, "a")
    model.source, target = filled(MIB, 5), filled(MIB, 0)
    graph, address = torch.cuda.CUDAGraph(), model.source.data_ptr()
    with torch.cuda.graph(graph):
        target.copy_(model.source)
        model.output = filled(MIB, 1)
    vmm.torch.pause()
    vmm.torch.resume()
    assert (model.source.data_ptr(), tag_of(model.output)) == (address, None)
    assert {row.kind: row.names for row in vmm.torch.audit().rows}["captured tensors"] == (
        "source",
    )
    graph.replay()
    assert holds(target, 5)
    del graph
    vmm.torch.pause()
    assert tag_of(model.source) == "a"


def test_later_tensors_stay_out_of_a_frozen_tag():
    model = stack(1)
    vmm.torch.adopt(model, "a", contents="frozen")
    model.cache = filled(MIB, 1)
    vmm.torch.pause()
    assert tag_of(model.cache) is None


def test_what_cannot_be_adopted_is_named():
    model = stack(1)
    model.foreign = torch.from_dlpack(vmm.torch.arena().allocate(MIB, "other"))
    with pytest.warns(RuntimeWarning, match="foreign: PyTorch does not own its memory"):
        vmm.torch.adopt(model, "a")
    with pytest.raises(vmm.InvalidArgument, match="not str"):
        vmm.torch.adopt("weights")
    vmm.torch.pause("a")
    for owner, tag in ((model, "b"), (stack(1), "a")):
        with pytest.raises(vmm.InvalidState, match='tag "a" is paused'):
            vmm.torch.adopt(owner, tag)


def test_an_owner_is_not_kept_alive_even_while_it_is_paused():
    model = stack()
    vmm.torch.adopt(model, "a")
    vmm.torch.pause()
    gone = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert gone() is None
    assert vmm.torch.resume().restored_bytes == 0


@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_DEVICES="2")
def test_a_module_on_two_devices():
    model = stack()
    model[1].to("cuda:1")
    vmm.torch.adopt(model, "a")
    vmm.torch.pause(device=1)
    assert [tag_of(layer.weight) for layer in model] == ["a", "a"]
    assert model[0].weight.cpu().shape == (1024, 1024)
    with pytest.raises(vmm.InvalidState):
        model[1].weight.cpu()


def test_an_audit_says_what_stays_and_why():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        filled(30 * MIB, 1)
    model = stack(2, 2048)
    vmm.torch.adopt(model[0], "first")
    vmm.torch.arena().update("second")
    filled(50 * MIB, 1)

    audit = vmm.torch.audit(model, tags="second")
    rows = {row.kind: row for row in audit.rows}
    assert rows["tensors"].names == ("1.weight", "1.bias")
    assert 16 * MIB < rows["tensors"].size < 17 * MIB
    assert (rows["other tags"].names, rows["other tags"].size) == (("first",), 18 * MIB)
    assert rows["graphs and MemPools"].size == 30 * MIB
    assert "1.weight, 1.bias" in str(audit)

    vmm.torch.pause("second")
    outside_pools = torch.cuda.memory_reserved() - (18 + 30) * MIB
    assert rows["tensors"].size + rows["PyTorch's cache"].size == outside_pools


def test_the_rows_of_an_audit_add_up_to_the_drivers_figure(monkeypatch):
    model = stack(2, 2048)
    vmm.torch.adopt(model[0], "first")
    vmm.torch.arena().update("second")
    filled(50 * MIB, 1)
    free, total = torch.cuda.mem_get_info()
    # Other processes change the figure from one call to the next.
    monkeypatch.setattr(vmm.Device, "memory_info", lambda self: (free, total))
    audit, reserved = vmm.torch.audit(tags="second"), torch.cuda.memory_reserved()
    vmm.torch.pause("second")
    given_back = reserved - torch.cuda.memory_reserved()
    assert sum(row.size for row in audit.rows) == total - free - given_back


def test_graphs_of_the_compiler_hold_no_tensor_back_and_are_captured_again():
    model, inputs = stack(1), torch.ones(1, 1024).cuda()
    vmm.torch.adopt(model, "a")
    model.register_buffer("later", filled(4 * MIB, 3))
    compiled = torch.compile(lambda x: (model(x), model.later.clone()), backend="cudagraphs")
    for value in (4, 5):
        with torch.no_grad():
            model.later.copy_(torch.full_like(model.later, value, device="cpu"))
            for _ in range(3):
                torch.compiler.cudagraph_mark_step_begin()
                assert holds(compiled(inputs)[1], value)
        assert "compiled graphs" in [row.kind for row in vmm.torch.audit().rows]
        vmm.torch.pause()
        vmm.torch.resume()
        assert tag_of(model.later) == "a"


def test_an_audit_tells_the_compilers_pool_with_nothing_adopted_and_works_on_any_thread():
    compiled, inputs = torch.compile(torch.clone, backend="cudagraphs"), filled(4 * MIB, 1)
    for _ in range(3):
        compiled(inputs)
    assert "compiled graphs" in str(vmm.torch.audit())
    with ThreadPoolExecutor() as pool:
        assert "graphs" in str(pool.submit(vmm.torch.audit).result())
