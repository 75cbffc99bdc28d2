"""Ordinary tools write to the file of a paused tag."""

import ctypes
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import vmm

SIZE = 20 << 20
OLD = random.Random(1).randbytes(SIZE)
NEW = random.Random(2).randbytes(SIZE)


def command(*words):
    def run(source, path):
        if shutil.which(words[0]) is None:
            pytest.skip(f"{words[0]} is not installed")
        subprocess.run([word.format(source=source, path=path) for word in words], check=True)

    return run


def truncate_with_the_gil_held(_source, path):
    assert ctypes.PyDLL(None).truncate(os.fsencode(path), ctypes.c_long(0)) == 0


WRITERS = {
    "shutil.copy": shutil.copy,
    "with the GIL": truncate_with_the_gil_held,
    "cp": command("cp", "{source}", "{path}"),
    "curl": command("curl", "-s", "-o", "{path}", "file://{source}"),
    "rsync": command("rsync", "-I", "--inplace", "{source}", "{path}"),
    # It opens with O_NONBLOCK, and so is refused until the old bytes have been copied.
    "truncate": command("sh", "-c", "until truncate -s 0 {path}; do sleep 0.01; done"),
}


@pytest.fixture(params=[None, "/dev/shm"], ids=["TMPDIR", "tmpfs"])
def path(request):
    with tempfile.TemporaryDirectory(dir=request.param) as folder:
        Path(folder, "weights").write_bytes(OLD)
        Path(folder, "new").write_bytes(NEW)
        yield Path(folder, "weights")


def paused_from(path, **options):
    arena = vmm.Arena(backend="host")
    buffer = arena.allocate(SIZE, "w")
    arena.load(buffer, SIZE, path, **options)
    return arena, buffer, arena.pause()


@pytest.mark.parametrize("writer", WRITERS)
def test_the_resume_gives_the_old_bytes(path, writer):
    arena, buffer, _ = paused_from(path)
    for _ in range(2):
        WRITERS[writer](path.with_name("new"), path)
        assert path.read_bytes() in (NEW, b"")
        arena.resume()
        assert buffer.read() == OLD
        arena.pause()


def test_two_processes_keep_their_bytes_of_one_file(path):
    script = f"""
import shutil, vmm
arena = vmm.Arena(backend="host")
buffer = arena.allocate({SIZE}, "w")
arena.load(buffer, {SIZE}, {str(path)!r})
old = buffer.read()
arena.pause()
shutil.copy({str(path.with_name("new"))!r}, {str(path)!r})
arena.resume()
assert buffer.read() == old
"""
    arena, buffer, _ = paused_from(path)
    subprocess.run([sys.executable, "-c", script], check=True)
    arena.resume()
    assert buffer.read() == OLD


def test_an_immutable_file_is_trusted_even_while_it_is_open_for_writing(path):
    with path.open("r+b") as file:
        arena, _buffer, report = paused_from(path, immutable=True)
        assert report.saved_bytes == 0
        file.write(NEW)
    with pytest.raises(vmm.Error, match="has changed since it was loaded"):
        arena.resume()
