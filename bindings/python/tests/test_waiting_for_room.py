"""What a hand-over of memory to another process needs of an arena."""

import pytest

import vmm

SIZE = 8 << 20


@pytest.fixture
def quota() -> vmm.Quota:
    return vmm.Quota()


@pytest.fixture
def arena(quota: vmm.Quota) -> vmm.Arena:
    return vmm.Arena(backend="host", quota=quota)


@pytest.fixture
def without_room(arena: vmm.Arena, quota: vmm.Quota) -> vmm.Buffer:
    buffer = arena.allocate(SIZE)
    buffer.fill(7)
    arena.pause()
    quota.set_limit(0)
    return buffer


def test_a_resume_goes_on_once_there_is_room(
    arena: vmm.Arena, quota: vmm.Quota, without_room: vmm.Buffer
) -> None:
    limits = [0, SIZE]

    def wait_for_room() -> bool:
        quota.set_limit(limits.pop(0))
        return True

    arena.resume(wait_for_room=wait_for_room)
    assert limits == []
    assert without_room.read() == b"\7" * SIZE


@pytest.mark.parametrize(
    ("wait_for_room", "error"),
    [(lambda: False, vmm.OutOfMemory), (lambda: 1 / 0, ZeroDivisionError), (3, TypeError)],
)
def test_a_resume_that_stops_waiting_loses_nothing(
    arena: vmm.Arena,
    quota: vmm.Quota,
    without_room: vmm.Buffer,
    wait_for_room: object,
    error: type[Exception],
) -> None:
    with pytest.raises(error):
        arena.resume(wait_for_room=wait_for_room)
    assert arena.is_paused(without_room.tag)
    quota.set_limit(SIZE)
    arena.resume()
    assert without_room.read() == b"\7" * SIZE


def test_prepare_release_gets_only_the_host_memory_that_the_release_needs(arena: vmm.Arena) -> None:
    _buffers = [arena.allocate(SIZE) for _ in range(3)]
    arena.prepare_release("default", "8MiB")
    assert arena.stats().backup_bytes == SIZE
    assert arena.release("default", SIZE).released_bytes == SIZE
    assert arena.stats().backup_bytes == SIZE
