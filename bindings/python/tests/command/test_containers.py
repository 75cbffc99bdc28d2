"""Programs that share the registry's folder, but no process ids and no other folder of vmm."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from programs import CLIENT, COMMAND, MIB, Machine, needs_command, wait_until

# What follows it is process 1, with no capabilities. It has its own /proc, network, /dev/shm and
# /var/tmp.
CONTAINER = [
    *("unshare", "--map-current-user", "--keep-caps", "--pid", "--kill-child", "--mount-proc"),
    *("--net", "--ipc", "--uts", "sh", "-ec"),
    'mount -t tmpfs none /dev/shm; mount -t tmpfs none /var/tmp; exec "$@"',
    *("sh", "setpriv", "--no-new-privs", "--bounding-set=-all", "--inh-caps=-all"),
]

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in, needs_command]


@pytest.fixture(autouse=True, scope="module")
def _needs_namespaces():
    if not shutil.which("unshare") or subprocess.run([*CONTAINER, COMMAND, "--version"]).returncode:
        pytest.skip("this machine does not let the user make namespaces")


def start_in_container(machine, name, *options):
    program = [sys.executable, "-S", CLIENT]
    client = machine.spawn(*CONTAINER, COMMAND, "run", f"--name={name}", *options, *program)
    assert client("os.getpid()") == 1
    assert "CapEff:\t0000000000000000" in client("open('/proc/self/status').read()")
    return client


def pid_outside(client):
    return int(Path(f"/proc/{client.pid}/task/{client.pid}/children").read_text())


def vmm_in_container(machine, *arguments):
    command = [*CONTAINER, COMMAND, *arguments]
    return subprocess.run(command, env=machine.environment, capture_output=True, text=True)


def test_programs_in_two_containers_take_turns_and_count_each_others_memory():
    with Machine(100) as machine:
        first, second = (start_in_container(machine, name) for name in "ab")
        first("(address := allocate(60 * MIB, 1))")
        assert second("memory_info()[0], nvml_memory_info()[1]") == (100 * MIB, 100 * MIB)
        second("(address := allocate(60 * MIB, 2))")
        assert first("memory_info()[0], nvml_memory_info()[1]") == (40 * MIB, 40 * MIB)
        for _ in range(2):
            assert first("read(address + 59 * MIB, MIB)") == [1]
            assert second("read(address + 59 * MIB, MIB)") == [2]


def test_busy_programs_in_two_containers_take_turns():
    keep_busy = """
        address, seen = allocate(12 * MIB, 5), set()
        def work():
            use()
            while True:
                seen.update(read(address, MIB))
        threading.Thread(target=work, daemon=True).start()
    """
    with Machine(20) as machine:
        clients = [start_in_container(machine, name) for name in "ab"]
        for client in clients:
            client.define(keep_busy)
        wait_until(lambda: all(row["turns"] >= 2 for row in machine.rows()))
        assert [client("seen") for client in clients] == [{5}, {5}]


def test_process_ids_are_those_that_the_command_itself_would_see():
    with Machine() as machine:
        first, second = (start_in_container(machine, "same") for _ in range(2))
        for client in (first, second):
            client("allocate(2 * MIB)")
        assert {row["pid"] for row in machine.rows()} == {pid_outside(first), pid_outside(second)}
        assert 'no program "1"' in machine.vmm("sleep", "1").stderr
        machine.do("sleep", str(pid_outside(first)))

        rows = json.loads(vmm_in_container(machine, "ps", "--json").stdout)
        assert sorted((row["state"], row["pid"]) for row in rows) == [
            ("asleep", None),
            ("awake", None),
        ]
        (awake,) = (row["id"] for row in rows if row["state"] == "awake")
        assert vmm_in_container(machine, "sleep", awake).returncode == 0
        assert [row["state"] for row in machine.rows()] == ["asleep"] * 2


def test_a_stop_and_a_death_in_another_container_are_noticed():
    with Machine(100) as machine:
        stopped, waiter = (start_in_container(machine, name) for name in ("stopped", "waiter"))
        stopped("allocate(60 * MIB)")
        os.kill(pid_outside(stopped), signal.SIGSTOP)
        waiter.send("read(allocate(60 * MIB, 3), 1)")
        assert "it is stopped" in vmm_in_container(machine, "sleep", "stopped").stderr
        assert machine.state("stopped") == "stopped"
        os.kill(pid_outside(stopped), signal.SIGKILL)
        assert waiter.answer() == [3]
        wait_until(lambda: [row["name"] for row in machine.rows()] == ["waiter"])
