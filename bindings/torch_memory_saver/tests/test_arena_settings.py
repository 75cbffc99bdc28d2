"""What a program has set through vmm is not undone by the drop-in."""

import pytest
from support import MIB, filled, holds, torch

import vmm
from torch_memory_saver import torch_memory_saver as saver

pytestmark = pytest.mark.gpu


@pytest.mark.fills_device
def test_an_arenas_margin_outlasts_a_region_and_a_resume():
    arena = vmm.Arena.of_process()
    half = torch.cuda.mem_get_info()[0] // 2
    arena.set_margin(half)
    with saver.region(enable_cpu_backup=True):
        tensor = filled(4 * MIB, 1)
    with pytest.raises(vmm.OutOfMemory):
        arena.allocate(half + 64 * MIB, "other")
    saver.pause()
    saver.resume()
    with pytest.raises(vmm.OutOfMemory):
        arena.allocate(half + 64 * MIB, "other")
    assert holds(tensor, 1)


def test_a_tags_hooks_and_options_outlast_a_region_and_a_pause():
    arena, calls = vmm.Arena.of_process(), []
    arena.update("w/discard", before_unmap=lambda: calls.append("before"))
    with saver.region("w"):
        tensor = filled(4 * MIB, 1)
    arena.update("w/discard", contents="keep", after_remap=lambda: calls.append("after"))
    saver.pause()
    saver.resume()
    assert calls == ["before", "after"]
    assert holds(tensor, 1)
