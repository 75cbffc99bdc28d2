"""Residencies, groups, and changing tags and buffers in place."""

import asyncio
import ctypes
import gc
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import vmm

MIB = 1 << 20
SIZE = 4 * MIB


class Refused(Exception):
    pass


def refuse():
    raise Refused


def comes_true(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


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


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_group_changes_all_or_none(culprit):
    group = vmm.ArenaGroup(vmm.Arena(backend="host") for _ in range(2))
    buffers = [arena.allocate(SIZE, "a") for arena in group.arenas]
    group.arenas[culprit].configure("a", before_unmap=refuse)
    with pytest.raises(Refused):
        group.pause()
    assert [arena.is_paused("a") for arena in group.arenas] == [False, False]

    group.arenas[culprit].configure("a")
    assert [report.released_bytes for report in group.pause(contents="poison")] == [SIZE, SIZE]
    group.arenas[culprit].set_limit("a", 0)
    with pytest.raises(vmm.OutOfMemory, match=f"arena {culprit} of the group"):
        group.resume()
    assert [arena.is_paused("a") for arena in group.arenas] == [True, True]
    group.arenas[culprit].set_limit("a", SIZE)
    group.swap(None, "a")
    assert [buffer.read(size=1) for buffer in buffers] == [b"\xff", b"\xff"]


def test_update_keeps_the_other_options_and_hook():
    arena = vmm.Arena(backend="host")
    buffer = arena.allocate(1, "a")
    calls = []

    def old():
        calls.append("old")

    arena.configure(
        "a", contents="poison", before_unmap=old, after_remap=lambda: calls.append("after")
    )
    arena.update("a", retain=True)
    arena.update("a", before_unmap=lambda: calls.append("new"))
    gone = weakref.ref(old)
    del old
    assert gone() is None
    arena.pause()
    arena.resume()
    assert (calls, buffer.read()) == (["new", "after"], b"\xff")


def test_a_buffer_is_aligned_and_moves_to_another_tag():
    arena = vmm.Arena(backend="host")
    small = [arena.allocate(1, "small"), arena.allocate(1, "small", alignment="64KiB")]
    assert small[1].data % (64 << 10) == 0
    with pytest.raises(vmm.InvalidArgument, match="both a stream and an alignment"):
        arena.allocate(1, stream=0, alignment=512)

    buffer = arena.allocate(SIZE, "from")
    buffer.fill(7)
    arena.move_buffer(buffer, "to")
    arena.remove_tag("from")
    assert (buffer.tag, arena.tags()) == ("to", ["small", "to"])
    arena.pause("to")
    with pytest.raises(vmm.InvalidState, match='"to" is paused'):
        buffer.read()
    arena.resume()
    assert buffer.read() == b"\7" * SIZE


def test_a_pause_or_a_resume_can_be_called_off_at_its_end():
    arena = vmm.Arena(backend="host")
    arena.configure("a", contents="zero")
    buffer = arena.allocate(SIZE, "a")
    buffer.fill(1)
    with pytest.raises(Refused):
        arena.pause(confirm=refuse)
    assert (buffer.read(size=1), arena.contents("a"), arena.contents("b")) == (
        b"\1",
        "zero",
        "keep",
    )
    arena.pause()
    with pytest.raises(Refused):
        arena.resume(confirm=refuse)
    assert arena.stats().resident_bytes == 0


def test_a_transfer_can_be_awaited_while_other_tasks_run():
    arena, may_go_on = vmm.Arena(backend="host"), threading.Event()
    arena.configure("a", before_unmap=may_go_on.wait)
    buffer = arena.allocate(SIZE, "a")

    async def pause():
        asyncio.get_running_loop().call_soon(may_go_on.set)
        return await arena.pause_async()

    assert asyncio.run(pause()).saved_bytes == buffer.size


def test_a_growable_buffer_has_memory_for_its_size_alone():
    arena = vmm.Arena(backend="host")
    buffer = arena.allocate_growable("1GiB", "kv")
    for size in (2 * SIZE, SIZE):
        buffer.resize(size)
        assert buffer.size == arena.stats("kv").resident_bytes == size
    with pytest.raises(vmm.InvalidArgument):
        buffer.resize(buffer.capacity + 1)
    del buffer
    assert arena.stats().live_buffers == 0


def test_the_pages_of_a_growable_buffer_come_and_go_one_by_one():
    arena = vmm.Arena(backend="host")
    buffer = arena.allocate_growable("1GiB", "kv", page_size=SIZE)
    buffer.commit(SIZE, 1)
    assert (buffer.page_size, buffer.committed_bytes()) == (SIZE, SIZE)
    ctypes.memset(buffer.data + SIZE, 7, 1)
    buffer.alias(3 * SIZE, buffer, SIZE, SIZE)
    buffer.decommit(SIZE, SIZE, wait="none")
    assert [buffer.is_committed(page * SIZE, 1) for page in (1, 3)] == [False, True]
    assert ctypes.string_at(buffer.data + 3 * SIZE, 1) == b"\7"
    buffer.commit_ahead(SIZE)
    while not buffer.is_committed(0, SIZE):
        time.sleep(0.001)


def test_confirm_can_call_off_a_transfer_and_the_change_of_a_group():
    group = vmm.ArenaGroup(vmm.Arena(backend="host") for _ in range(2))
    buffers = [arena.allocate(SIZE, "a") for arena in group.arenas]
    with pytest.raises(Refused):
        group.pause(confirm=refuse)
    arena = group.arenas[0]
    assert arena.is_writable(buffers[0])
    reports = group.pause(find_unused=lambda: [(buffers[0].data, SIZE)])
    assert [report.kept_bytes for report in reports] == [0, SIZE]
    with pytest.raises(Refused):
        arena.resume_async(confirm=refuse).wait()
    with pytest.raises(Refused):
        arena.swap_async([], "a", confirm=refuse).wait()
    assert not arena.is_writable(buffers[0])


def test_the_margin_and_the_options_of_a_model_can_be_read():
    residency = vmm.Residency(vmm.Arena(backend="host", margin="1MiB"))
    residency.add("a", "a", priority=3, minimum_stay="1m")
    options = {"priority": 3, "pinned": False, "minimum_stay": 60, "idle_timeout": None}
    assert (residency.arena.margin(), residency.options("a")) == (MIB, options)
    residency.configure("a", idle_timeout=5)
    assert residency.options("a")["idle_timeout"] == 5


def test_an_exported_buffer_pauses_once_its_import_has_let_go():
    arena, (sender, receiver) = vmm.Arena(backend="host"), socket.socketpair()
    arena.set_properties("a", shareable=True)
    buffer = arena.allocate(SIZE, "a")
    buffer.fill(7)
    with sender, receiver:
        arena.export_buffer(buffer, sender)
        imported = arena.import_buffer(receiver, "read")
        with pytest.raises(vmm.InvalidState, match="exported"):
            arena.pause()
        assert imported.is_mapped()
        imported.unmap()
        assert not imported.is_mapped()
        arena.pause()
        arena.resume()
        arena.export_buffer(buffer, sender)
        imported.remap(receiver)
    assert ctypes.string_at(imported.data, imported.size) == b"\7" * SIZE
