"""The interpreter can exit at any moment, quietly and with code 0."""

import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = f"""
import atexit, functools, os, sys, threading, time
sys.path.append({str(Path(__file__).parent)!r})
import vmm
from scenario import Scenario
"""


def output_of(script: str) -> str:
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


# Keeps exit going long enough for the other threads to ask for the GIL.
SLOW_EXIT = """
class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)
sys.slow_exit = SlowExit()
"""


@pytest.mark.parametrize(
    "callback", ["before_unmap", "after_remap", "on_progress", "find_unused", "begin", "end"]
)
def test_exit_while_a_daemon_thread_is_in_a_callback(callback: str) -> None:
    script = f"""
inside = threading.Event()
def stay(name):
    while name == {callback!r}:
        inside.set()
        time.sleep(0.001)
threading.Thread(target=Scenario(stay).run_blocking_calls, daemon=True).start()
inside.wait()
"""
    assert output_of(SLOW_EXIT + script) == ""


def test_exit_while_a_daemon_thread_is_in_the_hook_of_a_failed_pause() -> None:
    script = """
inside = threading.Event()
def stay(name):
    assert name != "on_progress"
    while name == "after_remap":
        inside.set()
        time.sleep(0.001)
threading.Thread(target=Scenario(stay).arena.pause, daemon=True).start()
inside.wait()
"""
    assert output_of(SLOW_EXIT + script) == ""


@pytest.mark.parametrize(
    "run", ["run_blocking_calls", "run_transfers", "run_offloading", "run_other_calls"]
)
def test_exit_while_daemon_threads_make_calls(run: str) -> None:
    script = f"""
going = threading.Semaphore(0)
def loop(scenario):
    while True:
        scenario.{run}()
        going.release()
for _ in range(2):
    threading.Thread(target=loop, args=[Scenario()], daemon=True).start()
for _ in range(4):
    going.acquire()
"""
    assert output_of(SLOW_EXIT + script) == ""


def test_exit_lets_a_transfer_run_its_hooks() -> None:
    script = """
arena, exiting = vmm.Arena(backend="host"), threading.Event()
atexit.register(exiting.set)
arena.configure("default", before_unmap=lambda: (exiting.wait(), time.sleep(0.05), print("ran")))
buffer = arena.allocate(8)
transfer = arena.pause_async()
"""
    assert output_of(script) == "ran\n"


LAST_USER = """
class LastUser:
    def __init__(self, arena):
        self.arena = arena
    def __del__(self, write=os.write, refusal=vmm.InvalidState):
        try:
            self.arena.pause()
        except refusal:
            write(1, b"refused")
arena = vmm.Arena(backend="host")
buffer = sys.buffer = arena.allocate(8)
user = LastUser(arena)
"""


def test_a_destructor_can_pause_during_exit() -> None:
    script = """
arena.configure("default", before_unmap=functools.partial(os.write, 1, b"ran"))
"""
    assert output_of(LAST_USER + script) == "ran"


def test_a_destructor_does_not_wait_for_a_thread_that_exit_has_stopped() -> None:
    script = """
arena.configure("default", before_unmap=threading.Event().wait)
thread = threading.Thread(target=arena.pause, daemon=True)
thread.start()
while sys._current_frames()[thread.ident].f_code.co_name != "wait":
    time.sleep(0.001)
"""
    assert output_of(LAST_USER + script) == "refused"
