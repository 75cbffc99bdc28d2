"""The registry and the limit, when files or descriptors are missing or another release runs."""

import fcntl
import os
import shutil
import signal
import struct
import sys

import pytest
from programs import CLIENT, COMMAND, MIB, OUT_OF_MEMORY, Machine, needs_command, wait_until

pytestmark = [pytest.mark.gpu, needs_command]

USE_UP_DESCRIPTORS = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    def use_up_descriptors():
        try:
            while True:
                os.dup(0)
        except OSError:
            pass
"""


def test_the_limit_holds_for_old_and_new_processes_once_the_registry_is_removed():
    with Machine() as machine:
        parent = machine.start("a", "--limit=64m")
        first = parent("(first := start_child('allocate(20 * MIB)')).pid")
        os.kill(first, signal.SIGSTOP)
        try:
            shutil.rmtree(machine.registry)
            assert parent("allocate(46 * MIB)") == OUT_OF_MEMORY
            parent("(second := start_child('allocate(20 * MIB), allocate(26 * MIB)')).pid")
            assert parent("memory_info()[0], nvml_memory_info()[1]") == (24 * MIB, 24 * MIB)
        finally:
            os.kill(first, signal.SIGKILL)
        parent("first.wait()")
        assert parent("allocate(46 * MIB)") == OUT_OF_MEMORY
        assert parent("read(allocate(44 * MIB), 1)") == [1]


def test_the_commands_find_programs_again_and_their_entries_end_with_them():
    with Machine() as machine:
        client = machine.start("a", "--limit=64m")
        address = client("allocate(4 * MIB)")
        for paused in (0, 4 * MIB):
            shutil.rmtree(machine.registry)
            wait_until(machine.rows)
            assert machine.row("a")["paused_bytes"] == paused
            machine.do("sleep", "a")
        assert client(f"read({address}, 4 * MIB)") == [1]
        other = machine.start("other", "--limit=64m")
        for each in (client, other):
            each.kill()
            each.wait()
        assert machine.rows() == []
        assert list(machine.registry.iterdir()) == []


@pytest.mark.stand_in
def test_programs_take_turns_straight_after_the_registry_is_removed():
    with Machine(100) as machine:
        first, second = (machine.start(name, "--minimum-stay=0") for name in "ab")
        addresses = [each("allocate(60 * MIB)") for each in (first, second)]
        for each, address in zip((first, second), addresses, strict=True):
            shutil.rmtree(machine.registry)
            assert each(f"read({address}, MIB)") == [1]
            wait_until(lambda: len(machine.rows()) == 2)


def test_processes_that_race_for_a_limit_stay_within_it():
    grab = """
        def grab():
            for count in range(100):
                try:
                    allocate(2 * MIB)
                except DriverError:
                    return count
    """
    with Machine() as machine:
        parent = machine.start("a", "--limit=64m")
        parent.define(grab)
        parent("(child := start_child('0')).pid")
        parent(f"child.stdin.write(b'exec(%a, globals()) or grab()\\n' % {grab.strip()!r})")
        assert parent("grab() + int(child.stdout.readline()) + grab()") == 32


def test_a_member_with_no_limit_counts_against_the_limit_of_another():
    with Machine(CUDA_DEVICE_MEMORY_LIMIT="64m") as machine:
        parent = machine.start("a")
        parent("os.environ.pop('CUDA_DEVICE_MEMORY_LIMIT')")
        parent("(child := start_child('allocate(40 * MIB)')).pid")
        assert parent("memory_info()[0]") == 24 * MIB
        assert parent("allocate(26 * MIB)") == OUT_OF_MEMORY


def test_allocations_that_exceed_the_limit_make_no_others_fail():
    with Machine() as machine:
        parent = machine.start("a", "--limit=64m")
        parent("allocate(8 * MIB)")
        parent("(child := start_child('0')).pid")
        exceed = "all(status('cuMemAlloc_v2', byref(c_uint64()), 62 * MIB) for _ in iter(int, 1))"
        parent(f"child.stdin.write({exceed.encode()} + b'\\n')")
        fit = "{status('cuMemFree_v2', get('cuMemAlloc_v2', 4 * MIB)) for _ in range(100)}"
        try:
            assert parent(fit) == {0}
        finally:
            parent("child.kill()")


def test_a_first_member_that_is_stopped_while_it_joins_holds_up_no_other(machine):
    machine.do("ps")
    with open(machine.registry / "group-own.limit", "wb") as ledger:
        os.fchmod(ledger.fileno(), 0o600)
        fcntl.flock(ledger, fcntl.LOCK_EX)
        program = ["env", "VMM_RUN_GROUP=own", sys.executable, "-S", CLIENT]
        client = machine.spawn(COMMAND, "run", "--limit=64m", *program)
        assert client("read(allocate(20 * MIB), 1), memory_info()[0]") == ([1], 44 * MIB)


def test_a_wait_for_a_later_member_that_is_stopped_while_it_joins_says_so(machine, new_errors):
    parent = machine.start("a", "--limit=64m")
    (path,) = machine.registry.glob("*.limit")
    with path.open() as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        parent.send("(child := start_child('allocate(20 * MIB)')) and memory_info()[0]")
        wait_until(lambda: "a stopped process of this program" in new_errors())
    assert parent.answer() == 44 * MIB


def test_the_users_own_files_in_the_registry_are_left_alone(machine):
    machine.do("ps")
    names = {"config.new", "config.socket", "build.status", "rate.limit"}
    for name in names:
        (machine.registry / name).write_text("mine")
    assert machine.vmm("run", sys.executable, "-S", CLIENT, input="").returncode == 0
    assert machine.rows() == []
    assert {path.name for path in machine.registry.iterdir()} == names


def test_a_process_that_fails_to_register_leaves_no_file():
    with Machine() as machine:
        program = ["env", "CUDA_DEVICE_MEMORY_LIMIT=much", sys.executable, "-S", CLIENT]
        assert "CUDA_DEVICE_MEMORY_LIMIT: " in machine.vmm("run", *program, input="").stderr
        assert machine.rows() == []
        assert list(machine.registry.iterdir()) == []


@pytest.mark.stand_in
def test_free_memory_counts_other_programs_from_their_start_to_their_end():
    with Machine(100) as machine:
        watcher = machine.start("watcher")
        watcher("allocate(20 * MIB)")
        other = machine.start("other")
        other("allocate(30 * MIB), time.sleep(0.1)")
        assert watcher("memory_info()[0]") == 80 * MIB
        other.kill()
        other.wait()
        assert watcher("memory_info()[0]") == 80 * MIB


@pytest.mark.stand_in
def test_a_program_with_no_free_descriptor_sleeps_wakes_and_takes_turns():
    with Machine(100) as machine:
        client = machine.start("a", "--limit=80m", "--minimum-stay=0")
        client.define(USE_UP_DESCRIPTORS)
        address = client("allocate(60 * MIB, 3)")
        other = machine.start("other", "--minimum-stay=0")
        client("use_up_descriptors()")
        machine.do("sleep", "a")
        other("allocate(60 * MIB)")
        client("use_up_descriptors()")
        assert client(f"read({address}, MIB), memory_info()") == ([3], (20 * MIB, 80 * MIB))
        assert client("allocate(22 * MIB)") == OUT_OF_MEMORY
        assert machine.state("other") == "asleep"


@pytest.mark.parametrize("is_idle", [False, True])
def test_a_spill_directory_can_come_late(tmp_path, new_errors, is_idle):
    with Machine() as machine:
        options = ["--idle=100ms"] if is_idle else []
        client = machine.start("a", "--max-host=0", f"--spill={tmp_path}", *options)
        tmp_path.rmdir()
        expected = client("scramble(address := allocate(8 * MIB), 8 * MIB)")
        if is_idle:
            wait_until(lambda: str(tmp_path) in new_errors())
            tmp_path.mkdir()
        else:
            assert str(tmp_path) in machine.vmm("sleep", "a").stderr
            tmp_path.mkdir()
            machine.do("sleep", "a")
        wait_until(lambda: machine.row("a")["disk_bytes"] >= 8 * MIB)
        assert client("checksum(address, 8 * MIB)") == expected


def test_a_process_of_another_format_is_refused_by_name(new_errors):
    message = "process 4321 runs under another release of vmm"
    with Machine() as machine:
        client = machine.start("a")
        with open(machine.registry / "0123abcd.new", "wb", buffering=0) as status:
            fcntl.flock(status, fcntl.LOCK_EX)
            status.write(struct.pack("Ii", 1, 4321).ljust(3000, b"\0"))
            os.rename(status.name, machine.registry / "0123abcd.status")
            refused = machine.vmm("run", "true")
            assert (refused.returncode, message in refused.stderr) == (1, True)
            assert message in machine.vmm("ps").stderr
            wait_until(lambda: message in new_errors())
            assert client("read(allocate(2 * MIB), 1)") == [1]
        machine.do("run", "true")


def test_a_release_that_opens_every_status_file_is_stopped_while_a_program_lives():
    with Machine() as machine:
        client = machine.start("a")
        (refusal,) = machine.registry.glob("* newer vmm*.status")
        with pytest.raises(NotADirectoryError):
            refusal.open()
        client.kill()
        client.wait()
        with pytest.raises(FileNotFoundError):
            refusal.open()
