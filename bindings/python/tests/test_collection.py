"""Objects can be dropped or collected at any moment, and then give back all that they held."""

import collections
import contextlib
import gc
import threading
import time
import weakref
from collections.abc import Callable, Iterator

import pytest
from scenario import Scenario, at_each_call

import vmm

pytestmark = pytest.mark.isolated


@pytest.fixture(autouse=True)
def only_explicit_collections() -> Iterator[None]:
    gc.disable()
    gc.freeze()  # Makes each collection quick.
    yield
    gc.unfreeze()
    gc.enable()


class Cycle:
    def __init__(self, *contents: object) -> None:
        self.contents = (self, contents)


def collect_until(is_done: Callable[[], bool]) -> None:
    """The time limit of an isolated test ends this if it never comes true."""
    while not is_done():
        gc.collect()
        time.sleep(0.001)


@pytest.mark.parametrize(
    "run", [Scenario.run_blocking_calls, Scenario.run_transfers, Scenario.run_offloading]
)
def test_a_collection_in_each_callback_in_turn(run: Callable[[Scenario], None]) -> None:
    for step in at_each_call(gc.collect):
        scenario = Scenario(step)
        share = vmm.Quota(parent=scenario.quota)
        other = vmm.Arena(backend="host", quota=share)
        buffers = [scenario.arena.allocate(8, "first"), other.allocate(8)]
        Cycle(other, buffers, other.pause_async(), buffers[0].__dlpack__())
        del other, buffers
        run(scenario)
        collect_until(lambda s=scenario: s.arena.stats().live_buffers == 2)
        # If its transfer was still running, the other arena ends on another thread.
        collect_until(lambda quota=share: quota.used() == 0)
        scenario.check()


@pytest.mark.parametrize("by_collector", [False, True])
def test_a_transfer_and_its_arena_go_in_each_of_its_callbacks_in_turn(by_collector: bool) -> None:
    started, owners, traced = threading.Event(), [], collections.Counter()

    def drop() -> None:
        started.wait()
        owners.clear()
        if by_collector:
            gc.collect()

    for step in at_each_call(drop):
        started.clear()
        traced.clear()
        scenario = Scenario(lambda name, step=step: (step(), traced.update([name])))
        quota, hooks, transfer = scenario.quota, scenario.hooks, scenario.arena.pause_async()
        owners.append(Cycle(transfer) if by_collector else transfer)
        gone = weakref.ref(scenario)
        del scenario, transfer
        started.set()
        # The end of the outermost range is the last callback.
        while owners and not 0 < traced["end"] == traced["begin"]:
            time.sleep(0.001)
        owners.clear()
        collect_until(lambda gone=gone, quota=quota: gone() is None and quota.used() == 0)
        assert hooks == {"first": ["before_unmap"], "second": ["before_unmap"]}


def test_the_collector_does_not_wait_for_a_transfer() -> None:
    arena, lock = vmm.Arena(backend="host"), threading.Lock()
    arena.configure("default", before_unmap=lock.acquire)
    buffer = arena.allocate(8)
    with lock:
        Cycle(arena.pause_async())
        gc.collect()
        assert not arena.is_paused(buffer.tag)
    collect_until(lambda: arena.is_paused(buffer.tag))


def test_dropping_a_transfer_waits_for_its_end() -> None:
    arena = vmm.Arena(backend="host")
    arena.configure("default", before_unmap=lambda: time.sleep(0.05))
    buffer = arena.allocate(8)
    arena.pause_async()
    assert arena.is_paused(buffer.tag)


def test_hooks_are_let_go_when_they_are_replaced() -> None:
    arena, hooks = vmm.Arena(backend="host"), [lambda: None]
    hook = weakref.ref(hooks[0])
    arena.configure("default", after_remap=hooks.pop())
    assert hook() is not None
    arena.configure("default")
    assert hook() is None


@pytest.mark.parametrize("pause", [vmm.Arena.pause, vmm.Arena.pause_async])
def test_exceptions_that_nobody_sees_are_let_go(pause: Callable[[vmm.Arena], object]) -> None:
    raised: weakref.WeakSet[Exception] = weakref.WeakSet()
    calls = []

    class HookError(Exception):
        def __init__(self) -> None:
            raised.add(self)
            calls.append("raised")

    def fail(*_: object) -> None:
        raise HookError

    arena = vmm.Arena(backend="host", on_progress=fail)
    arena.configure("default", after_remap=fail)
    buffer = arena.allocate(8)
    with contextlib.suppress(HookError):
        pause(arena)
    gc.collect()
    assert (len(calls), len(raised), arena.is_paused(buffer.tag)) == (2, 0, False)


def test_each_of_many_arenas_has_a_tracer_of_its_own() -> None:
    events: list[list[str]] = [[] for _ in range(300)]
    arenas = [vmm.Arena(backend="host", tracer=(each.append, lambda: None)) for each in events]
    for index, arena in enumerate(arenas):
        assert not events[index]
        arena.pause()
        assert events[index]
