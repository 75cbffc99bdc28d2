"""A change that `confirm` or one arena of a group calls off leaves all as it was."""

import pytest
from refusal import Refused, refuse

import vmm

SIZE = 4 << 20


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
