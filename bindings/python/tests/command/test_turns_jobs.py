"""Jobs of several processes, whose work on one GPU waits for their work on another."""

import contextlib
import ctypes
import mmap
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from programs import COMMAND, Machine, needs_command, wait_until

pytestmark = [pytest.mark.stand_in, needs_command]

RANK = [sys.executable, "-S", str(Path(__file__).with_name("collective_rank.py"))]


@contextlib.contextmanager
def running_job(machine: Machine, file: Path) -> Iterator[ctypes.c_uint64]:
    """Gives the count of its first rank's steps. Each of its two ranks has 12 MiB."""
    file.write_bytes(bytes(128))
    with file.open("r+b") as stream:
        shared = mmap.mmap(stream.fileno(), 0)
    libc, attributes, between_processes = ctypes.CDLL(None), ctypes.c_int(), 1
    libc.pthread_barrierattr_init(ctypes.byref(attributes))
    libc.pthread_barrierattr_setpshared(ctypes.byref(attributes), between_processes)
    barrier = ctypes.c_uint64.from_buffer(shared)
    assert libc.pthread_barrier_init(ctypes.byref(barrier), ctypes.byref(attributes), 2) == 0
    rank = shlex.join([*RANK, str(file)])
    script = f"{rank} 1 & echo $!; exec {rank} 0"
    second = machine.spawn(COMMAND, "run", f"--name={file.name}", "--", "sh", "-c", script).answer()
    try:
        yield ctypes.c_uint64.from_buffer(shared, 64)
    finally:
        os.kill(second, signal.SIGKILL)


def test_two_jobs_that_do_not_fit_together_take_turns(tmp_path):
    with (
        Machine(20, VMM_CUDA_STAND_IN_DEVICES="2") as machine,
        running_job(machine, tmp_path / "a") as steps_of_a,
    ):
        wait_until(lambda: steps_of_a.value > 0)
        with running_job(machine, tmp_path / "b") as steps_of_b:
            wait_until(lambda: [row["sleeps"] >= 4 for row in machine.rows()] == [True] * 4)
            for steps in (steps_of_a, steps_of_b):
                before = steps.value
                wait_until(lambda steps=steps, before=before: steps.value > before)


@pytest.mark.parametrize("child", ["0", "allocate(4 * MIB)"], ids=["no memory", "same GPU"])
def test_a_wake_does_not_wait_for_a_process_that_is_no_part_of_a_job(frozen_clock, child):
    with Machine(**frozen_clock) as machine:
        parent = machine.start("a")
        parent(f"(child := start_child({child!r})).pid, (address := allocate(4 * MIB, 3))")
        machine.do("sleep", "a")
        assert parent("read(address, 4 * MIB)") == [3]


def test_a_wake_waits_for_the_next_call_of_a_process_on_another_gpu(frozen_clock):
    with Machine(VMM_CUDA_STAND_IN_DEVICES="2", **frozen_clock) as machine:
        parent = machine.start("a")
        child = parent("(child := start_child('use(1), allocate(4 * MIB)')).pid")
        address = parent("allocate(4 * MIB, 3)")
        machine.do("sleep", "a")
        parent.send(f"read({address}, 4 * MIB)")
        wait_until(lambda: "waiting" in [row["state"] for row in machine.rows()])
        machine.do("wake", str(child))
        assert parent.answer() == [3]
