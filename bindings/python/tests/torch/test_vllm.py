"""The vLLM plugin: on a model of vLLM's interface, and on vLLM itself if it is installed."""

import ctypes
import importlib.metadata
import os
import sys
import types
from unittest import mock

import pytest
from support import MIB, driver, filled, holds, torch
from tensors import resident_bytes, tag_of

import vmm.torch
import vmm.vllm

pytestmark = [pytest.mark.gpu, pytest.mark.isolated(VMM_VLLM="1")]

KEPT = ("weights", "runtime", "cudagraph")


class OldInterface:
    instance = None

    def use_memory_pool(self, tag=None): ...
    def sleep(self, offload_tags=None): ...
    def wake_up(self, tags=None): ...
    def get_current_usage(self): ...


def plug_into(interface=OldInterface, **package):
    modules = {
        "vllm": {"__version__": "9.9"},
        "vllm.device_allocator": package,
        "vllm.device_allocator.cumem": {"CuMemAllocator": interface},
    }
    sys.modules.update({name: types.SimpleNamespace(**each) for name, each in modules.items()})
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="vmm")
    entry.load()()
    return interface.instance


def load(pool, **values):
    tensors = []
    for tag, value in values.items():
        with pool(tag):
            tensors.append(filled((80 if tag == "weights" else 16) * MIB, value))
            filled(64 * MIB, 0)  # As a loader's temporary.
    return tensors


def test_nothing_changes_without_the_variable(monkeypatch):
    for setting in ("", "0"):
        monkeypatch.setenv("VMM_VLLM", setting)
        assert plug_into() is None
    monkeypatch.setenv("VMM_VLLM", "maybe")
    with pytest.raises(vmm.InvalidArgument, match="VMM_VLLM"):
        plug_into()


def test_an_unknown_interface_is_refused_at_the_start_and_named():
    changes = {
        r"hibernate\(depth\)": {"hibernate": lambda self, depth: None},
        r"sleep\(level\)": {"sleep": lambda self, level: None},
        r"no CuMemAllocator\.wake_up": {"wake_up": None},
    }
    for message, members in changes.items():
        with pytest.raises(vmm.Unavailable, match=f"vLLM 9.9 has.*{message}"):
            plug_into(type("Changed", (OldInterface,), members))
    allocator = plug_into()
    assert plug_into() is allocator
    assert not torch.cuda.is_initialized()
    with pytest.raises(vmm.Unavailable, match="pointer_to_data"):
        _ = allocator.pointer_to_data


def test_a_connector_can_export_the_kv_cache_also_after_a_sleep():
    allocator = plug_into()
    (cache,) = load(allocator.use_memory_pool, kv_cache=2)
    for _ in range(2):
        handle, descriptor = ctypes.c_uint64(), ctypes.c_int(-1)
        address = ctypes.c_void_p(cache.data_ptr())
        assert driver().cuMemRetainAllocationHandle(ctypes.byref(handle), address) == 0
        as_descriptor = ctypes.byref(descriptor), handle, 1, ctypes.c_uint64(0)
        assert driver().cuMemExportToShareableHandle(*as_descriptor) == 0
        os.close(descriptor.value)
        assert driver().cuMemRelease(handle) == 0
        allocator.sleep()
        allocator.wake_up()


def test_both_levels_a_weight_update_and_a_wake_that_is_tried_again():
    allocator, quota = plug_into(), vmm.Quota()
    vmm.torch.arena(quota=quota)
    with vmm.torch.region("weights"):
        trainer = filled(MIB, 7)
    assert allocator.get_current_usage() == 0
    weights, cache = load(allocator.use_memory_pool, weights=1, kv_cache=2)
    assert allocator.get_current_usage() == 96 * MIB
    own_tags = [tag_of(weights), tag_of(cache)]

    allocator.sleep(("weights",))
    allocator.sleep(())
    assert resident_bytes(own_tags) == vmm.torch.stats(own_tags[1]).backup_bytes == 0
    quota.set_limit(90 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        allocator.wake_up()
    assert resident_bytes(own_tags) == 0
    allocator.wake_up(["weights"])
    assert holds(weights, 1)
    weights.copy_(torch.full_like(weights, 3, device="cpu"))
    quota.set_limit(vmm.UNLIMITED)
    allocator.wake_up(["kv_cache"])
    allocator.sleep("weights")
    allocator.wake_up()
    assert holds(weights, 3)

    allocator.sleep(())
    assert vmm.torch.stats().backup_bytes == 0
    assert holds(trainer, 7)


def test_graphs_and_the_weights_that_are_not_rewritten_come_back():
    allocator = plug_into(DEFERRABLE_TAGS=("weights", "kv_cache"))
    rewritten, runtime, cache = load(allocator.use_memory_pool, weights=1, runtime=2, kv_cache=3)
    with allocator.use_memory_pool("weights"):
        scales = filled(1024, 4)
    graphs, outputs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for graph in graphs:
        with allocator.cudagraph_pool() as pool, torch.cuda.graph(graph, pool):
            filled(100 * MIB, 0)
            outputs.append(scales.clone())
    assert {tag_of(output) for output in outputs} == {"vllm/cudagraph"}
    assert resident_bytes("vllm/cudagraph") < 110 * MIB

    allocator.sleep(KEPT, {rewritten.data_ptr()})
    assert resident_bytes() == 0
    assert vmm.torch.stats().backup_bytes < 30 * MIB
    allocator.wake_up(["weights"])
    assert resident_bytes(tag_of(cache)) == 0
    graphs[1].replay()
    assert holds(outputs[1], 4)
    assert holds(runtime, 2)

    rewritten.copy_(torch.full_like(rewritten, 5, device="cpu"))
    allocator.sleep(KEPT)
    allocator.wake_up()
    assert holds(rewritten, 5)


def test_a_second_engine_starts_after_the_first_was_shut_down_asleep():
    allocator = plug_into()
    tensors = load(allocator.use_memory_pool, weights=1)
    allocator.sleep("weights")
    tensors.clear()
    allocator.release_pools()
    assert allocator.get_current_usage() == 0
    assert holds(*load(allocator.use_memory_pool, weights=2), 2)


@pytest.mark.parametrize("level", [1, 2])
def test_the_real_worker_sleeps_and_wakes(level):
    """The worker has a model and nothing else, so that no kernel is needed."""
    platforms = pytest.importorskip("vllm.platforms")
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    platforms.current_platform = NonNvmlCudaPlatform()
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.gpu_worker import Worker

    load_general_plugins()
    config = types.SimpleNamespace(
        enable_cumem_allocator=True,
        enable_nccl_comm_suspend=False,
        sleep_mode_backend="cumem",
        sleep_preserve_parameter_names=[],
    )
    worker = Worker.__new__(Worker)
    vars(worker).update(
        vllm_config=types.SimpleNamespace(model_config=config, use_cumem_cudagraph_pool=True),
        model_config=config,
        device=torch.device("cuda", 0),
        get_draft_model=lambda: None,
        _sleep_mode_backend=None,
        _sleep_saved_buffers={},
    )
    model = torch.nn.Module()
    with worker._maybe_get_memory_pool_context("weights"):
        model.weight = torch.nn.Parameter(filled(32 * MIB, 1), requires_grad=False)
        model.register_buffer("table", filled(MIB, 2))
    (cache,) = load(worker._maybe_get_memory_pool_context, kv_cache=3)
    worker.model_runner = mock.Mock(["model", "post_kv_cache_wake_up"], model=model)
    graph, capturing = torch.cuda.CUDAGraph(), mock.MagicMock(**{"__enter__.return_value": None})
    if module := sys.modules.get("vllm.compilation.cudagraph_pool"):
        capturing = module.capture_pool(None, worker.vllm_config)
    with capturing as pool, torch.cuda.graph(graph, pool):
        output = model.table.clone()
    assert tag_of(output) == (module and "vllm/cudagraph")

    worker.sleep(level)
    assert resident_bytes() == 0
    assert level == 1 or vmm.torch.stats().backup_bytes < 16 * MIB
    worker.wake_up(["weights"])
    assert resident_bytes(tag_of(cache)) == 0
    assert level == 2 or holds(model.weight, 1)
    worker.wake_up(["kv_cache"])
    graph.replay()
    assert holds(output, 2)
