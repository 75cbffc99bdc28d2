"""Several threads can use one object."""

import contextlib
import mmap
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest

import vmm

pytestmark = pytest.mark.isolated

MIB = 1 << 20
ROUNDS = 60


@pytest.fixture
def arena() -> Iterator[vmm.Arena]:
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield vmm.Arena(backend="host", max_cached_bytes=0, threads=1)
    sys.setswitchinterval(interval)


def together(*functions: Callable[[], object]) -> list[object]:
    barrier = threading.Barrier(len(functions))

    def run(function: Callable[[], object]) -> object:
        barrier.wait()
        return function()

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(run, functions))


@pytest.mark.parametrize("stream", [None, 0])
def test_free_beside_copies_and_another_free(arena: vmm.Arena, stream: int | None) -> None:
    data = b"\7" * 4 * MIB

    def one_round(buffer: vmm.Buffer) -> None:
        buffer.write(data)
        copying = threading.Event()

        def until_freed(copy: Callable[[], object]) -> None:
            with contextlib.suppress(vmm.InvalidState):
                while copy() in (None, data):
                    copying.set()
                pytest.fail("other bytes were read")

        def free() -> None:
            copying.wait()
            buffer.free(stream)

        copies = buffer.read, lambda: buffer.write(data), lambda: buffer.fill(7)
        together(free, free, *(lambda copy=copy: until_freed(copy) for copy in copies))

    for _ in range(ROUNDS // 3):
        one_round(arena.allocate(len(data)))
        assert arena.stats().live_buffers == 0


@pytest.mark.parametrize(
    ("close", "reopen"),
    [
        (lambda arena: arena.pause(), vmm.Arena.resume),
        (lambda arena: arena.pause_async("default").wait(), vmm.Arena.resume),
        (lambda arena: arena.swap("default", "other"), vmm.Arena.resume),
        (lambda arena: arena.freeze("default"), lambda arena: arena.unfreeze("default")),
    ],
    ids=["pause", "pause_async", "swap", "freeze"],
)
def test_a_write_beside_a_change_is_whole_or_refused(
    arena: vmm.Arena, close: Callable[[vmm.Arena], object], reopen: Callable[[vmm.Arena], object]
) -> None:
    arena.update("other")
    buffer, writing = arena.allocate(4 * MIB), threading.Event()

    def write_until_refused() -> int:
        value = 0
        with contextlib.suppress(vmm.InvalidState):
            while True:
                buffer.fill((value + 1) % 256)
                value = (value + 1) % 256
                writing.set()
        return value

    for _ in range(ROUNDS // 3):
        writing.clear()
        last, _ = together(write_until_refused, lambda: writing.wait() and close(arena))
        reopen(arena)
        assert buffer.read() == bytes([last]) * buffer.size


@pytest.mark.parametrize("in_background", [False, True])
def test_hooks_can_copy_and_progress_cannot(in_background: bool) -> None:
    refusals = []

    def on_progress(done: int, total: int) -> None:
        with pytest.raises(vmm.InvalidState, match="busy with the call") as refusal:
            buffer.write(b"lost")
        refusals.append(refusal)

    arena = vmm.Arena(backend="host", on_progress=on_progress)
    buffer, seen = arena.allocate(4), []
    arena.configure(
        "default",
        before_unmap=lambda: buffer.write(b"kept"),
        after_remap=lambda: seen.append(buffer.read()),
    )
    arena.pause_async().wait() if in_background else arena.pause()
    arena.resume()
    assert (seen, len(refusals)) == ([b"kept"], 2)


def test_a_copy_does_not_wait_for_the_transfer_of_another_tag(arena: vmm.Arena) -> None:
    frozen, paused, _arriving = (arena.allocate(4, tag) for tag in ("frozen", "paused", "arriving"))
    frozen.write(b"kept")
    arena.freeze("frozen")
    arena.pause(["paused", "arriving"])
    go_on = threading.Event()
    transfer = arena.resume_async("arriving", confirm=go_on.wait)
    try:
        assert frozen.read() == b"kept"
        with pytest.raises(vmm.InvalidState, match="is paused"):
            paused.read()
    finally:
        go_on.set()
    transfer.wait()


def test_a_hook_does_not_wait_for_another_arena_of_its_group() -> None:
    group = vmm.ArenaGroup(vmm.Arena(backend="host") for _ in range(2))
    leaving, arriving = group.arenas[0].allocate(4, "a"), group.arenas[1].allocate(4, "b")
    group.arenas[1].pause()
    group.arenas[0].configure("a", before_unmap=lambda: leaving.write(arriving.read()))
    with pytest.raises(vmm.InvalidState, match="a callback cannot wait"):
        group.swap("a", "b")
    assert not group.arenas[0].is_paused("a")


@pytest.mark.parametrize("error", [ZeroDivisionError, vmm.OutOfMemory])
def test_every_wait_raises_the_same_exception(arena: vmm.Arena, error: type[Exception]) -> None:
    buffer = arena.allocate(MIB)
    if error is ZeroDivisionError:
        arena.configure(buffer.tag, before_unmap=lambda: 1 / 0)
    arena.set_max_host_bytes(0)
    transfer = arena.pause_async()

    def failure() -> Exception:
        with pytest.raises(error) as caught:
            transfer.wait()
        return caught.value

    assert len({*together(failure, failure, failure), failure()}) == 1


def test_block_and_wait_raise_the_same_exception() -> None:
    arena = vmm.Arena(backend="host")
    buffer = arena.allocate(8)
    arena.pause(buffer.tag)
    other = arena.allocate(8, "other")
    arena.configure(other.tag, before_unmap=lambda: 1 / 0)
    transfer = arena.swap_async(other.tag, buffer.tag)
    with pytest.raises(ZeroDivisionError) as first:
        transfer.block(0, buffer)
    with pytest.raises(ZeroDivisionError) as second:
        transfer.wait()
    assert first.value is second.value


def test_every_wait_returns_the_same_report(arena: vmm.Arena) -> None:
    buffer = arena.allocate(MIB)
    transfer = arena.pause_async(buffer.tag)
    assert len({*together(transfer.wait, transfer.wait), transfer.wait()}) == 1


def test_a_callback_cannot_wait_for_its_own_transfer(arena: vmm.Arena) -> None:
    started, buffer = threading.Event(), arena.allocate(8)

    def hook() -> None:
        started.wait()
        with pytest.raises(vmm.InvalidState, match="cannot wait"):
            transfer.wait()

    arena.configure(buffer.tag, before_unmap=hook)
    transfer = arena.pause_async()
    started.set()
    assert transfer.wait().kept_bytes >= buffer.size


def test_configure_beside_configure_and_pauses(arena: vmm.Arena) -> None:
    buffer, calls = arena.allocate(8), []

    def configure() -> None:
        for _ in range(5 * ROUNDS):
            arena.configure(buffer.tag, before_unmap=lambda: calls.append("ran"))

    def cycle() -> None:
        for _ in range(ROUNDS):
            arena.pause()
            arena.resume()

    configure()
    together(configure, configure, cycle)
    cycle()
    assert len(calls) == 2 * ROUNDS


def test_one_memory_is_held_until_its_last_registration_ends(arena: vmm.Arena) -> None:
    memory = mmap.mmap(-1, MIB)

    def register() -> None:
        for _ in range(ROUNDS):
            with arena.device.register_host(memory), pytest.raises(BufferError):
                memory.close()

    together(register, register)
    memory.close()


def test_threads_get_one_process_arena_and_one_gives_its_options() -> None:
    def open_with_options() -> vmm.Arena | None:
        with contextlib.suppress(vmm.InvalidState):
            return vmm.Arena.of_process(backend="host")

    opened = [arena for arena in together(*[open_with_options] * 4) if arena]
    assert opened == [vmm.Arena.of_process()]
