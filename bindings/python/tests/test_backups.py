"""Files as backups, releases, saving ahead and moving backups, on the host backend."""

import gc
import os
import random
import time
import weakref

import pytest

import vmm

MIB = 1 << 20
IN_FILE = random.Random(1).randbytes(5 * MIB)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / os.fsdecode(b'w \xff "%s".bin')
    path.write_bytes(IN_FILE)
    return path


def test_a_file_backs_what_it_loaded(arena, path):
    first, second = arena.allocate(3 * MIB), arena.allocate(10)
    assert arena.load(first, "3m", path, 7, immutable=True).loaded_bytes == 3 * MIB
    arena.load_all(str(path), [(second, 4, 1), (second.data + 4, 6, 100)], immutable=True)
    path.unlink()
    assert (arena.pause().saved_bytes, arena.host_bytes()) == (0, 0)
    arena.resume()
    assert first.read() == IN_FILE[7 : 7 + 3 * MIB]
    assert second.read() == IN_FILE[1:5] + IN_FILE[100:106]


def test_a_truncated_immutable_file_leaves_the_tag_paused(arena, path):
    buffer = arena.allocate(MIB)
    arena.load(buffer, MIB, path, immutable=True)
    arena.pause()
    os.truncate(path, 100)
    with pytest.raises(vmm.Damaged, match="is truncated"):
        arena.resume()
    path.write_bytes(IN_FILE)
    arena.resume()
    assert buffer.read() == IN_FILE[:MIB]


def test_a_load_that_cannot_work_names_the_cause(arena, path):
    buffer = arena.allocate(MIB)
    os.mkfifo(path.with_name("pipe"))
    for file, offset, reason in [
        (path.with_name("gone"), 0, "No such file"),
        (path.with_name("pipe"), 0, "not a regular file"),
        ("a\0b", 0, "null character"),
        (path, 5 * MIB, "too few"),
        (path, -1, "not between 0"),
    ]:
        with pytest.raises(vmm.Error, match=reason):
            arena.load(buffer, MIB, file, offset)


class Remote:
    failure = None

    def __call__(self, offset, size):
        if self.failure:
            raise self.failure
        return memoryview(IN_FILE)[offset : offset + size]


def test_a_function_stands_in_for_a_file_and_its_exception_reaches_the_caller(arena):
    buffer, remote = arena.allocate(4 * MIB), Remote()
    arena.load(buffer, 4 * MIB, remote, 3)
    arena.pause()
    remote.failure = ConnectionError("no route")
    for call in (
        arena.resume,
        lambda: arena.resume_async().wait(),
        lambda: arena.resume_async().block(0, buffer),
        lambda: arena.read_backup(buffer, 1),
    ):
        with pytest.raises(ConnectionError, match="no route"):
            call()
    remote.failure = None
    arena.resume()
    assert buffer.read() == IN_FILE[3 : 3 + 4 * MIB]


def test_a_function_that_gives_other_bytes_than_were_asked_for_fails_the_load(arena):
    buffer = arena.allocate(100)
    with pytest.raises(vmm.Damaged, match="gave 3 bytes at offset 0, and not 100"):
        arena.load(buffer, 100, lambda offset, size: b"abc")
    with pytest.raises(TypeError):
        arena.load(buffer, 100, lambda offset, size: "text")


def test_a_function_is_kept_only_while_bytes_are_tied_to_it(arena):
    buffer, remote = arena.allocate(100), Remote()
    watch = weakref.ref(remote)
    arena.load(buffer, 100, remote)
    del remote
    gc.collect()
    assert watch() is not None
    buffer.free()
    deadline = time.monotonic() + 30
    while watch() is not None and time.monotonic() < deadline:
        time.sleep(0.001)
    assert watch() is None


def test_a_tag_is_saved_ahead_released_moved_and_woken_by_range(arena):
    buffers = [arena.allocate(2 * MIB) for _ in range(3)]
    for value, buffer in enumerate(buffers):
        buffer.fill(value)
    assert arena.save_ahead().saved_bytes == 6 * MIB
    report = arena.release(None, "3m")
    assert (report.released_bytes, report.saved_bytes) == (4 * MIB, 0)
    with pytest.raises(vmm.InvalidState):
        buffers[0].fill(9)
    assert arena.move_backups(None, "disk") == arena.stats().disk_bytes == 6 * MIB

    transfer = arena.resume_async(order=[(buffers[2].data + 5, 10), buffers[1]])
    transfer.block(0, buffers[2].data + 5, 10)
    with pytest.raises(vmm.InvalidArgument, match="lie outside"):
        transfer.block(0, buffers[2], 3 * MIB)
    assert transfer.wait().loaded_bytes == 4 * MIB
    assert [set(buffer.read()) for buffer in buffers] == [{0}, {1}, {2}]


def test_one_pause_chooses_the_contents(arena):
    buffer = arena.allocate(100)
    buffer.fill(1)
    assert arena.pause(contents="zero").saved_bytes == 0
    arena.resume()
    assert buffer.read() == bytes(100)


def test_a_removed_tag_lets_go_of_its_hooks(arena):
    hook = Remote()
    watch = weakref.ref(hook)
    arena.configure("t", before_unmap=hook)
    buffer = arena.allocate(1, "t")
    del hook
    with pytest.raises(vmm.InvalidState, match="has live buffers"):
        arena.remove_tag("t")
    assert watch() is not None
    buffer.free()
    arena.remove_tag("t")
    assert watch() is None
