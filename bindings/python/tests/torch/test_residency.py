"""More modules than fit."""

import asyncio
import random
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
    for use in (models["a"].state_dict, lambda: vmm.torch.adopt(stack(1), "a")):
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
