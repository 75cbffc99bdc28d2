"""A program's own calls of the driver in a deep sleep, its crashes, and its exit handlers."""

import contextlib
import signal
import subprocess
import sys
import time

import pytest
from neighbours import Neighbour, share_device

pytestmark = [pytest.mark.gpu, pytest.mark.isolated(VMM_CUDA_STAND_IN_CONTEXT_MIB="500")]

PREAMBLE = """
import ctypes, faulthandler, resource, sys, threading, vmm
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p
from vmm import _deep_sleep

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
buffer = vmm.Arena(backend="gpu").allocate("2MiB")
buffer.fill(7)
driver, libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)
context, stream, event = c_void_p(), c_void_p(), c_void_p()
assert driver.cuDevicePrimaryCtxRetain(byref(context), 0) == driver.cuCtxSetCurrent(context) == 0
assert driver.cuStreamCreate(byref(stream), 1) == driver.cuEventCreate(byref(event), 0) == 0

def sleep():
    assert driver.cuEventRecord(event, stream) == 0
    _deep_sleep.begin()

def sleep_until_told():
    sleep()
    print("asleep", flush=True)
    sys.stdin.read()
"""


def run(program):
    command = [sys.executable, "-c", PREAMBLE + program]
    return subprocess.run(command, capture_output=True, text=True, timeout=30)


@pytest.fixture
def without_room(monkeypatch, tmp_path):
    """Runs a program, and fills the device while that is in `sleep_until_told`."""
    share_device(monkeypatch, tmp_path)

    @contextlib.contextmanager
    def start(program):
        command = [sys.executable, "-c", PREAMBLE + program]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with Neighbour() as other, subprocess.Popen(command, **pipes) as sleeper:
            try:
                assert sleeper.stdout.readline() == "asleep\n"
                other("leave_free(200)")
                sleeper.stdin.close()
                yield sleeper, other
            finally:
                sleeper.kill()

    return start


def test_queries_that_the_driver_does_not_hold_back_get_their_answers():
    result = run("""
calls = [driver.cuCtxSynchronize, lambda: driver.cuStreamQuery(stream)]
calls.append(lambda: driver.cuEventQuery(event))
for call in calls:
    sleep()
    print(call())

def call_at_once(call):
    assert driver.cuCtxSetCurrent(context) == 0
    asleep.wait()
    return call()

asleep = threading.Barrier(len(calls), action=sleep)
with ThreadPoolExecutor() as pool:
    print(*pool.map(call_at_once, calls))
print(buffer.read(size=1)[0])
""")
    assert (result.returncode, result.stdout.split()) == (0, [*"0000007"]), result.stderr


@pytest.mark.parametrize(
    "setup",
    ["", "faulthandler.enable()", "libc.sysv_signal(11, libc.getpid)"],
    ids=["no handler", "faulthandler", "a handler for one signal"],
)
def test_a_crash_of_the_program_is_still_one(setup):
    result = run(f"{setup}\nsleep()\nctypes.string_at(1)")
    assert result.returncode == -signal.SIGSEGV
    assert ("Segmentation fault" in result.stderr) == ("faulthandler" in setup)


@pytest.mark.fills_device
def test_a_query_waits_for_room(without_room):
    program = "sleep_until_told()\nprint(driver.cuCtxSynchronize(), buffer.read(size=1)[0])"
    with without_room(program) as (sleeper, other):
        time.sleep(0.7)
        assert sleeper.poll() is None
        other("give_back()")
        assert (sleeper.wait(30), sleeper.stdout.read()) == (0, "0 7\n")


@pytest.mark.fills_device
def test_a_slow_exit_handler_runs_to_its_end_where_there_is_no_room_to_wake(without_room):
    program = """
libc.strdup.restype = c_void_p
libc.__cxa_atexit(driver.cuCtxSynchronize, None, None)
libc.__cxa_atexit(libc.puts, c_void_p(libc.strdup(b"finished")), None)
libc.__cxa_atexit(libc.system, c_void_p(libc.strdup(b"sleep 2.5")), None)
sleep_until_told()
sys.exit(42)
"""
    with without_room(program) as (sleeper, _):
        assert (sleeper.wait(30), sleeper.stdout.read()) == (42, "finished\n")


@pytest.mark.fills_device
def test_a_crash_of_an_exit_handler_is_not_hidden(without_room):
    program = "libc.__cxa_atexit(libc.puts, c_void_p(1), None)\nsleep_until_told()"
    with without_room(program) as (sleeper, _):
        assert sleeper.wait(30) == -signal.SIGSEGV
