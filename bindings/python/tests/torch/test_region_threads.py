"""Regions beside other threads, tasks and signals."""

import asyncio
import contextlib
import itertools
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB, filled, holds, torch
from tensors import Product, empty, tag_of

import vmm.torch

pytestmark = pytest.mark.gpu


def on_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_a_region_follows_its_task_across_await():
    async def make(tag, turns):
        with vmm.torch.region(tag) if tag else contextlib.nullcontext():
            for _ in range(turns):
                await asyncio.sleep(0)
            return tag_of(empty(MIB)), await asyncio.create_task(child())

    async def child():
        return tag_of(empty(MIB))

    async def main():
        made = await asyncio.gather(make("a", 2), make(None, 1), make("b", 9), make(None, 5))
        return made, tag_of(empty(MIB))

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        expected = [("a", "a"), (None, None), ("b", "b"), (None, None)]
        assert asyncio.run(main()) == (expected, None)
    with vmm.torch.region("around"):
        assert asyncio.run(main())[1] == "around"


def test_a_region_can_hold_for_all_threads_that_have_none_of_their_own():
    def in_own_region():
        with vmm.torch.region("own"):
            return empty(MIB)

    def make_on_other_threads():
        with vmm.torch.region("all", all_threads=True):
            made = [on_another_thread(lambda: empty(MIB)), on_another_thread(in_own_region)]
            return [*made, older.submit(empty, MIB).result()]

    in_own_region()
    with ThreadPoolExecutor(1) as older:
        pool = torch.cuda.use_mem_pool(torch.cuda.MemPool())
        older.submit(pool.__enter__).result()
        with pytest.warns(RuntimeWarning, match="outside"):
            made = make_on_other_threads()
        older.submit(pool.__exit__, None, None, None).result()
    made.append(on_another_thread(lambda: empty(MIB)))
    assert [*map(tag_of, made)] == ["all", "own", None, None]


@pytest.mark.parametrize("all_threads", [None, True, False])
def test_gradients_are_in_the_tag_or_are_reported(all_threads):
    weight = torch.ones(MIB).cuda().requires_grad_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with vmm.torch.region("g", all_threads=all_threads):
            (weight * 2).sum().backward()
    assert tag_of(weight.grad) == ("g" if all_threads else None)
    reports = [(each.filename, str(each.message)[:39]) for each in caught]
    assert reports == [(__file__, '4 MiB made meanwhile is outside tag "g"')] * (
        all_threads is None
    )


def test_what_an_outer_region_for_all_threads_takes_is_reported_to_the_inner_one():
    with vmm.torch.region("scratch", all_threads=True):
        with pytest.warns(RuntimeWarning, match='outside tag "kept"'), vmm.torch.region("kept"):
            taken = on_another_thread(lambda: empty(MIB))
        with warnings.catch_warnings(), vmm.torch.region("inner", all_threads=True):
            warnings.simplefilter("error")
            inner = on_another_thread(lambda: empty(MIB))
    assert (tag_of(taken), tag_of(inner)) == ("scratch", "inner")


@pytest.mark.stand_in
@pytest.mark.isolated(VMM_CUDA_STAND_IN_DEVICES="2")
def test_a_tensor_on_another_device_is_reported():
    with pytest.warns(RuntimeWarning, match="one device"), vmm.torch.region():
        tensor = filled(MIB, 1, device="cuda:1")
    assert tag_of(tensor) is None


def test_a_thread_that_leaves_a_region_has_no_workspace_in_it():
    product = Product()

    def multiply_in_region():
        with vmm.torch.region():
            product()

    with vmm.torch.region():
        on_another_thread(multiply_in_region)
        assert vmm.torch.stats().tensor_bytes == 0


def test_what_other_threads_make_and_drop_is_not_reported():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with vmm.torch.region():
            assert on_another_thread(lambda: tag_of(empty(MIB))) is None


def test_a_thread_inside_a_region_is_refused_while_another_has_paused_it():
    with vmm.torch.region("a"):
        tensors = [filled(512, 1), filled(512, 2)]
        for _ in range(2):
            on_another_thread(vmm.torch.pause)
            del tensors[1:]
            with pytest.raises(RuntimeError, match='"a" is paused'):
                empty(512)
            on_another_thread(vmm.torch.resume)
            tensors.append(filled(512, 3))
    assert [*map(tag_of, tensors)] == ["a", "a"]
    assert holds(tensors[0], 1)


@pytest.mark.parametrize("size", [512, 32 * MIB], ids=["cached block", "new segment"])
@pytest.mark.parametrize("holding_the_gil", [False, True])
def test_an_allocation_waits_for_a_resume_whose_callback_needs_python(size, holding_the_gil):
    started, made = threading.Event(), []

    def allocate():
        with vmm.torch.region():
            started.set()
            made.append(
                torch.cuda.caching_allocator_alloc(size) if holding_the_gil else empty(size)
            )

    thread = threading.Thread(target=allocate)

    def on_progress(done, total):
        if arena.is_paused("default") and not started.is_set():
            thread.start()
            started.wait()
            thread.join(0.2)
            assert not made
            empty(MIB)  # It takes the lock of PyTorch's allocator.

    arena = vmm.torch.arena(on_progress=on_progress)
    with vmm.torch.region():
        tensor = filled(512, 1)
    vmm.torch.pause()
    vmm.torch.resume()
    thread.join()
    assert arena.find(made[0] if holding_the_gil else made[0].data_ptr()).tag == "default"
    assert holds(tensor, 1)


def test_a_region_is_a_decorator_and_can_end_on_another_thread():
    @vmm.torch.region("a")
    def make(depth):
        return make(depth - 1) if depth else empty(MIB)

    region = vmm.torch.region("b")
    region.__enter__()
    inside = empty(MIB)
    on_another_thread(lambda: region.__exit__(None, None, None))
    assert [*map(tag_of, (make(2), inside, empty(MIB)))] == ["a", "b", None]


def test_an_interrupt_at_any_call_leaves_no_region_open_and_no_tensor_lost():
    def cycle():
        with vmm.torch.region("a"):
            empty(32 * MIB)
            with vmm.torch.region("b"):
                torch.cuda.empty_cache()
        vmm.torch.pause()
        vmm.torch.resume()

    def interrupt_at(count):
        events = itertools.count()

        def profile(frame, event, argument):
            # These are the moments at which Python runs a signal handler.
            is_ours = "vmm" in frame.f_globals["__name__"].split(".")
            if is_ours and event in ("call", "c_return") and next(events) == count:
                raise KeyboardInterrupt

        return profile

    with vmm.torch.region("a"):
        tensor = filled(512, 1)
    cycle()
    for count in itertools.count():
        try:
            sys.setprofile(interrupt_at(count))
            cycle()
            break
        except KeyboardInterrupt:
            assert tag_of(empty(MIB)) is None
            vmm.torch.resume()
            assert holds(tensor, 1)
        finally:
            sys.setprofile(None)
    assert count > 100
