"""Ctrl-C at any moment raises KeyboardInterrupt, and leaves nothing half done."""

import ctypes
import functools
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

import pytest
from scenario import Scenario, at_each_call, callbacks_of

import vmm
from vmm._errors import check

pytestmark = pytest.mark.isolated

Run = Callable[[Scenario], None]
ctrl_c = functools.partial(signal.raise_signal, signal.SIGINT)


@pytest.fixture(autouse=True)
def handler() -> Iterator[None]:
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def signal_after_return(number: int) -> Callable[[], object]:
    """A callback that leaves a signal pending, as if it had come while libvmm was running."""
    return functools.partial(ctypes.CDLL(None)["raise"], int(number))


def is_interrupted(run: Run, scenario: Scenario) -> bool:
    try:
        run(scenario)
    except KeyboardInterrupt:
        return True
    return False


def interrupt_each_callback_in_turn(run: Run, interrupt: Callable[[], object]) -> None:
    for step in at_each_call(interrupt):
        scenario = Scenario(step)
        assert is_interrupted(run, scenario) == step.has_run()
        scenario.check()


def test_ctrl_c_in_each_callback_in_turn() -> None:
    names = callbacks_of(Scenario.run_blocking_calls)
    assert set(names) == {
        "before_unmap",
        "after_remap",
        "on_progress",
        "find_unused",
        "begin",
        "end",
    }
    interrupt_each_callback_in_turn(Scenario.run_blocking_calls, ctrl_c)


def test_ctrl_c_in_each_callback_of_offloading_in_turn() -> None:
    names = callbacks_of(Scenario.run_offloading)
    assert {"before_unmap", "after_remap", "on_progress"} <= set(names)
    interrupt_each_callback_in_turn(Scenario.run_offloading, ctrl_c)


def test_ctrl_c_in_every_callback_at_once() -> None:
    scenario = Scenario(lambda name: ctrl_c())
    with pytest.raises(KeyboardInterrupt):
        scenario.arena.pause()
    scenario.check()
    assert scenario.hooks["second"] == ["before_unmap", "after_remap"]


def test_ctrl_c_during_each_callback_of_a_transfer_in_turn() -> None:
    send = functools.partial(signal.pthread_kill, threading.get_ident(), signal.SIGINT)
    interrupt_each_callback_in_turn(Scenario.run_transfers, send)


@pytest.mark.parametrize(
    "run",
    [
        Scenario.run_blocking_calls,
        Scenario.run_transfers,
        Scenario.run_offloading,
        Scenario.run_other_calls,
    ],
)
def test_ctrl_c_before_and_after_each_call_of_the_library_in_turn(run: Run) -> None:
    """Python handles a signal that came during a call as soon as the call returns."""
    package = os.path.dirname(vmm.__file__)
    for step in at_each_call(ctrl_c):
        scenario = Scenario()

        def profile(
            frame: FrameType, event: str, _: object, step: Callable[[], None] = step
        ) -> None:
            if event in ("c_call", "c_return") and frame.f_code.co_filename.startswith(package):
                step()

        try:
            sys.setprofile(profile)
            was_interrupted = is_interrupted(run, scenario)
        finally:
            sys.setprofile(None)
        assert was_interrupted == step.has_run()
        gc.collect(0)
        scenario.check()
    assert step.calls_left == 1, "the runs made different numbers of calls"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_pending_signal_does_not_keep_a_hook_from_running(number: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    arena, calls = vmm.Arena(backend="host"), []
    buffers = [arena.allocate(8, tag) for tag in ("first", "second")]
    arena.configure("first", after_remap=signal_after_return(number))
    arena.configure("second", after_remap=lambda: calls.append(buffers[1].read()))
    arena.pause()
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        arena.resume(["first", "second"])
    assert len(calls) == 1


def test_ctrl_c_in_before_unmap_cancels_the_pause() -> None:
    arena, calls = vmm.Arena(backend="host"), []
    arena.configure("default", before_unmap=ctrl_c, after_remap=lambda: calls.append("told"))
    buffer = arena.allocate(8)
    with pytest.raises(KeyboardInterrupt):
        arena.pause()
    assert (arena.is_paused(buffer.tag), calls) == (False, ["told"])


def test_a_second_ctrl_c_stops_a_hook() -> None:
    arena, steps = vmm.Arena(backend="host"), []
    arena.configure("default", before_unmap=lambda: [steps.append(ctrl_c()) for _ in range(3)])
    buffer = arena.allocate(8)
    with pytest.raises(KeyboardInterrupt):
        arena.pause(buffer.tag)
    assert len(steps) == 1


def test_ctrl_c_is_not_lost_behind_another_failure() -> None:
    arena = vmm.Arena(backend="host", on_progress=lambda done, total: 1 / 0)
    arena.configure("default", after_remap=ctrl_c)
    buffer = arena.allocate(8)
    with pytest.raises(KeyboardInterrupt):
        arena.pause(buffer.tag)


def test_a_handler_that_does_not_raise_runs_once_and_fails_nothing() -> None:
    arena, calls = vmm.Arena(backend="host"), []
    signal.signal(signal.SIGINT, lambda *_: calls.append("handled"))
    arena.configure("default", before_unmap=ctrl_c)
    buffer = arena.allocate(8)
    arena.pause()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert (arena.is_paused(buffer.tag), calls) == (True, ["handled"])


def test_ctrl_c_ends_a_wait_and_the_transfer_goes_on() -> None:
    arena, waiting, go_on = vmm.Arena(backend="host"), threading.Event(), threading.Event()
    arena.configure("default", before_unmap=lambda: (waiting.wait(), ctrl_c(), go_on.wait()))
    buffer = arena.allocate(8)
    transfer = arena.pause_async()
    sys.setswitchinterval(60)  # So the hook goes on only once `wait` has released the GIL.
    waiting.set()
    with pytest.raises(KeyboardInterrupt):
        transfer.wait()
    go_on.set()
    assert transfer.wait().kept_bytes >= buffer.size


@pytest.mark.parametrize(
    "copy", [vmm.Buffer.read, lambda buffer: buffer.write(b"lost"), lambda buffer: buffer.fill(0)]
)
@pytest.mark.parametrize("tags", [None, "default"])
def test_ctrl_c_ends_a_copy_that_waits_for_a_transfer(
    copy: Callable[[vmm.Buffer], object], tags: vmm.Tags
) -> None:
    arena = vmm.Arena(backend="host")
    loaded, copying, go_on = threading.Event(), threading.Event(), threading.Event()
    buffer = arena.allocate(4)
    buffer.write(b"kept")
    arena.pause()

    def confirm() -> None:
        loaded.set()
        copying.wait()
        ctrl_c()
        go_on.wait()

    transfer = arena.resume_async(tags, confirm=confirm)
    loaded.wait()
    sys.setswitchinterval(60)  # So `confirm` goes on only once the copy has released the GIL.
    copying.set()
    with pytest.raises(KeyboardInterrupt):
        copy(buffer)
    assert not transfer.is_done()
    go_on.set()
    assert buffer.read() == b"kept"


def test_check_raises_what_callbacks_raised_in_a_call_through_ctypes() -> None:
    arena = vmm.Arena.of_process(backend="host")
    library, handle = ctypes.CDLL(Path(vmm.__file__).with_name("libvmm.so")), ctypes.c_void_p()
    check(library.vmm_process_arena(0, None, ctypes.byref(handle)))
    buffer = arena.allocate(8)
    arena.configure(buffer.tag, before_unmap=lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        check(library.vmm_pause(handle, None, None))
    with pytest.raises(vmm.InvalidArgument, match="null"):
        check(library.vmm_pause(None, None, None))
    arena.configure(buffer.tag, after_remap=ctrl_c)
    arena.pause()
    status = library.vmm_resume(handle, None, None)
    with pytest.raises(KeyboardInterrupt):
        check(status)
    assert not arena.is_paused(buffer.tag)
