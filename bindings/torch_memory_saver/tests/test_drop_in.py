"""The module with PyTorch, as existing scripts use it."""

import asyncio
import contextlib
import ctypes
import importlib
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from support import MIB, filled, holds, is_rdma_capable, torch
from tensors import Product, empty, resident_bytes, stats, tag_of

import vmm
from torch_memory_saver import torch_memory_saver as saver

pytestmark = pytest.mark.gpu
in_both_modes = pytest.mark.parametrize(
    "mode", ["torch", pytest.param("preload", marks=pytest.mark.preload)]
)


def is_pausable(tensor):
    return tag_of(tensor) is not None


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
    assert holds(discarded.copy_(filled(100, 6)), 6)
    saver.pause()
    sys.left_for_exit = on_host


@in_both_modes
@pytest.mark.kernels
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
    "packed",
    [
        False,
        pytest.param(
            True, marks=[pytest.mark.isolated(VMM_DETECT_AND_PACK="1"), pytest.mark.kernels]
        ),
    ],
)
def test_the_backup_of_a_view_can_be_read(packed):
    saver.hook_mode = "torch"
    saver.retain_cpu_backup = True
    with saver.region(enable_cpu_backup=True):
        weights = torch.randn(6144, 8192, dtype=torch.bfloat16).cuda()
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


@pytest.mark.preload
@pytest.mark.parametrize("tagged_first", [False, True])
def test_graphs_with_and_without_the_saver_share_the_pool_that_they_name(tagged_first):
    pool, plain, tagged = torch.cuda.graph_pool_handle(), *(torch.cuda.CUDAGraph() for _ in "ab")
    captures = [(torch.cuda.graph, plain), (saver.cuda_graph, tagged)]
    results = {}
    for capture, graph in reversed(captures) if tagged_first else captures:
        with capture(graph, pool=pool):
            results[graph] = filled(32 * MIB, 1)
    assert plain.pool() == tagged.pool() == pool
    assert (tag_of(results[plain]), tag_of(results[tagged])) == (None, "default/discard")
    saver.pause()
    saver.resume()
    tagged.replay()
    assert holds(results[tagged], 1)
    results.clear()
    plain.reset()
    tagged.reset()
    torch.cuda.empty_cache()
    assert resident_bytes() == 0


@pytest.mark.preload
def test_a_plain_graph_inside_a_region_is_pausable():
    product, graph = Product(), torch.cuda.CUDAGraph()
    product()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with saver.region("graph"), torch.cuda.graph(graph):
            result = filled(32 * MIB, 1), product()
    saver.pause("graph")
    assert (tag_of(result[0]), resident_bytes()) == ("graph/discard", 0)
    saver.resume("graph")
    graph.replay()
    assert holds(result[0], 1)


@in_both_modes
def test_regions_follow_tasks_and_can_hold_for_all_threads(mode):
    async def make(tag, turns):
        with saver.region(tag) if tag else contextlib.nullcontext():
            for _ in range(turns):
                await asyncio.sleep(0)
            return empty(32 * MIB)

    async def main():
        return await asyncio.gather(make("a", 2), make(None, 1), make("b", 3))

    made = asyncio.run(main())
    with saver.region("c", enable_cpu_backup=True, all_threads=True), ThreadPoolExecutor() as pool:
        made.append(pool.submit(empty, 32 * MIB).result())
    made.append(empty(32 * MIB))
    assert [*map(tag_of, made)] == ["a/discard", None, "b/discard", "c/cpu", None]
    assert not saver._impl._binary_wrapper.cdll.tms_get_interesting_region()


@in_both_modes
def test_the_c_settings_hold_inside_a_region(mode):
    with saver.region("a"):
        cdll = saver._impl._binary_wrapper.cdll
        made = [empty(512)]
        cdll.tms_set_current_tag(b"b")
        with saver.disable():
            made.append(empty(512))
        made.append(empty(512))
        cdll.tms_set_interesting_region(False)
        made.append(empty(512))
    assert [*map(tag_of, made)] == ["a/discard", None, "b/discard", None]
    assert cdll.tms_get_current_tag() == b"default"


@pytest.mark.parametrize("given", ["backups", "~/backups"])
def test_the_directory_is_resolved_when_it_is_set(tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    saver.set_disk_backup_dir(given)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with saver.region(enable_disk_backup=True):
        tensor = filled(2 * MIB, 1)
    saver.pause()
    assert ((tmp_path / "backups").is_dir(), os.listdir()) == (True, [])
    saver.resume()
    assert holds(tensor, 1)


@pytest.mark.parametrize("pause", ["drop-in", "vmm.torch"])
def test_calls_that_read_no_bytes_work_while_paused(pause):
    with saver.region(enable_cpu_backup=True):
        tensor, dropped = filled(MIB, 1), filled(MIB, 2)
    (saver if pause == "drop-in" else importlib.import_module(pause)).pause()
    tensor.record_stream(torch.cuda.Stream())
    alias = empty(0).set_(tensor.untyped_storage())
    assert tensor.__cuda_array_interface__["data"][0] == alias.data_ptr()
    dropped.untyped_storage().resize_(0)
    saver.resume()
    assert holds(alias, 1)


def test_a_forked_child_reads_a_zero_copy_backup():
    with saver.region(enable_cpu_backup=True):
        tensors = [filled(512, 1), filled(70 * MIB, 2)]
    saver.pause()
    views = [saver.get_cpu_backup(each[1:], zero_copy=True).numpy() for each in tensors]
    if (child := os.fork()) == 0:
        os._exit(0 if (views[0] == 1).all() and (views[1] == 2).all() else 1)
    assert os.waitpid(child, 0)[1] == 0
    saver.resume()
    assert all(map(holds, tensors, (1, 2)))


def test_retaining_is_read_at_the_resume_and_keeps_the_backup_at_its_address():
    with saver.region(enable_cpu_backup=True):
        neighbour, tensor = filled(512, 0), filled(512, 1)
    saver.pause()
    address = saver.get_cpu_backup(tensor, zero_copy=True).data_ptr()
    saver.retain_cpu_backup = True
    saver.resume()
    del neighbour
    tensor.copy_(filled(512, 2))
    assert holds(saver.get_cpu_backup(tensor), 1)
    saver.pause()
    saver.resume()
    retained = saver.get_cpu_backup(tensor, zero_copy=True)
    assert (retained.data_ptr(), holds(retained, 2)) == (address, True)
    saver.pause()
    saver.retain_cpu_backup = False
    saver.resume()
    assert saver.get_cpu_backup(tensor) is None


def test_an_mmap_backup_has_left_the_process_when_the_resume_returns():
    with saver.region(enable_cpu_backup=True, cpu_backup_backend="mmap"):
        tensor = filled(256 * MIB, 1)
    saver.pause()
    backup = saver.get_cpu_backup(tensor, zero_copy=True).data_ptr()
    is_mapped = ctypes.CDLL(None).msync
    assert is_mapped(ctypes.c_void_p(backup), 1, os.O_WRONLY) == 0
    saver.resume()
    assert is_mapped(ctypes.c_void_p(backup), 1, os.O_WRONLY) != 0
    assert vmm.Arena.of_process().host_bytes() == 0


def test_a_resume_collects_blocks_that_were_shared_with_other_processes():
    vmm.Arena.of_process(quota=vmm.Quota("64MiB"))
    with saver.region("a"):
        tensor = empty(64 * MIB)
    saver.pause()
    with saver.region("b"):
        lingering = [empty(64 * MIB)]
    with mock.patch("torch.cuda.ipc_collect", lingering.clear):
        saver.resume("a")
    assert resident_bytes() == resident_bytes(tag_of(tensor)) == 64 * MIB


@pytest.mark.isolated(VMM_RENEW_ADDRESSES="1")
@pytest.mark.parametrize("opened_before", [False, True])
def test_renewing_addresses_takes_effect_or_is_reported(opened_before):
    if opened_before:
        vmm.Arena.of_process()
    with warnings.catch_warnings(record=True) as caught, saver.region():
        assert saver._impl._binary_wrapper.cdll.tms_vmm_missed_renewal(0) == opened_before
    assert any("no effect" in str(each.message) for each in caught) == opened_before


def test_a_program_can_put_its_own_saver_in_place():
    own = type(saver)()
    own.hook_mode = "torch"
    assert own._impl_ctor_kwargs == {"hook_mode": "torch"}
    own._impl = mock.MagicMock()
    del own._impl_ctor_kwargs
    own.hook_mode = "torch"
    with own.region("weights"):
        own.pause("weights")
    backup = {"enable_cpu_backup": False, "enable_disk_backup": False, "cpu_backup_backend": None}
    own._impl.region.assert_called_once_with(tag="weights", **backup)
    own._impl.pause.assert_called_once_with(tag="weights")


@pytest.mark.stand_in
@pytest.mark.parametrize(
    "supported", [True, pytest.param(False, marks=pytest.mark.isolated(VMM_CUDA_STAND_IN_RDMA="0"))]
)
def test_memory_is_rdma_capable_wherever_the_device_supports_it(supported):
    with saver.region():
        tensor = empty(MIB)
    saver.pause()
    saver.resume()
    assert is_rdma_capable(tensor) == supported


@pytest.mark.preload
@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_DEVICES="2")
def test_a_preloaded_region_covers_a_second_device_and_leaves_it_no_cache():
    with saver.region():
        inside = filled(512, 1, device="cuda:1")
    outside = filled(512, 2, device="cuda:1")
    saver.pause()
    assert (tag_of(inside), tag_of(outside), holds(outside, 2)) == ("default/discard", None, True)


@pytest.mark.preload
@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_DEVICES="2")
def test_two_devices_pause_and_resume_together_or_not_at_all():
    with saver.region(enable_cpu_backup=True):
        tensors = [filled(MIB, 1 + device, device=f"cuda:{device}") for device in range(2)]
    arenas = [vmm.Arena.of_process(device) for device in range(2)]

    def paused():
        return [arena.is_paused("default/cpu") for arena in arenas]

    arenas[1].set_max_host_bytes(0)
    with pytest.raises(vmm.OutOfMemory):
        saver.pause()
    assert paused() == [False, False]
    arenas[1].set_max_host_bytes(vmm.UNLIMITED)
    saver.pause()

    arenas[1].set_limit("default/cpu", 0)
    with pytest.raises(torch.OutOfMemoryError):
        saver.resume()
    assert paused() == [True, True]
    arenas[1].set_limit("default/cpu", vmm.UNLIMITED)
    saver.resume()
    assert holds(tensors[0], 1)
    assert holds(tensors[1], 2)
