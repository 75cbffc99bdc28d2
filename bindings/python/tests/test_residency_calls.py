"""A residency's calls for several models, and for room outside the arena."""

import pytest

import vmm

MIB = 1 << 20


def awake_models(names, backend="host", size=4 * MIB):
    residency = vmm.Residency(vmm.Arena(backend=backend))
    buffers = {}
    for name in names:
        residency.add(name, name)
        with residency.acquire(name):
            buffers[name] = residency.arena.allocate(size, name)
    return residency, buffers


def awake(residency):
    return [name for name in residency.models() if residency.stats(name).is_awake]


def test_sleep_and_prefetch_take_several_models():
    residency, _buffers = awake_models(["chat", "coder", "vision"])
    with pytest.raises(vmm.InvalidArgument, match='no model "code"'):
        residency.sleep(["chat", "code"])
    assert awake(residency) == ["chat", "coder", "vision"]
    residency.sleep({"chat", "coder"})
    assert awake(residency) == ["vision"]
    residency.sleep(None)
    assert awake(residency) == []
    residency.prefetch(("chat", "vision"))
    residency.acquire("vision").end()  # Wakes run in order.
    assert awake(residency) == ["chat", "vision"]


def test_make_room_evicts_nothing_that_is_not_needed_or_not_enough():
    residency, _buffers = awake_models(["chat"])
    assert residency.make_room("1KiB") == 0
    assert residency.make_room("1000TiB") == 0
    assert awake(residency) == ["chat"]


@pytest.mark.gpu
@pytest.mark.fills_device
def test_make_room_takes_what_the_device_lacks_from_an_idle_model():
    residency, _buffers = awake_models(["chat"], "gpu", 1024 * MIB)
    wanted = residency.arena.device.memory_info().free + 300 * MIB
    with residency.acquire("chat"):
        assert residency.make_room(wanted) == 0
    assert 300 * MIB <= residency.make_room(wanted) < 1024 * MIB
    assert residency.arena.device.memory_info().free >= wanted
