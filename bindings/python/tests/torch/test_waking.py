"""Using memory that is on its way back."""

import asyncio
import copy
import io
import threading
from concurrent import futures

import pytest
from support import MIB, filled, holds, torch
from tensors import has_values, stack, values_of

import vmm.torch
from vmm.torch._guards import tags
from vmm.torch._internals.tensors import storage_on

pytestmark = pytest.mark.gpu


class Gate:
    """Holds the arena's next wake back, before it has loaded anything."""

    def __init__(self):
        self._is_open = threading.Event()
        self._is_open.set()
        vmm.torch.arena(tracer=(lambda name: self._is_open.wait(30), lambda: None))

    def close(self):
        self._is_open.clear()

    def open(self):
        self._is_open.set()

    def result_after_waiting(self, use):
        with futures.ThreadPoolExecutor() as pool:
            using = pool.submit(use)
            try:
                with pytest.raises(futures.TimeoutError):
                    using.result(0.1)
            finally:
                self.open()
            return using.result()


def adopted():
    tensor = filled(4 * MIB, 7)
    vmm.torch.adopt(tensor, "a")
    return tensor


def of_a_region():
    with vmm.torch.region("a"):
        return filled(4 * MIB, 7)


def grown():
    return (
        vmm.torch.GrowableTensor((4 * MIB,), "a", dtype=torch.uint8)
        .resize(MIB)
        .copy_(filled(MIB, 7))
    )


def of_the_arena():
    buffer = vmm.torch.arena().allocate(4 * MIB, "a")
    buffer.fill(7)
    return torch.from_dlpack(buffer)


@pytest.mark.parametrize("make", [adopted, of_a_region, grown, of_the_arena])
@pytest.mark.parametrize("through", [lambda: vmm.torch, vmm.torch.arena], ids=["torch", "arena"])
def test_a_tensor_waits_for_its_bytes_whoever_made_it(make, through):
    gate, tensor = Gate(), make()
    through().pause("a")
    gate.close()
    transfer = through().resume_async("a")
    assert gate.result_after_waiting(lambda: holds(tensor[-4096:], 7))
    transfer.wait()
    assert type(tensor) is torch.Tensor


def test_a_view_that_cannot_wait_raises_until_the_wake_has_ended():
    gate, tensor = Gate(), adopted()
    view = tensor[100:]
    vmm.torch.pause()
    gate.close()
    transfer = vmm.torch.resume_async()
    with pytest.raises(vmm.InvalidState, match='tag "a" is being resumed'):
        view.cpu()
    gate.open()
    transfer.wait()
    assert holds(view, 7)


def test_the_call_itself_waits_for_what_another_library_can_read():
    gate, tensor = Gate(), adopted()
    capsule = tensor.__dlpack__()
    vmm.torch.pause()
    gate.close()
    gate.result_after_waiting(vmm.torch.resume_async)
    assert holds(torch.from_dlpack(capsule), 7)


def test_the_call_itself_waits_for_memory_that_has_no_tensor():
    gate = Gate()
    with vmm.torch.region("a"):
        block = storage_on(None, torch.cuda.caching_allocator_alloc(MIB), MIB, 0).copy_(
            filled(MIB, 7).untyped_storage()
        )
    address = block.data_ptr()
    del block
    vmm.torch.pause()
    gate.close()
    gate.result_after_waiting(vmm.torch.resume_async)
    assert set(storage_on(None, address, MIB, 0).cpu().tolist()) == {7}


def test_a_graph_that_is_captured_during_a_wake_is_guarded_like_any_other():
    has_arrived, may_end, graph = adopted(), threading.Event(), torch.cuda.CUDAGraph()
    vmm.torch.pause()
    guard = tags.guard_of(0, "a")
    guard.end_change = lambda: (may_end.wait(30), type(guard).end_change(guard))
    transfer = vmm.torch.resume_async()
    assert holds(has_arrived, 7)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        has_arrived.clone()
    may_end.set()
    transfer.wait()
    vmm.torch.pause()
    with pytest.raises(vmm.InvalidState, match='"a"'):
        graph.replay()


def test_a_region_with_other_contents_waits_for_the_wake():
    gate, tensor = Gate(), adopted()
    vmm.torch.pause()
    gate.close()
    vmm.torch.resume_async()
    gate.result_after_waiting(lambda: vmm.torch.region("a", contents="zero")(filled)(MIB, 1))
    assert holds(tensor, 7)


def test_a_stream_can_be_held_back_by_address():
    tensor = of_a_region()
    address, stream = tensor.data_ptr(), torch.cuda.Stream()
    vmm.torch.pause()
    transfer = vmm.torch.resume_async()
    transfer.block(stream.cuda_stream, tensor.data_ptr(), tensor.nbytes)
    with torch.cuda.stream(stream):
        assert (holds(tensor, 7), tensor.data_ptr()) == (True, address)


def through_pickle(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"vmm" not in file.getvalue()[:20000]
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
@pytest.mark.parametrize("is_waking", [True, False])
def test_a_copy_is_a_model_of_its_own(duplicate, is_waking):
    gate, model = Gate(), torch.nn.Sequential(stack(), torch.nn.BatchNorm1d(1024).cuda()).eval()
    model[0].register_forward_pre_hook(ignore)
    if duplicate is copy.deepcopy:  # PyTorch cannot pickle such a module.
        torch.nn.utils.parametrize.register_parametrization(
            model[0][0], "bias", torch.nn.Identity()
        )
    values = values_of(model)
    vmm.torch.adopt(model, "a")
    vmm.torch.pause()
    if is_waking:
        gate.close()
        vmm.torch.resume_async()
        twin = gate.result_after_waiting(lambda: duplicate(model))
    else:
        vmm.torch.resume_async().wait()
        twin = duplicate(model)
    vmm.torch.pause()
    twin(torch.ones(2, 1024).cuda())
    assert has_values(twin, values)
    assert {type(parameter) for parameter in twin.parameters()} == {torch.nn.Parameter}
    assert sum(len(module._forward_pre_hooks) for module in twin.modules()) == 1


def ignore(module, inputs):
    pass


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
