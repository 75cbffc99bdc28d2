"""Aligned, moved, growable and exported buffers, on the host backend."""

import ctypes
import socket
import time

import pytest

import vmm

SIZE = 4 << 20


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
