"""The package on the host backend."""

import copy
import gc
import io
import mmap
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pytest

import vmm

MIB = 1 << 20


def random_array(arena, size, tag="default"):
    array = np.from_dlpack(arena.allocate(size, tag))
    array[:] = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    return array


def run(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_it_needs_neither_torch_nor_a_gpu():
    run("import sys, vmm; vmm.Arena().allocate(1); assert not {'torch', 'numpy'} & {*sys.modules}")


@pytest.mark.parametrize(
    "options",
    [{}, {"contents": "frozen"}, {"detect_changes": True, "pack": True, "verify": True}],
    ids=str,
)
def test_an_array_comes_back(arena, options):
    arena.configure("weights", **options)
    array = random_array(arena, 3 * MIB, "weights")
    expected = array.copy()
    assert arena.pause("weights").kept_bytes == 3 * MIB
    assert arena.is_paused("weights")
    assert arena.stats().resident_bytes == 0
    assert arena.read_backup(array.ctypes.data, 100) == expected[:100].tobytes()
    assert arena.resume().total_seconds > 0
    assert np.array_equal(array, expected)
    assert arena.generation("weights") == 1
    assert arena.is_frozen("weights") == ("contents" in options)


def test_a_backup_can_lie_on_disk(arena, tmp_path):
    arena.configure("default", storage="disk", directory=tmp_path)
    array = random_array(arena, 2 * MIB)
    expected = array.copy()
    arena.pause()
    assert (arena.stats().disk_bytes, arena.stats().backup_bytes) == (2 * MIB, 0)
    arena.resume()
    assert np.array_equal(array, expected)


@pytest.mark.parametrize("given", ["~/backups", "backups", "backups/../backups"])
def test_a_directory_is_resolved_when_it_is_given(
    arena: vmm.Arena, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, given: str
) -> None:
    (tmp_path / "backups").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    arena.configure("default", storage="disk", directory=given)
    monkeypatch.chdir("/")
    buffer = arena.allocate(MIB)
    arena.pause(buffer.tag)
    files = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert any(file.startswith(f"{tmp_path.resolve()}/backups/") for file in files)


@pytest.mark.parametrize("name", ["missing", "file", "null\0"])
def test_a_bad_directory_is_refused_when_it_is_given(
    arena: vmm.Arena, tmp_path: Path, name: str
) -> None:
    (tmp_path / "file").touch()
    with pytest.raises(vmm.InvalidArgument, match=name[:4]):
        arena.configure("default", storage="disk", directory=tmp_path / name)


@pytest.mark.parametrize("call", ["prepare", "pause", "swap"])
def test_unused_bytes_are_left_out_of_one_call(arena: vmm.Arena, call: str) -> None:
    buffer = arena.allocate(4 * MIB)
    arena.update("other")
    tags = ("default", "other") if call == "swap" else ()
    report = getattr(arena, call)(*tags, find_unused=lambda: iter([(buffer.data + MIB, 3 * MIB)]))
    assert report.kept_bytes == MIB
    arena.resume()
    assert arena.pause().kept_bytes == 4 * MIB


@pytest.mark.parametrize(
    ("error", "find_unused"),
    [
        (ZeroDivisionError, lambda: 1 / 0),
        (ZeroDivisionError, lambda: (1 / 0 for _ in "a")),
        (TypeError, lambda: None),
        (ValueError, lambda: [(1, 2, 3)]),
        (ValueError, lambda: [(1, -2)]),
    ],
)
def test_a_failure_of_unused_fails_the_pause(
    arena: vmm.Arena, error: type[Exception], find_unused: Callable[[], Any]
) -> None:
    buffer = arena.allocate(8)
    with pytest.raises(error):
        arena.pause(find_unused=find_unused)
    assert not arena.is_paused(buffer.tag)


@pytest.mark.parametrize("count", [48, 1000])
def test_an_error_names_every_tag_and_the_cause(arena: vmm.Arena, count: int) -> None:
    tags = [f"model/layer-{number}/attention" for number in range(count)]
    for tag in tags:
        arena.update(tag)
    buffer = arena.allocate(8, tags[-1])
    arena.set_max_host_bytes(0)
    with pytest.raises(vmm.OutOfMemory, match="out of host memory") as caught:
        arena.pause(tags)
    assert all(tag in str(caught.value) for tag in tags)
    assert not arena.is_paused(buffer.tag)


def test_a_misspelt_tag_is_an_error_that_lists_the_known_ones(arena: vmm.Arena) -> None:
    buffer = arena.allocate(8, "weights")
    arena.pause(buffer.tag)
    for call in (arena.resume, arena.resume_async, arena.pause, arena.freeze, arena.drop_backups):
        with pytest.raises(vmm.InvalidArgument, match='no tag "weight"; the tags are "weights"'):
            call("weight")
    assert (arena.is_paused("weight"), arena.is_paused("weights")) == (False, True)


def test_a_tracer_with_one_function_is_refused() -> None:
    with pytest.raises(TypeError, match="tracer must be callable"):
        vmm.Arena(backend="host", tracer=(print, None))


def test_a_frozen_buffer_is_read_only(arena: vmm.Arena) -> None:
    buffer = arena.allocate(8)
    buffer.fill(3)
    arena.freeze(buffer.tag)
    array = np.from_dlpack(buffer)
    assert (array.flags.writeable, array[0], buffer.read(7)) == (False, 3, b"\3")
    for version in (None, (0, 8)):
        with pytest.raises(BufferError, match="frozen"):
            buffer.__dlpack__(max_version=version)
    for write in (lambda: buffer.write(b"1"), lambda: buffer.fill(1)):
        with pytest.raises(vmm.InvalidState, match="frozen"):
            write()
    arena.unfreeze(buffer.tag)
    assert np.from_dlpack(buffer).flags.writeable


def test_any_buffer_on_the_host_can_be_written(arena: vmm.Arena) -> None:
    buffer, square = arena.allocate(16), np.arange(4, dtype=np.float32).reshape(2, 2)
    for source in (square, square.T, square[:, 0], square.tobytes(), b""):
        buffer.write(source)
        assert buffer.read().startswith(memoryview(source).tobytes())


def test_marked_bytes_outlast_poison(arena):
    arena.configure("kv", contents="poison")
    buffer = arena.allocate("2MiB", "kv")
    buffer.write(b"scale")
    arena.mark(buffer, 4, "keep")
    arena.update("unused")
    arena.pause(["kv", "unused"])
    arena.resume(tag for tag in ["kv"])
    assert buffer.read(0, 5) == b"scal\xff"


def test_no_tags_is_not_all_tags(arena):
    buffer = arena.allocate(1)
    assert arena.pause([]).released_bytes == 0
    assert arena.find(buffer.data) == (buffer.data, 1, "default")


def test_out_of_memory_says_what_ran_out_and_can_be_tried_again():
    quota = vmm.Quota("4MiB", parent=vmm.Quota("1g"))
    arena = vmm.Arena(backend="host", quota=quota)
    first = arena.allocate("4MiB", "first")
    first.fill(1)
    arena.pause()
    second = arena.allocate("4MiB", "second")
    with pytest.raises(MemoryError, match="quota") as caught:
        arena.resume()
    assert (caught.value.resource, caught.value.requested) == ("quota", 4 * MIB)
    arena.swap(second.tag, "first")
    assert first.read(size=1) == b"\1"
    assert (quota.limit(), quota.used(), quota.available()) == (4 * MIB, 4 * MIB, 0)


def test_a_named_quota_is_shared():
    name = f"python-test-{os.getpid()}"
    first = vmm.Quota.named(name, "2MiB")
    vmm.Quota.named(name, 0).set_limit("4MiB")
    assert first.limit() == 4 * MIB


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda a: a.allocate(-1)),
        (ValueError, lambda a: a.allocate(2**64)),
        (ValueError, lambda a: a.allocate("a lot")),
        (ValueError, lambda a: a.allocate(1.5)),
        (TypeError, lambda a: a.allocate(None)),
        (ValueError, lambda a: a.allocate(1, "a\0b")),
        (ValueError, lambda a: a.allocate(1, stream=1)),
        (ValueError, lambda a: a.allocate(4).write(b"12345")),
        (ValueError, lambda a: a.allocate(4).read(-1)),
        (ValueError, lambda a: a.configure("t", contents="kept")),
        (TypeError, lambda a: a.configure("t", packed=True)),
        (TypeError, lambda a: a.pause([1])),
        (TypeError, lambda a: a.configure("t", after_remap="later")),
        (ValueError, lambda a: a.allocate(4).write(b"1", -1)),
        (ValueError, lambda a: a.find(2**64)),
        (TypeError, copy.deepcopy),
        (ValueError, lambda a: vmm.Arena(threads=-1)),
        (vmm.Unavailable, lambda a: vmm.Arena(99)),
    ],
)
def test_bad_arguments_raise(arena, error, call):
    with pytest.raises(error):
        call(arena)


def test_paused_and_freed_buffers_raise(arena):
    buffer = arena.allocate(8, "asleep")
    arena.pause()
    for call in (buffer.read, buffer.__dlpack__, lambda: arena.allocate(8, "asleep")):
        with pytest.raises(vmm.InvalidState, match='"asleep" is paused'):
            call()
    arena.resume()
    buffer.free()
    buffer.free()
    with pytest.raises(vmm.InvalidState, match="freed"):
        buffer.read()


def test_a_stream_ordered_free_leaves_cache(arena):
    arena.allocate("4MiB", stream=0).free(stream=0)
    arena.device.synchronize()
    assert arena.trim() >= 4 * MIB


@pytest.mark.parametrize("stream", [None, 0])
def test_exports_keep_the_memory_until_the_last_is_gone(arena, stream):
    buffer = arena.allocate(MIB)
    exports = [np.from_dlpack(buffer), buffer.__dlpack__(), buffer.__dlpack__(max_version=(1, 0))]
    buffer.free(stream)
    while exports:
        assert arena.stats().live_buffers == 1
        exports.pop()
    assert arena.stats().live_buffers == 0


def test_an_array_outlives_its_arena():
    array = random_array(vmm.Arena(backend="host"), MIB)
    gc.collect()
    assert array.any()


def test_exit_is_quiet_with_exports_and_a_transfer_alive():
    run(
        "import time, numpy, vmm\n"
        "arena = vmm.Arena(backend='host')\n"
        "arena.configure('default', before_unmap=lambda: time.sleep(0.2))\n"
        "array, capsule = numpy.from_dlpack(arena.allocate(99)), arena.allocate(9).__dlpack__()\n"
        "transfer = arena.pause_async()"
    )


@pytest.mark.parametrize("pause", [vmm.Arena.pause, lambda arena: arena.pause_async().wait()])
def test_the_exception_of_a_hook_fails_the_pause(arena, pause):
    arena.configure("default", before_unmap=lambda: 1 / 0)
    buffer = arena.allocate(8)
    with pytest.raises(ZeroDivisionError):
        pause(arena)
    assert not arena.is_paused(buffer.tag)


def test_a_blocked_call_releases_the_gil(arena):
    go_on = threading.Event()
    arena.configure("default", before_unmap=go_on.wait)
    buffer = arena.allocate(8)
    buffer.fill(9)
    transfer = arena.pause_async()
    assert not transfer.is_done()
    threading.Timer(0.1, go_on.set).start()
    transfer.wait()
    transfer = arena.resume_async(order=[buffer])
    transfer.block(0, buffer)
    transfer.wait()
    assert buffer.read(7) == b"\x09"


def test_host_memory_is_held_while_it_is_registered(arena):
    memory = mmap.mmap(-1, MIB)
    with arena.device.register_host(memory) as address:
        assert address == np.frombuffer(memory, np.uint8).ctypes.data
        with pytest.raises(BufferError):
            memory.close()
    memory.close()
    assert 0 < arena.device.memory_info().free <= arena.device.memory_info().total


@pytest.mark.parametrize(("delay", "ending"), [(0, "4 MiB of 4 MiB\n"), (60, "")])
def test_only_a_long_pause_shows_a_bar(delay, ending):
    screen = io.StringIO()
    arena = vmm.Arena(backend="host", on_progress=vmm.ProgressBar(delay, screen))
    buffer = arena.allocate("4MiB")
    arena.pause(buffer.tag)
    assert screen.getvalue()[-15:] == ending


def test_a_tracer_sees_balanced_ranges():
    events = []
    arena = vmm.Arena(backend="host", tracer=(events.append, lambda: events.append(None)))
    buffer = arena.allocate(8)
    arena.pause(buffer.tag)
    assert events[0] == 'pause tag "default"'
    assert events.count(None) * 2 == len(events)


def test_the_map_shows_tags_as_text(arena):
    tags = ['<script>&"', "bell\a", "веса"]
    buffers = [arena.allocate(MIB, tag) for tag in tags]
    arena.pause(buffers[0].tag)
    picture = ElementTree.fromstring(arena.memory_map()._repr_svg_())
    words = "\n".join(picture.itertext())
    for expected in ('<script>&" (paused)', r"bell\x07 (resident)", "веса", "1 MiB live"):
        assert expected in words
    assert {node.tag.split("}")[1] for node in picture.iter()} == {"svg", "rect", "text", "title"}
