"""Models that take turns in a residency."""

import gc
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from refusal import Refused, refuse

import vmm

MIB = 1 << 20
SIZE = 4 * MIB


def comes_true(condition):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        if condition():
            return True
        time.sleep(0.001)
    return False


def serve(backend="host", names="ab", room=SIZE):
    """A residency, and a buffer for each model that is full of its name."""
    residency = vmm.Residency(vmm.Arena(backend=backend, quota=vmm.Quota(room)))
    buffers = {}
    for name in names:
        residency.add(name, [name, f"{name}/kv"])
        with residency.acquire(name):
            buffers[name] = residency.arena.allocate(SIZE, name)
            buffers[name].fill(ord(name))
    return residency, buffers


def is_intact(residency, buffers, name):
    with residency.acquire(name):
        return buffers[name].read() == name.encode() * SIZE


@pytest.mark.parametrize("backend", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_threads_find_their_models_bytes_under_each_lease(backend):
    residency, buffers = serve(backend, "abcd", room=2 * SIZE + 2 * MIB)

    def client(seed):
        return all(
            is_intact(residency, buffers, n) for n in random.Random(seed).choices("abcd", k=20)
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(client, range(4)))
    stats = [residency.stats(name) for name in residency.models()]
    assert sum(each.hits + each.misses for each in stats) == 4 + 80
    assert all(each.wakes > 0 and each.leases == 0 for each in stats)


def test_a_lease_keeps_its_model_until_it_ends():
    residency, buffers = serve()
    lease = residency.acquire("a", streamed=True, order=[buffers["a"]])
    lease.block(0, buffers["a"], 100)
    lease.wait()
    with pytest.raises(vmm.InvalidState, match="is leased"):
        residency.arena.pause()
    with pytest.raises(vmm.TimedOut, match='model "a" is leased'):
        residency.acquire("b", timeout=0.02)
    with pytest.raises(vmm.InvalidArgument, match="only the null stream"):
        lease.end(stream=1)
    assert residency.stats("a").leases == 1
    lease.end(stream=0)
    lease.end()
    with pytest.raises(vmm.InvalidState, match="has ended"):
        lease.wait()
    residency.acquire("b")  # It is dropped at once.
    assert is_intact(residency, buffers, "a")


def test_a_copy_needs_a_lease_for_as_long_as_the_tag_is_a_models():
    residency, buffers = serve()
    with pytest.raises(vmm.InvalidState, match="has no lease"):
        buffers["b"].read()
    residency.remove("b")
    assert buffers["b"].read(size=1) == b"b"
    residency.close()
    with pytest.raises(vmm.InvalidState, match="closed"):
        residency.acquire("a")
    residency.arena.swap("b", "a")
    assert buffers["a"].read(size=1) == b"a"
    assert vmm.Residency(residency.arena).models() == []


def test_options_hints_and_bad_arguments():
    residency, _ = serve()
    residency.configure("b", pinned=True)
    with pytest.raises(vmm.OutOfMemory, match="pinned"):
        residency.acquire("a")
    residency.configure("b", idle_timeout=0.01)
    assert comes_true(lambda: residency.arena.is_paused("b"))
    residency.prefetch("a")
    assert comes_true(lambda: residency.stats("a").is_awake)
    residency.sleep("a")
    assert residency.arena.stats().resident_bytes == 0

    with pytest.raises(TypeError, match="none of the options"):
        residency.add("c", "c", pin=True)
    with pytest.raises(vmm.InvalidArgument, match='timeout: "soon" is not a time'):
        residency.acquire("a", timeout="soon")
    with pytest.raises(vmm.InvalidArgument, match="must be named"):
        residency.add("c", None)
    with pytest.raises(vmm.InvalidArgument, match="there is no model"):
        residency.acquire("c")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_hooks_exception_reaches_the_caller(streamed):
    residency, buffers = serve()
    residency.arena.configure("a", after_remap=refuse)
    with pytest.raises(Refused), residency.acquire("a", streamed=streamed) as lease:
        lease.wait()
    residency.arena.configure("a", before_unmap=residency.close)
    with pytest.raises(vmm.InvalidState, match="cannot close"):
        residency.acquire("b")
    residency.arena.configure("a", before_unmap=lambda: buffers["a"].read())
    assert is_intact(residency, buffers, "b")


@pytest.mark.isolated
def test_ctrl_c_ends_a_wait():
    # Python sets no handler if it starts with SIGINT ignored, as a background job does.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    residency, buffers = serve()

    def interrupt():
        comes_true(lambda: residency.stats("a").waiters == 1)
        os.kill(os.getpid(), signal.SIGINT)

    with residency.acquire("b"):
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            residency.acquire("a", timeout=float("inf"))
    assert residency.stats("a").waiters == 0
    assert is_intact(residency, buffers, "a")


@pytest.mark.isolated
@pytest.mark.parametrize("in_cycle", [False, True])
def test_a_residency_can_be_dropped_in_its_own_wake(in_cycle):
    residency, buffers = serve()
    arena = residency.arena
    residency.itself = residency if in_cycle else None
    owners = [residency]
    may_drop = threading.Event()
    arena.configure("a", after_remap=lambda: (may_drop.wait(), owners.clear(), gc.collect()))
    residency.prefetch("a")
    del residency
    may_drop.set()

    def can_read():
        try:
            return buffers["a"].read(size=1) == b"a"
        except vmm.InvalidState:
            return False

    assert comes_true(can_read)


def test_exit_waits_for_a_wake_and_not_for_a_waiter():
    program = """
        import threading, time, vmm
        arenas = [vmm.Arena(backend="host", quota=vmm.Quota("2MiB")) for _ in range(2)]
        waking, waiting = residencies = [vmm.Residency(arena) for arena in arenas]
        buffers = []
        for residency in residencies:
            for name in "ab":
                residency.add(name, name)
                buffers.append(residency.arena.allocate("2MiB", name))
        lease = waiting.acquire("b")
        threading.Thread(target=waiting.acquire, args="a", daemon=True).start()
        begun = threading.Event()
        hook = lambda: (begun.set(), time.sleep(0.2), print("awake"))
        waking.arena.configure("a", after_remap=hook)
        waking.prefetch("a")
        begun.wait()
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, "awake\n", "")


def test_the_margin_and_the_options_of_a_model_can_be_read():
    residency = vmm.Residency(vmm.Arena(backend="host", margin="1MiB"))
    residency.add("a", "a", priority=3, minimum_stay="1m")
    options = {"priority": 3, "pinned": False, "minimum_stay": 60, "idle_timeout": None}
    assert (residency.arena.margin(), residency.options("a")) == (MIB, options)
    residency.configure("a", idle_timeout=5)
    assert residency.options("a")["idle_timeout"] == 5
