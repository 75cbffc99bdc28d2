"""More modules than fit."""

import asyncio
import random
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB, filled, holds, torch
from tensors import has_values, stack, tag_of, values_of

import vmm.torch

pytestmark = pytest.mark.gpu


def serve(names, room=40 * MIB):
    """Each model takes 34 MiB, and starts on the CPU."""
    vmm.torch.arena(quota=vmm.Quota(room))
    residency = vmm.torch.Residency()
    models = {name: stack(2, 2048, "cpu") for name in names}
    values = {name: values_of(model) for name, model in models.items()}
    for name, model in models.items():
        residency.add(name, model)
    return residency, models, values


@pytest.mark.parametrize("streamed", [False, True])
def test_threads_take_turns_with_models_that_do_not_fit_together(streamed):
    residency, models, values = serve("abc", 72 * MIB)
    inputs = torch.ones(1, 2048).cuda()

    def request(seed):
        name = random.Random(seed).choice("abc")
        with residency.acquire(name, streamed=streamed), torch.no_grad():
            models[name](inputs)
            return has_values(models[name], values[name])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(request, range(40)))
    assert sum(residency.stats(name).wakes for name in "abc") > 3
    assert sum(residency.stats(name).leases for name in "abc") == 0


def test_a_model_cannot_be_used_without_a_lease_or_paused_with_one():
    residency, models, values = serve("a")
    for use in (models["a"].cpu, lambda: vmm.torch.adopt(stack(1), "a")):
        with pytest.raises(vmm.InvalidState, match=r'tag "a".*acquire\("a"\)'):
            use()
    with residency.acquire("a"):
        with pytest.raises(vmm.InvalidState, match="lease"):
            vmm.torch.pause()
        with residency.acquire("a"):
            pass
        assert has_values(models["a"], values["a"])
    residency.remove("a")
    assert has_values(models["a"], values["a"])
    with pytest.raises(vmm.InvalidArgument, match='no model "a"'):
        residency.acquire("a")


def test_a_model_has_several_tags_and_what_it_makes_under_a_lease():
    residency, model, cache = vmm.torch.Residency(), stack(), filled(MIB, 1)
    vmm.torch.adopt(cache, "chat/kv", contents="zero")
    residency.add("chat", model, tags=["chat", "chat/kv"])
    with residency.acquire("chat"):
        model.table = filled(MIB, 2)
    residency.sleep("chat")
    assert (tag_of(model.table), vmm.torch.stats().resident_bytes) == ("chat", 0)
    with residency.acquire("chat"):
        assert holds(cache, 0)
        assert holds(model.table, 2)


def test_a_model_that_can_never_fit_is_not_added():
    residency, models, values = serve("a")
    with pytest.raises(torch.OutOfMemoryError):
        residency.add("large", stack(3, 2048, "cpu"))
    assert residency.models() == ["a"]
    with residency.acquire("a"):
        assert has_values(models["a"], values["a"])


def test_tasks_wait_for_models_without_holding_up_the_loop():
    residency, models, values = serve("ab")

    async def request(name):
        async with residency.acquire(name, timeout=60):
            await asyncio.sleep(0.001)
            return has_values(models[name], values[name])

    async def main():
        async with residency.acquire("a"):
            cancelled = asyncio.create_task(request("b"))
            while residency.stats("b").waiters == 0:
                await asyncio.sleep(0.001)
            cancelled.cancel()
            with pytest.raises(asyncio.CancelledError):
                await cancelled
        return await asyncio.gather(*map(request, "ab" * 20))

    assert all(asyncio.run(main()))
    assert residency.stats("b").leases == 0


def test_it_keeps_backups_by_default_and_leaves_options_that_were_given():
    residency, arena = vmm.torch.Residency(), vmm.torch.arena()
    arena.configure("configured", retain=True)
    residency.add("plain", stack(1))
    residency.add("configured", stack(1))
    residency.add("small host", stack(1), retain=False, priority=2)
    residency.add("cache", stack(1), contents="zero")
    options = {name: arena.options(name) for name in residency.models()}
    has_kernels = arena.device.has_kernels
    assert {name: (each["retain"], each["detect_changes"]) for name, each in options.items()} == {
        "plain": (True, has_kernels),
        "configured": (True, False),
        "small host": (False, False),
        "cache": (False, False),
    }
    assert arena.contents("cache") == "zero"


def test_weights_that_are_written_under_a_lease_survive_at_the_defaults():
    residency, models, values = serve("ab")
    for step in range(3):
        for name, model in models.items():
            with residency.acquire(name):
                assert has_values(model, values[name])
                values[name]["1.weight"][step] = step
                model.load_state_dict(values[name])


@pytest.mark.kernels
def test_a_later_eviction_of_an_unchanged_model_copies_nothing():
    residency, _models, _ = serve("ab")
    for name in "abab":
        with residency.acquire(name):
            pass
    saved = residency.stats("a").saved_bytes
    for name in "ab":
        with residency.acquire(name):
            pass
    assert residency.stats("a").saved_bytes == saved


def test_tensors_that_requests_replace_neither_stay_nor_are_saved():
    residency, model = vmm.torch.Residency(), stack(1)
    residency.add("a", model)
    for count in range(1, 7):
        with residency.acquire("a"):
            model.cache = filled(count * 16 * MIB, count)
    assert vmm.torch.stats("a").resident_bytes <= (96 + 22) * MIB
    with residency.acquire("a"):
        model.cache = filled(96 * MIB, 9)
    assert tag_of(model.cache) == "a"
    with residency.acquire("a"):
        del model.cache
    residency.sleep("a")
    assert residency.stats("a").saved_bytes < 5 * MIB


def test_a_lease_walks_the_modules_only_if_they_may_have_other_tensors():
    class Counted(dict):
        walks = 0

        def items(self):
            Counted.walks += 1
            return super().items()

    residency, model, inputs = vmm.torch.Residency(), stack(), torch.ones(1, 1024).cuda()
    model.table = Counted()
    residency.add("a", model)
    for is_first in (True, False, False):
        with residency.acquire("a"), torch.no_grad():
            model(inputs)
        with residency.acquire("a"):
            pass
        if is_first:
            walks = Counted.walks
    assert Counted.walks == walks > 0


@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_MIB="150")
def test_an_idle_model_gives_way_to_activations():
    residency, models, values = serve("ab", vmm.UNLIMITED)
    with residency.acquire("a"):
        assert holds(filled(90 * MIB, 1), 1)
        assert not residency.stats("b").is_awake
        with pytest.raises(torch.OutOfMemoryError):
            filled(140 * MIB, 1)
    with residency.acquire("b"):
        assert has_values(models["b"], values["b"])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_models_share_an_encoder(device):
    vmm.torch.arena(quota=vmm.Quota(80 * MIB))
    residency, encoder = vmm.torch.Residency(), stack(1, 2048, device)
    models = {name: torch.nn.Sequential(encoder, stack(2, 2048, device)) for name in "abc"}
    values = {name: values_of(model) for name, model in models.items()}
    for name, model in models.items():
        residency.add(name, model)
    assert residency.models() == ["a", "b", "c"]
    for name in "abcacb":
        with residency.acquire(name):
            models[name](torch.ones(1, 2048).cuda())
            assert has_values(models[name], values[name])
    residency.remove("a")
    residency.sleep(["b", "c"])
    assert vmm.torch.stats().resident_bytes == vmm.torch.stats("a").resident_bytes
    with pytest.raises(vmm.InvalidState):
        encoder[0].weight.cpu()
    with residency.acquire("c", streamed=True):
        assert has_values(models["c"], values["c"])


def test_a_model_can_contain_another():
    residency, encoder = vmm.torch.Residency(), stack(1)
    whole = torch.nn.Sequential(encoder, stack(1))
    values = values_of(whole)
    residency.add("encoder", encoder)
    residency.add("whole", whole)
    residency.sleep(None)
    with residency.acquire("whole"):
        assert has_values(whole, values)
    with pytest.raises(vmm.InvalidState, match='"whole" uses'):
        residency.remove("encoder")


def test_a_pipeline_is_added_with_all_its_modules():
    class Pipeline:
        def __init__(self):
            self.encoder, self.decoder = stack(1, device="cpu"), stack(1, device="cpu")
            self.device = torch.device("cpu")

    residency, pipeline = vmm.torch.Residency(), Pipeline()
    values = values_of(pipeline.decoder)
    residency.add("a", pipeline, idle_timeout="30s")
    assert {tag_of(m[0].weight) for m in (pipeline.encoder, pipeline.decoder)} == {"a"}
    assert pipeline.device.type == "cuda"
    residency.sleep("a")
    with residency.acquire("a"):
        assert has_values(pipeline.decoder, values)


def test_the_state_dict_of_a_model_can_be_read_with_no_lease():
    residency, models, values = serve("ab", 56 * MIB)
    for _ in range(2):
        assert all(has_values(models[name], values[name]) for name in "ab")
        residency.sleep(None)
    assert vmm.torch.stats().resident_bytes == 0


def test_configure_changes_only_what_it_names():
    residency, _models, _ = serve("ab")
    residency.configure("b", pinned=True)
    residency.configure("b", priority=1)
    with pytest.raises(vmm.OutOfMemory), residency.acquire("a"):
        pass


def test_an_eviction_waits_for_another_threads_capture():
    residency, models, values = serve("ab")
    target, source, graph = filled(MIB, 0), filled(MIB, 1), torch.cuda.CUDAGraph()

    def request():
        with residency.acquire("a"):
            return has_values(models["a"], values["a"])

    with ThreadPoolExecutor() as pool:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            requesting = pool.submit(request)
            with pytest.raises(futures.TimeoutError):
                requesting.result(0.3)
            target.copy_(source)
        assert requesting.result()
    graph.replay()
    assert holds(target, 1)
