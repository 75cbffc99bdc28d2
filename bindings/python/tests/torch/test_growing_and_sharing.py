"""Tensors that grow in place, and tensors that two processes have."""

import gc
import pickle

import pytest
from support import MIB, fill, filled, holds, torch
from tensors import has_values, resident_bytes, stack, values_of

import vmm.torch
from vmm.torch._internals.tensors import empty_tensor, storage_on

pytestmark = pytest.mark.gpu


def test_a_tensor_grows_and_shrinks_at_one_address_and_pauses():
    cache = vmm.torch.GrowableTensor((1 << 20, 2, MIB // 2), "kv", dtype=torch.uint8)
    tensor = cache.tensor
    assert (tensor.shape, resident_bytes()) == ((0, 2, MIB // 2), 0)
    address = fill(cache.resize(3), 1).data_ptr()
    with torch.inference_mode():
        fill(cache.resize(10)[3:], 2)
    vmm.torch.pause()
    with pytest.raises(vmm.InvalidState, match='"kv"'):
        cache.resize(20)
    assert vmm.torch.resume().restored_bytes == 10 * MIB
    assert holds(tensor[3:], 2)

    assert cache.resize(2) is tensor
    assert (tensor.data_ptr(), len(tensor), resident_bytes()) == (address, 2, 2 * MIB)
    view = tensor[1]
    del cache, tensor
    gc.collect()
    assert holds(view, 1)
    del view
    assert vmm.torch.stats().live_buffers == 0


def test_a_tensor_that_cannot_grow_stays_as_it_was():
    vmm.torch.arena(quota=vmm.Quota(4 * MIB))
    cache = vmm.torch.GrowableTensor((8, MIB), dtype=torch.uint8)
    fill(cache.resize(2), 1)
    with pytest.raises(vmm.torch.OutOfMemory):
        cache.resize(8)
    for wrong in (lambda: cache.resize(9), lambda: vmm.torch.GrowableTensor((4, 0))):
        with pytest.raises(vmm.InvalidArgument):
            wrong()
    assert len(cache.tensor) == 2
    assert holds(cache.tensor, 1)


def infer(trainer):
    """The other process. It answers each order with the weights that it sees, or with an error."""
    shared = trainer.recv()
    model = stack(device="meta")
    model.load_state_dict(shared.open(), assign=True)
    while order := trainer.recv():
        try:
            getattr(shared, order)()
            answer = None if order == "pause" else model[1].weight[0, :4].tolist()
        except vmm.Error as error:
            answer = str(error)
        trainer.send((answer, resident_bytes(), torch.cuda.memory_allocated()))


def test_a_trainer_hands_its_weights_to_another_process_and_both_sleep():
    context = torch.multiprocessing.get_context("spawn")
    engine, theirs = context.Pipe()
    process = context.Process(target=infer, args=(theirs,), daemon=True)
    process.start()
    theirs.close()

    def ask(order):
        engine.send(order)
        answer, *copied_bytes = engine.recv()
        assert copied_bytes == [0, 0]
        return answer

    model = stack()
    vmm.torch.arena().set_properties("weights", shareable=True)
    vmm.torch.adopt(model, "weights")
    engine.send(vmm.torch.share(model))
    for value in (1.0, 2.0):
        model[1].weight.data.copy_(torch.full((1024, 1024), value))
        assert ask("open") == [value] * 4
        with pytest.raises(vmm.InvalidState, match="exported"):
            vmm.torch.pause()
        ask("pause")
        vmm.torch.pause()
        assert 'tag "weights" is paused' in ask("resume")
        vmm.torch.resume()
        assert ask("resume") == [value] * 4
    process.kill()
    process.join()
    assert vmm.torch.pause().released_bytes > 0


def test_shared_tensors_keep_their_views_and_refuse_use_while_paused():
    vmm.torch.arena().set_properties("a", shareable=True)
    with vmm.torch.region("a"):
        whole = torch.arange(24, dtype=torch.int16).cuda().view(4, 6)
        tensors = {"whole": whole, "row": whole[2], "turned": whole.T, "empty": whole[:0]}
    shared = pickle.loads(pickle.dumps(vmm.torch.share(tensors, writable=True)))
    opened = shared.open()
    for name, tensor in tensors.items():
        assert torch.equal(opened[name].cpu(), tensor.cpu())
    opened["row"].copy_(torch.zeros(6, dtype=torch.int16))
    assert holds(whole[2], 0)

    shared.pause()
    with pytest.raises(vmm.InvalidState, match="paused"):
        opened["row"].cpu()
    del whole, tensors, tensor
    with pytest.raises(vmm.InvalidState, match="freed or moved"):
        shared.resume()


def test_what_cannot_be_shared_is_named():
    model = stack(1)
    with pytest.raises(vmm.InvalidArgument, match=r"'0\.weight' cannot be shared.*no tag"):
        vmm.torch.share(model)
    with pytest.raises(vmm.InvalidArgument, match="not a GPU"):
        vmm.torch.share(values_of(model))
    with vmm.torch.region("private"):
        tensor = filled(MIB, 1)
    with pytest.raises(vmm.InvalidState, match='"private" is not shareable'):
        vmm.torch.share({"x": tensor})
    with pytest.raises(vmm.InvalidArgument, match="dictionary of tensors, and not Tensor"):
        vmm.torch.share(tensor)
    with pytest.raises(vmm.InvalidArgument, match=r"'step' cannot be shared.*no tensor"):
        vmm.torch.share({"x": tensor, "step": 1})


def test_the_owner_hears_that_growable_and_streamed_tensors_cannot_be_shared():
    vmm.torch.arena().set_properties("a", shareable=True)
    cache, model = vmm.torch.GrowableTensor((2, MIB), "a"), stack(device="cpu")
    with vmm.torch.region("a"):
        plain = filled(MIB, 1)
    with pytest.raises(vmm.InvalidState, match=r"'cache' cannot be shared.*growable"):
        vmm.torch.share({"cache": cache.resize(2), "plain": plain})
    vmm.torch.stream_weights(model, "1GiB", "a")
    with pytest.raises(vmm.InvalidArgument, match=r"'0\.weight' cannot be shared.*streamed"):
        vmm.torch.share(model)
    vmm.torch.pause("a")  # No export is left.


def all_that_a_receiver_maps(shared):
    receiver = pickle.loads(pickle.dumps(shared))
    receiver.open()
    maps = [storage_on(each, each.data, each.size, 0) for each in receiver._imports]
    return receiver, lambda: {
        value
        for storage in maps
        for value in empty_tensor(torch.uint8, 0).set_(storage).cpu().unique().tolist()
    }


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_receiver_can_map_nothing_but_what_was_shared(is_frozen):
    vmm.torch.arena().set_properties("a", shareable=True)
    with vmm.torch.region("a"):
        filled(18 * MIB, 4)  # It leaves its bytes in a free block.
        public = {"small": filled(1000, 1), "large": filled(2 * MIB + 1, 2)}
        private = filled(1000, 3)
    if is_frozen:
        vmm.torch.freeze("a")
    receiver, values = all_that_a_receiver_maps(vmm.torch.share(public))
    assert vmm.torch.arena().is_frozen("a") == is_frozen
    assert values() == {0, 1, 2}

    vmm.torch.arena().unfreeze("a")
    del public["small"]
    with vmm.torch.region("a"):
        later = [filled(size, 5) for size in (1000, 1000, 2 * MIB)]
    torch.cuda.synchronize()
    assert values() == {0, 1, 2}
    assert (holds(private, 3), holds(later[0], 5)) == (True, True)
    assert holds(receiver.open()["large"], 2)


def test_a_captured_tensor_is_shared_only_with_its_neighbours():
    vmm.torch.arena().set_properties("a", shareable=True)
    model, graph = stack(2), torch.cuda.CUDAGraph()
    model.register_buffer("table", filled(1000, 1), persistent=False)
    vmm.torch.adopt(model, "a")
    with torch.cuda.graph(graph):
        model[0].bias.clone()
    with pytest.raises(vmm.InvalidState, match=r"'bias' lies beside.*a graph"):
        vmm.torch.share({"bias": model[0].bias})
    assert len(vmm.torch.share(model).open()) == 4


def test_a_model_and_a_graph_on_shared_tensors_name_the_owners_tag_while_paused():
    vmm.torch.arena().set_properties("weights", shareable=True)
    owner, receiver, graph = stack(1), stack(1, device="meta"), torch.cuda.CUDAGraph()
    vmm.torch.adopt(owner, "weights")
    shared = vmm.torch.share(owner)
    receiver.load_state_dict(shared.open(), assign=True)
    with torch.cuda.graph(graph):
        receiver[0].weight.detach().clone()
    shared.pause()
    for use in (lambda: receiver(torch.ones(1, 1024).cuda()), graph.replay):
        with pytest.raises(vmm.InvalidState, match='tag "weights" are paused'):
            use()
    shared.resume()
    graph.replay()
    assert has_values(receiver, values_of(owner))


def test_a_part_of_a_tensor_or_of_an_earlier_share_is_refused():
    vmm.torch.arena().set_properties("a", shareable=True)
    with vmm.torch.region("a"):
        flat, other = filled(4096, 1), filled(4096, 2)
    for part in (flat[:16], flat[16:], flat[::2], flat.view(64, 64)[:, :32]):
        with pytest.raises(vmm.InvalidArgument, match="'x' is a part of a larger tensor"):
            vmm.torch.share({"x": part})
    first = vmm.torch.share({"head": flat[:16], "tail": flat[16:], "other": other.view(64, 64).T})
    with pytest.raises(vmm.InvalidState, match="has been shared"):
        vmm.torch.share({"other": other})
    assert holds(first.open()["other"], 2)
