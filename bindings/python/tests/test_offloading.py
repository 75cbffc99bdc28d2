"""Memory that lies on the host, at its own addresses."""

import os
from xml.etree import ElementTree

import numpy
import pytest

import vmm

MIB = 1 << 20


@pytest.fixture
def quota() -> vmm.Quota:
    return vmm.Quota()


@pytest.fixture
def arena(quota: vmm.Quota) -> vmm.Arena:
    return vmm.Arena(backend="host", quota=quota)


def in_chunks(arena: vmm.Arena, tag: str = "experts") -> vmm.Buffer:
    """Four chunks of 2 MiB, full of sevens."""
    buffer = arena.allocate(8 * MIB, tag, chunk_size="2MiB")
    buffer.fill(7)
    return buffer


@pytest.mark.parametrize("backend", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_offloaded_memory_can_be_used_and_comes_back(backend: str, quota: vmm.Quota) -> None:
    arena = vmm.Arena(backend=backend, quota=quota)
    if backend == "gpu" and not arena.device.offloading:
        pytest.skip("the driver cannot offload")
    buffer = in_chunks(arena)
    arena.prepare_offload("experts", "3MiB")
    report = arena.offload("experts", "3MiB")
    assert report.offloaded_bytes == report.released_bytes == 4 * MIB
    assert arena.stats().offloaded_bytes == quota.used() == 4 * MIB
    assert buffer.read() == b"\7" * 8 * MIB
    buffer.write(b"written", 7 * MIB)
    assert arena.resume("experts").restored_bytes == 4 * MIB
    assert (arena.stats().offloaded_bytes, buffer.read(7 * MIB, 8)) == (0, b"written\7")


def test_an_array_outlives_its_arena_while_it_is_offloaded() -> None:
    arena = vmm.Arena(backend="host")
    array = numpy.from_dlpack(in_chunks(arena))
    arena.offload("experts")
    del arena
    assert (array == 7).all()


def test_ranges_move_in_whole_chunks(arena: vmm.Arena) -> None:
    first, second = in_chunks(arena), in_chunks(arena)
    assert arena.offload_range(first.data + 2 * MIB - 1, 2).offloaded_bytes == 4 * MIB
    assert arena.offload_ranges([second, (first, "1KiB")]).offloaded_bytes == 8 * MIB
    assert arena.resume_range(second).restored_bytes == 8 * MIB
    assert arena.resume_ranges(iter([(first, 1)])).restored_bytes == 2 * MIB
    assert arena.stats().offloaded_bytes == 2 * MIB
    assert first.read() == second.read() == b"\7" * 8 * MIB


def test_memory_can_begin_on_the_host(arena: vmm.Arena, quota: vmm.Quota) -> None:
    quota.set_limit(2 * MIB)
    buffer = arena.allocate("6MiB", offloaded_bytes="4MiB", chunk_size="2MiB")
    growable = arena.allocate_growable("8MiB")
    growable.commit_offloaded("2MiB", "2MiB")
    assert arena.stats().offloaded_bytes == 6 * MIB
    assert arena.offload_range(buffer.data + 2 * MIB, 4 * MIB).offloaded_bytes == 0


def test_a_resume_can_leave_offloaded_memory_where_it_is(arena: vmm.Arena) -> None:
    buffer = arena.allocate(2 * MIB, offloaded_bytes=vmm.UNLIMITED)
    buffer.write(b"kept")
    arena.pause()
    arena.resume(keep_offloaded=True)
    assert (arena.stats().offloaded_bytes, buffer.read(size=4)) == (2 * MIB, b"kept")


def test_a_tag_overflows_and_comes_back_once_there_is_room(
    arena: vmm.Arena, quota: vmm.Quota
) -> None:
    quota.set_limit(2 * MIB)
    arena.update("kv", overflow=True)
    arena.update("kv", retain=False)
    assert arena.options("kv")["overflow"]
    buffers = [arena.allocate(2 * MIB, "kv") for _ in range(2)]
    buffers[1].write(b"kept")
    arena.resume("kv")
    assert arena.stats().offloaded_bytes == 2 * MIB
    buffers[0].free()
    arena.resume("kv")
    assert (arena.stats().offloaded_bytes, buffers[1].read(size=4)) == (0, b"kept")


def test_a_move_without_room_changes_nothing(arena: vmm.Arena, quota: vmm.Quota) -> None:
    buffer = in_chunks(arena)
    arena.set_max_host_bytes(4 * MIB)
    with pytest.raises(vmm.OutOfMemory) as failure:
        arena.offload("experts")
    assert (failure.value.resource, arena.stats().offloaded_bytes) == ("host", 0)
    arena.offload("experts", 4 * MIB)
    quota.set_limit(6 * MIB)
    with pytest.raises(vmm.OutOfMemory) as failure:
        arena.resume()
    assert (failure.value.resource, arena.stats().offloaded_bytes) == ("quota", 4 * MIB)
    assert buffer.read() == b"\7" * 8 * MIB


def test_a_group_offloads_in_all_arenas_or_in_none() -> None:
    group = vmm.ArenaGroup(vmm.Arena(backend="host") for _ in range(2))
    _buffers = [in_chunks(arena) for arena in group.arenas]
    group.arenas[1].set_max_host_bytes(2 * MIB)
    with pytest.raises(vmm.OutOfMemory):
        group.offload("experts")
    assert [arena.stats().offloaded_bytes for arena in group.arenas] == [0, 0]
    assert [report.offloaded_bytes for report in group.offload("experts", 1)] == [2 * MIB] * 2


def test_mistakes_are_named(arena: vmm.Arena) -> None:
    buffer, foreign = in_chunks(arena), in_chunks(vmm.Arena(backend="host"))
    for mistake, words in [
        (lambda: arena.offload("exprets"), "exprets"),
        (lambda: arena.prepare_offload("exprets"), "exprets"),
        (lambda: arena.offload("experts", -1), "not a size"),
        (lambda: arena.offload_range(buffer, 9 * MIB), "bytes"),
        (lambda: arena.offload_ranges([buffer, foreign]), "buffer"),
        (lambda: arena.allocate(1, offloaded_bytes=1, stream=0), "no stream"),
        (lambda: arena.allocate(1, chunk_size=1), "chunk"),
    ]:
        with pytest.raises(vmm.InvalidArgument, match=words):
            mistake()
    assert (arena.stats().offloaded_bytes, arena.stats().live_buffers) == (0, 1)


@pytest.mark.isolated
def test_a_forked_child_leaves_offloaded_memory_alone(arena: vmm.Arena) -> None:
    buffer = in_chunks(arena)
    arena.offload("experts", 2 * MIB)
    arena.prepare_offload("experts")
    if (child := os.fork()) == 0:
        status = 1
        try:
            with pytest.raises(vmm.Error, match="fork"):
                arena.resume()
            del buffer, arena
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert buffer.read() == b"\7" * 8 * MIB


def test_the_memory_map_shows_what_is_offloaded(arena: vmm.Arena) -> None:
    buffer = in_chunks(arena)
    arena.offload_range(buffer.data + 2 * MIB, 1)
    picture = ElementTree.fromstring(arena.memory_map().to_svg())
    titles = [node.text for node in picture.findall(".//{*}title")]
    assert titles == ["2 MiB live", "2 MiB offloaded", "4 MiB live"]
