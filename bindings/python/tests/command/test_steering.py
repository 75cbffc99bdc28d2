"""`vmm set`, `vmm sleep --hold` and `--deep-idle`."""

import json
import os
import signal
import time

import pytest
from programs import MIB, OUT_OF_MEMORY, Machine, needs_command, wait_until

pytestmark = [pytest.mark.gpu, needs_command]


def values_in(log, kind, key):
    events = map(json.loads, log.read_text().splitlines())
    return [event[key] for event in events if event["event"] == kind]


def test_a_limit_can_be_given_lowered_raised_and_lifted():
    with Machine() as machine:
        client = machine.start("a")
        whole = client("memory_info()[1]")
        address = client("allocate(20 * MIB, 7)")

        machine.do("set", "a", "--limit", "32m")
        assert machine.row("a")["limit_bytes"] == 32 * MIB
        assert client("memory_info()") == (12 * MIB, 32 * MIB)
        assert client("nvml_memory_info()") == [32 * MIB, 12 * MIB, 20 * MIB]
        assert client("allocate(14 * MIB)") == OUT_OF_MEMORY

        machine.do("set", "--limit=8m", "a")
        machine.do("sleep", "a")
        assert client(f"read({address}, 20 * MIB), memory_info()") == ([7], (0, 8 * MIB))
        assert client("allocate(2 * MIB)") == OUT_OF_MEMORY

        machine.do("set", "--limit=34m", str(client.pid))
        assert client("read(allocate(14 * MIB), 1)") == [1]
        machine.do("set", "--limit=none", machine.row("a")["id"])
        assert client("memory_info()[1]") == whole
        assert machine.row("a")["limit_bytes"] is None


def test_a_change_holds_for_all_processes_of_the_program_and_for_no_other():
    def settings():
        return [(row["name"], row["priority"], row["limit_bytes"]) for row in machine.rows()]

    with Machine() as machine:
        parent = machine.start("a", "--limit=16m", "--priority=1")
        machine.start("b", "--limit=16m", "--priority=1")
        parent("(first := start_child('0')).pid")
        machine.do("set", "--priority=-3", "--limit=64m", str(parent.pid))
        parent("(later := start_child('allocate(40 * MIB)')).pid")
        assert parent("memory_info()") == (24 * MIB, 64 * MIB)
        wait_until(lambda: settings() == [("a", -3, 64 * MIB)] * 3 + [("b", 1, 16 * MIB)])


def test_a_limit_cannot_be_raised_past_that_of_the_variables():
    with Machine(CUDA_DEVICE_MEMORY_LIMIT="32m") as machine:
        client = machine.start("a", "--limit=16m")
        machine.do("set", "--limit=none", "a")
        assert client("memory_info()[1], nvml_memory_info()[0]") == (32 * MIB, 32 * MIB)
        assert machine.row("a")["limit_bytes"] == 32 * MIB


def test_a_stopped_program_is_not_changed_behind_the_back_of_whoever_asked():
    with Machine() as machine:
        client = machine.start("a")
        os.kill(client.pid, signal.SIGSTOP)
        wait_until(lambda: machine.state("a") == "stopped")
        result = machine.vmm("set", "--priority=5", "a")
        assert (result.returncode, result.stderr) == (1, f"vmm: a ({client.pid}): it is stopped\n")
        os.kill(client.pid, signal.SIGCONT)
        machine.do("wake", "a")
        assert machine.row("a")["priority"] == 0


@pytest.mark.stand_in
def test_a_raised_priority_moves_a_waiting_call_to_the_front(tmp_path):
    log = tmp_path / "events"
    with Machine(100) as machine:
        holder, first, second = (machine.start(name, f"--log={log}") for name in "hab")
        holder("allocate(60 * MIB)")
        os.kill(holder.pid, signal.SIGSTOP)
        wait_until(lambda: machine.state("h") == "stopped")
        for name, waiter in (("a", first), ("b", second)):
            waiter.send("read(allocate(60 * MIB, 4), 1)")
            wait_until(lambda name=name: machine.state(name) == "waiting")
        machine.do("set", "b", "--priority=1")
        os.kill(holder.pid, signal.SIGCONT)
        assert first.answer() == second.answer() == [4]
        assert values_in(log, "turn", "name")[:2] == ["b", "a"]


@pytest.mark.parametrize(("options", "state"), [([], "asleep"), (["--deep"], "deep")])
def test_a_held_program_stays_asleep_past_its_timeout_until_it_is_woken(options, state):
    with Machine() as machine:
        client = machine.start("a", "--timeout=1s")
        address = client("allocate(4 * MIB, 9)")
        machine.do("sleep", "--hold", *options, "a")
        client.send(f"read({address}, 4 * MIB)")
        time.sleep(1.5)
        row = machine.row("a")
        assert (row["state"], row["held"], row["resident_bytes"]) == (state, True, 0)
        assert f" {state},held " in machine.do("ps")
        assert not client.has_answered()
        machine.do("wake", "a")
        assert client.answer() == [9]
        assert not machine.row("a")["held"]


@pytest.mark.parametrize("options", [[], ["--idle=100ms"]])
def test_an_idle_program_goes_on_to_a_deep_sleep_each_time(options, tmp_path):
    log = tmp_path / "events"
    with Machine() as machine:
        client = machine.start("a", "--deep-idle=1s", f"--log={log}", *options)
        address = client("allocate(4 * MIB, 9)")
        for use in (f"read({address}, 4 * MIB) == [9]", "memory_info()[0] > 0"):
            wait_until(lambda: machine.state("a") == "deep")
            start = time.monotonic()
            assert client(use) is True
        wait_until(lambda: machine.state("a") == "deep")
        assert time.monotonic() - start > 0.5
        wait_until(lambda: values_in(log, "deep_sleep", "reason")[:3] == ["idle"] * 3)


@pytest.mark.stand_in
def test_an_idle_program_that_cannot_sleep_deeply_says_so_once_and_goes_on(new_errors):
    with Machine(VMM_CUDA_STAND_IN_CHECKPOINTS="0") as machine:
        client = machine.start("a", "--deep-idle=100ms")
        address = client("allocate(4 * MIB, 9)")
        wait_until(lambda: "a cannot sleep deeply: " in new_errors())
        time.sleep(1.5)  # It has tried again by now.
        assert (machine.state("a"), new_errors()) == ("asleep", "")
        assert client(f"read({address}, 4 * MIB)") == [9]
