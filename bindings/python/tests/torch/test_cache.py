"""What becomes of the blocks that PyTorch caches in a tag."""

import threading

import pytest
from support import MIB, device_bytes_in_use, filled, holds, torch
from tensors import empty, resident_bytes, tag_of

import vmm.torch

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("call", [vmm.torch.trim, vmm.torch.prepare], ids=["trim", "prepare"])
def test_no_tensor_is_lost_to_a_call_on_another_thread(call):
    with vmm.torch.region("w", all_threads=False):
        old = [empty(MIB // 4) for _ in range(8 * 40)][::2]
    new, done = [], threading.Event()

    def repeat():
        while not done.is_set():
            call("w")

    thread = threading.Thread(target=repeat)
    thread.start()
    while old:
        del old[-10:]
        torch.cuda.empty_cache()
        with vmm.torch.region("w"):
            new += [filled(MIB, 77) for _ in range(5)]
    done.set()
    thread.join()
    assert vmm.torch.pause("w").kept_bytes == len(new) * MIB
    vmm.torch.resume("w")
    assert all(holds(tensor, 77) for tensor in new)


def test_a_block_that_one_pause_left_out_is_saved_by_the_next_however_it_is_called():
    arena = vmm.torch.arena()
    with vmm.torch.region():
        tensors = [filled(512, 1)]
    assert vmm.torch.pause().kept_bytes == 512
    arena.resume()
    with vmm.torch.region():
        tensors.append(filled(MIB, 2))
    assert resident_bytes() == 2 * MIB
    arena.pause_async().wait()
    vmm.torch.resume()
    assert all(map(holds, tensors, (1, 2)))


def test_a_tensor_that_a_hook_makes_during_the_pause_is_saved():
    made = []

    def make():
        with vmm.torch.region():
            made.append(filled(MIB, 2))

    with vmm.torch.region(before_unmap=make):
        made.append(filled(512, 1))
    vmm.torch.pause()
    vmm.torch.resume()
    assert [*map(holds, made, (1, 2))] == [True, True]


@pytest.mark.parametrize("how", ["keep", "replace"])
@pytest.mark.parametrize(
    ("size", "temporary", "cycles"),
    [(4, 0, 1000), (4, 24 * MIB, 200), (3 * MIB // 2, 0, 40), (3 * MIB // 2, 24 * MIB, 40)],
)
def test_a_tag_reuses_its_free_blocks_over_many_cycles(how, size, temporary, cycles):
    def run(region, cycle):
        kept = []
        for number in range(cycles):
            with region():
                empty(temporary)
                kept = [*(kept if how == "keep" else ()), filled(size, number % 251)]
            cycle()
        assert holds(kept[-1], (cycles - 1) % 251)
        assert holds(kept[0], (cycles - len(kept)) % 251)
        return torch.cuda.memory_reserved()

    plain = run(torch.no_grad, lambda: None)
    torch.cuda.empty_cache()
    assert run(vmm.torch.region, lambda: (vmm.torch.pause(), vmm.torch.resume())) <= 1.25 * plain


def test_trimming_in_every_cycle_strands_no_more_than_one_trim_gains():
    kept = []
    for _ in range(100):
        with vmm.torch.region():
            kept.append(empty(4))
            temporaries = [empty(MIB) for _ in range(7)]
        del temporaries
        vmm.torch.trim()
    assert resident_bytes() <= 16 * MIB


def test_a_resume_does_not_bring_back_dead_segments():
    with vmm.torch.region():
        tensors = [filled(4 * MIB, 1), empty(32 * MIB)]
        empty(256 * MIB)
    assert vmm.torch.pause().released_bytes == 52 * MIB
    del tensors[1]
    assert vmm.torch.resume().restored_bytes == 20 * MIB
    assert holds(tensors[0], 1)


@pytest.mark.parametrize(
    ("limit", "where"),
    [
        *(("fraction", where) for where in ("outside", "another tag", "another stream")),
        *(("quota", where) for where in ("another tag", "another stream")),
    ],
)
def test_dead_memory_of_a_tag_makes_room_for_a_tensor(limit, where):
    if limit == "fraction":
        torch.cuda.set_per_process_memory_fraction(384 * MIB / torch.cuda.mem_get_info()[1])
    else:
        vmm.torch.arena(quota=vmm.Quota(384 * MIB))
    with vmm.torch.region("a"):
        empty(256 * MIB)
    context = {"outside": torch.no_grad(), "another tag": vmm.torch.region("b")}.get(where)
    with context or vmm.torch.region("a"), torch.cuda.stream(torch.cuda.Stream()):
        tensor = empty(256 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            empty(256 * MIB)
    assert tag_of(tensor) == {"outside": None, "another tag": "b", "another stream": "a"}[where]


@pytest.mark.stand_in
def test_dead_memory_of_a_tag_makes_room_on_a_full_device():
    most = torch.cuda.mem_get_info()[0] * 2 // 3
    with vmm.torch.region():
        empty(most)
    assert (tag_of(empty(most)), resident_bytes()) == (None, 0)


def test_a_request_that_cannot_fit_strands_nothing():
    torch.cuda.set_per_process_memory_fraction(384 * MIB / torch.cuda.mem_get_info()[1])
    with vmm.torch.region():
        medium = empty(4 * MIB)
        empty(300 * MIB)
        small_part = empty(32 * MIB)
        del medium
        with pytest.raises(torch.OutOfMemoryError):
            empty(1024 * MIB)
        assert tag_of(empty(200 * MIB)) == tag_of(small_part)


@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_DEVICES="2")
def test_a_pool_in_use_on_another_device_does_not_keep_the_cache_from_making_room():
    most = torch.cuda.mem_get_info()[0] * 2 // 3
    with vmm.torch.region(), torch.cuda.device(1):
        pool = torch.cuda.MemPool()
    empty(most)
    with torch.cuda.use_mem_pool(pool, 1), vmm.torch.region():
        assert tag_of(empty(most)) == "default"


def test_the_rest_of_a_pinned_segment_is_used_again_after_a_pause():
    with vmm.torch.region():
        empty(256 * MIB)
        small = filled(4 * MIB, 1)
    vmm.torch.trim()
    assert vmm.torch.pause().kept_bytes == 4 * MIB
    vmm.torch.resume()
    with vmm.torch.region():
        large = empty(192 * MIB)
    assert (resident_bytes(), tag_of(large)) == (256 * MIB, "default")
    assert holds(small, 1)


def test_pytorchs_allocator_works_as_ever_inside_a_region():
    before = torch.cuda.memory_reserved()
    empty(64 * MIB)
    pool = torch.cuda.MemPool()
    with vmm.torch.region(all_threads=False):
        inside = empty(MIB)
        with torch.cuda.use_mem_pool(pool):
            assert tag_of(empty(32 * MIB)) is None
        empty(128 * MIB)
        del pool
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() - before == 2 * MIB
        assert tag_of(empty(MIB)) == tag_of(inside) == "default"


def test_a_region_inside_a_pool_comes_first():
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        with vmm.torch.region():
            inside = empty(MIB)
        outside = empty(MIB)
    assert (tag_of(inside), tag_of(outside), len(pool.snapshot())) == ("default", None, 1)


def test_a_pause_reads_no_stack_traces(monkeypatch):
    torch.cuda.memory._record_memory_history()
    with vmm.torch.region():
        tensors = [filled(100 * MIB, 1), filled(512, 2)]
    monkeypatch.setattr(torch._C, "_cuda_memorySnapshot", None)
    before = device_bytes_in_use()
    vmm.torch.pause()
    assert before - device_bytes_in_use() >= 100 * MIB
    vmm.torch.resume()
    assert all(map(holds, tensors, (1, 2)))


def test_a_frozen_tag_hands_out_no_block_until_it_is_unfrozen():
    with vmm.torch.region():
        first = filled(512, 1)
    vmm.torch.freeze("default")
    with pytest.raises(RuntimeError, match="is frozen"), vmm.torch.region():
        empty(512)
    vmm.torch.pause()
    vmm.torch.resume()
    vmm.torch.arena().unfreeze("default")
    with vmm.torch.region():
        second = filled(512, 2)
    vmm.torch.pause()
    vmm.torch.resume()
    assert (holds(first, 1), holds(second, 2), resident_bytes()) == (True, True, 2 * MIB)


def test_keeping_a_tensor_does_not_keep_the_next_one_in_its_block():
    with vmm.torch.region(contents="poison"):
        neighbour, kept = empty(512), filled(1024, 1)
        address = kept.data_ptr()
        vmm.torch.keep(kept)
        del kept
        poisoned, kept = filled(512, 2), filled(512, 3)
        vmm.torch.keep(kept)
    assert (poisoned.data_ptr(), kept.data_ptr()) == (address, address + 512)
    vmm.torch.pause()
    vmm.torch.resume()
    assert all(map(holds, (neighbour, poisoned, kept), (255, 255, 3)))


def test_a_tensor_can_be_kept_through_an_alias():
    with vmm.torch.region(contents="poison"):
        tensor = filled(512, 1)
    vmm.torch.keep(torch.from_dlpack(tensor))
    vmm.torch.pause()
    vmm.torch.resume()
    assert holds(tensor, 1)
