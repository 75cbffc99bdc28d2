"""The module with PyTorch, as existing scripts use it."""

import ctypes
import sys
import threading

import pytest

import vmm
from torch_memory_saver import torch_memory_saver as saver

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
in_both_modes = pytest.mark.parametrize(
    "mode", ["torch", pytest.param("preload", marks=pytest.mark.preload)]
)

MIB = 1 << 20


def filled(size, value):
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def is_pausable(tensor):
    return vmm.Arena.of_process().find(tensor.data_ptr()) is not None


def stats():
    return vmm.Arena.of_process().stats()


@in_both_modes
def test_tags_pause_apart_and_mix_backups(mode, tmp_path):
    saver.hook_mode = mode
    saver.set_disk_backup_dir(str(tmp_path / "new"))
    saver.hook_mode = mode
    with saver.region("a"):
        filled(32 * MIB, 0)
        with saver.region("b"):
            other = filled(32 * MIB, 1)
        discarded = filled(100, 2)
    with saver.region("a", enable_cpu_backup=True, cpu_backup_backend="mmap"):
        on_host = filled(32 * MIB, 3)
    with saver.region("a", enable_disk_backup=True):
        on_disk = filled(32 * MIB, 4)
    saver.pause("a")
    saver.pause("a")
    assert (stats().resident_bytes, stats().backup_bytes, stats().disk_bytes) == (32 * MIB,) * 3
    assert holds(other, 1)
    with pytest.raises(RuntimeError, match="is paused"), saver.region("a"):
        filled(100, 5)
    saver.resume("")
    assert holds(on_host, 3)
    assert holds(on_disk, 4)
    assert holds(discarded.fill_(6), 6)
    saver.pause()
    sys.left_for_exit = on_host


@in_both_modes
def test_a_graph_replays_after_a_pause(mode):
    saver.hook_mode = mode
    source, graph = filled(32 * MIB, 1), torch.cuda.CUDAGraph()
    with saver.cuda_graph(graph, pool=torch.cuda.graph_pool_handle(), tag="graph"):
        result = (source + 1) * 2
    saver.pause("graph")
    assert (stats().resident_bytes, stats().paused_bytes) == (0, 64 * MIB)
    saver.resume("graph")
    graph.replay()
    assert holds(result, 4)


@in_both_modes
@pytest.mark.isolated(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
def test_the_margin_and_disable_work_inside_a_region(mode):
    saver.hook_mode = mode
    with saver.region():
        saver.memory_margin_bytes = 1 << 50
        with pytest.raises(torch.OutOfMemoryError):
            filled(32 * MIB, 1)
        saver.memory_margin_bytes = 0
        with saver.disable():
            ordinary = filled(32 * MIB, 2)
        pausable = filled(32 * MIB, 3)
    assert (is_pausable(ordinary), is_pausable(pausable)) == (False, True)
    saver.pause()
    assert holds(ordinary, 2)


@pytest.mark.parametrize(
    "packed", [False, pytest.param(True, marks=pytest.mark.isolated(VMM_DETECT_AND_PACK="1"))]
)
def test_the_backup_of_a_view_can_be_read(packed):
    saver.hook_mode = "torch"
    saver.retain_cpu_backup = True
    with saver.region(enable_cpu_backup=True):
        weights = torch.randn(6144, 8192, dtype=torch.bfloat16, device="cuda")
    with saver.region():
        discarded = filled(100, 1)
    expected = weights.cpu()
    assert saver.get_cpu_backup(weights) is None
    saver.pause()
    assert (stats().backup_bytes < weights.nbytes) == packed
    assert saver.get_cpu_backup(discarded) is None
    for view in (lambda t: t, lambda t: t[7:9], lambda t: t.T[5, 1:]):
        for zero_copy in (False, True):
            assert torch.equal(saver.get_cpu_backup(view(weights), zero_copy), view(expected))
    saver.resume()
    assert stats().backup_bytes > 0
    assert torch.equal(weights.cpu(), expected)


@pytest.mark.preload
@pytest.mark.isolated(TMS_INIT_ENABLE="1", TMS_INIT_ENABLE_CPU_BACKUP="1")
def test_a_whole_process_pauses_and_works_on_in_disable():
    made = [filled(64 * MIB, 1), filled(100, 2)]
    thread = threading.Thread(target=lambda: made.append(filled(32 * MIB, 3)))
    thread.start()
    thread.join()
    assert all(map(is_pausable, made))
    for _ in range(2):
        saver.pause()
        assert (stats().resident_bytes, stats().paused_bytes) == (0, 98 * MIB)
        reserved = torch.cuda.memory_reserved()
        with saver.disable():
            assert holds(filled(64 * MIB, 4), 4)
        assert torch.cuda.memory_reserved() == reserved
        assert holds(filled(100, 5), 5)
        saver.resume()
        assert all(map(holds, made, (1, 2, 3)))
    assert is_pausable(filled(128 * MIB, 6))
    saver.pause()
    sys.left_for_exit = made, torch.cuda.MemPool()


@pytest.mark.preload
def test_programs_reach_the_runtime_and_the_symbols_through_ctypes():
    torch.cuda.init()
    process, data = ctypes.CDLL(None), ctypes.c_void_p()
    vendor = "hip" if torch.version.hip else "cuda"
    malloc, memset, free = (
        getattr(process, vendor + name) for name in ("Malloc", "Memset", "Free")
    )
    assert saver._impl is None
    saver._ensure_initialized()
    with saver.region(enable_cpu_backup=True):
        assert saver._impl._binary_wrapper.cdll.tms_get_interesting_region()
        assert malloc(ctypes.byref(data), ctypes.c_size_t(4 * MIB)) == 0
    assert memset(data, 7, ctypes.c_size_t(4 * MIB)) == 0
    assert process.tms_pause(None) == 0
    assert vmm.Arena.of_process().read_backup(data.value, 2) == b"\7\7"
    assert process.tms_resume(None) == free(data) == 0
    assert stats().live_buffers == 0
