"""What an operator sees: `vmm ps`, `vmm top`, `vmm metrics` and the log."""

import datetime
import fcntl
import json
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
import time

import pytest
from programs import CLIENT, COMMAND, MIB, Machine, needs_command, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in, needs_command]

FIRST_GPU, SECOND_GPU = (f"GPU-00000000-0000-0000-0000-00000000000{board}" for board in range(2))
LABEL = r'(\w+)="((?:[^"\\\n]|\\["\\n])*)"'


def table(text):
    """The rows by name, and their cells by heading."""
    headings, *rows = (re.split(" {2,}", line) for line in text.splitlines())
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


def metrics(machine):
    """The values by metric and labels, less the id. It fails at a line that is not well formed."""
    found, family = {}, None
    for line in machine.do("metrics").splitlines():
        if header := re.fullmatch(r"# (?:HELP (\w+) .+|TYPE (\w+) (?:gauge|counter))", line):
            family = header[2]
            continue
        metric, labels, value = re.fullmatch(r"(\w+)\{(.*)\} (\S+)", line).groups()
        assert metric == family
        assert re.fullmatch(f"{LABEL}(,{LABEL})*", labels)
        texts = [json.loads(f'"{text}"') for key, text in re.findall(LABEL, labels) if key != "id"]
        assert (metric, *texts) not in found
        found[(metric, *texts)] = float(value)
    return found


def events(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_the_list_has_the_gpus_by_uuid_with_their_limits_and_the_priority():
    variables = {"VMM_CUDA_STAND_IN_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "1,0"}
    with Machine(**variables, CUDA_DEVICE_MEMORY_LIMIT_1="16m") as machine:
        client = machine.start("a", "--priority=-2", "--limit=64m")
        assert (machine.row("a")["gpus"], table(machine.do("ps"))["a"]["GPU"]) == ([], "-")
        client("allocate(4 * MIB)")
        shown = table(machine.do("ps"))["a"]
        expected = {"PID": str(client.pid), "GPU": SECOND_GPU[:12], "STATE": "awake"}
        expected |= {"PRIORITY": "-2", "LIMIT": "64 MiB", "RESIDENT": "4 MiB", "WAITED": "0.0s"}
        assert shown.items() >= expected.items()

        client("use(1), allocate(6 * MIB)")
        row = machine.row("a")
        assert (row["priority"], row["limit_bytes"]) == (-2, 16 * MIB)
        assert [
            (gpu["uuid"], gpu["limit_bytes"], gpu["resident_bytes"]) for gpu in row["gpus"]
        ] == [
            (SECOND_GPU, 64 * MIB, 4 * MIB),
            (FIRST_GPU, 16 * MIB, 6 * MIB),
        ]
        values = metrics(machine)
        assert values["vmm_priority", "a"] == -2
        assert values["vmm_limit_bytes", "a", SECOND_GPU] == 64 * MIB
        assert values["vmm_resident_bytes", "a", FIRST_GPU] == 6 * MIB


def test_a_partial_sleep_is_told_from_a_whole_one():
    def seen():
        row = machine.row("a")
        in_table = table(machine.do("ps"))["a"]["STATE"]
        return row["state"], row["partial"], in_table, metrics(machine)["vmm_partial", "a"]

    with Machine(200) as machine:
        machine.start("a")("[allocate(20 * MIB) for _ in range(9)]")
        machine.start("b")("allocate(40 * MIB)")
        assert seen() == ("asleep", True, "partial", 1)
        machine.do("sleep", "a")
        assert seen() == ("asleep", False, "asleep", 0)


def test_a_wait_a_turn_and_a_sleep_are_counted_and_logged(tmp_path):
    log = tmp_path / "events"
    with Machine(100) as machine:
        holder = machine.start("holder", f"--log={log}")
        holder("allocate(60 * MIB)")
        os.kill(holder.pid, signal.SIGSTOP)
        wait_until(lambda: machine.state("holder") == "stopped")
        waiter = machine.start("waiter", "--timeout=never", f"--log={log}")
        waiter.send("allocate(60 * MIB)")
        wait_until(lambda: machine.row("waiter")["waited_seconds"] > 0.3)
        values = metrics(machine)
        assert values["vmm_state", "waiter", "waiting"] == 1
        assert values["vmm_state", "waiter", "awake"] == 0
        assert values["vmm_wanted_bytes", "waiter", FIRST_GPU] >= 60 * MIB
        assert values["vmm_current_wait_seconds", "waiter"] > 0.3
        assert ("vmm_limit_bytes", "waiter", FIRST_GPU) not in values

        os.kill(holder.pid, signal.SIGCONT)
        waiter.answer()
        wait_until(lambda: any(event["event"] == "sleep" for event in events(log)))
        counts = {row["name"]: (row["sleeps"], row["turns"]) for row in machine.rows()}
        assert counts == {"holder": (1, 0), "waiter": (0, 1)}
        values = metrics(machine)
        assert values["vmm_waited_seconds_total", "waiter"] > 0.3
        assert values["vmm_current_wait_seconds", "waiter"] == 0

        by_kind = {(event["name"], event["event"]): event for event in events(log)}
        assert by_kind["waiter", "wait"]["gpu"] == FIRST_GPU
        assert by_kind["waiter", "turn"]["seconds"] > 0.3
        assert by_kind["holder", "sleep"].items() >= {"reason": "room", "for": "waiter"}.items()
        assert values["vmm_given_bytes_total", "holder"] == by_kind["holder", "sleep"]["bytes"] > 0


def test_the_log_can_be_rotated_and_its_loss_is_said_once(tmp_path, new_errors):
    (log := tmp_path / "logs" / "events").parent.mkdir()
    with Machine() as machine:
        client = machine.start("a", f"--log={log}")
        (start,) = events(log)
        assert (start["event"], start["pid"]) == ("start", client.pid)
        assert start["id"] == machine.row("a")["id"]
        written = datetime.datetime.strptime(start["time"], "%Y-%m-%dT%H:%M:%S.%f%z")
        assert abs(written.timestamp() - time.time()) < 120

        log.unlink()
        machine.do("set", "a", "--priority=3", "--limit=none")
        assert [list(event.items())[3:] for event in events(log)] == [
            [("event", "set"), ("priority", 3)],
            [("event", "set"), ("limit_bytes", None)],
        ]
        log.unlink()
        log.parent.rmdir()
        machine.do("set", "a", "--priority=4", "--limit=1g")
        assert new_errors().count(f'events are lost: cannot write to "{log}"') == 1


def test_the_log_can_go_to_standard_error_and_is_off_by_default():
    with Machine() as machine:
        program = [sys.executable, "-S", CLIENT]
        assert machine.vmm("run", *program, input="").stderr == ""
        assert (
            json.loads(machine.vmm("run", "--log=-", *program, input="").stderr)["event"] == "start"
        )


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ('a"} 1 \\ é 名', 'a"} 1 \\ é 名'),
        ("a\nb\x1b[2J\x9b", r"a\x0ab\x1b[2J\xc2\x9b"),
        (os.fsdecode(b"\xff\xc3"), r"\xff\xc3"),
        ("é" * 100, "é" * 63),
    ],
)
def test_a_name_stays_text_everywhere(tmp_path, given, shown):
    """The option refuses most of them, so they come through the variable."""
    log = tmp_path / "events"
    with Machine() as machine:
        program = ["env", f"VMM_RUN_NAME={given}", sys.executable, "-S", CLIENT]
        machine.spawn(COMMAND, "run", f"--log={log}", *program)("allocate(2 * MIB)")
        assert [row["name"] for row in machine.rows()] == [shown]
        assert list(table(machine.do("ps"))) == [shown]
        assert len({len(line) for line in machine.do("ps").splitlines()}) == 1
        assert machine.do("top", "--count=1").splitlines()[2].startswith(shown + " ")
        assert metrics(machine)["vmm_state", shown, "awake"] == 1
        machine.do("sleep", shown)
        assert {event["name"] for event in events(log)} == {shown}


def test_the_live_view_shows_changes_as_they_come():
    with Machine() as machine:
        client = machine.start("a")
        view = machine.spawn(COMMAND, "top", "--interval=20ms")
        assert view.stdout.readline().startswith("NAME")
        client("allocate(4 * MIB)")
        machine.do("sleep", "a")
        summary = f"{FIRST_GPU}: 0 B resident, 4 MiB paused, 0 B waited for\n"
        wait_until(lambda: view.stdout.readline() == summary)


def test_the_live_view_redraws_a_terminal_and_fits_its_height():
    reader, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 4, 80, 0, 0))
    with Machine() as machine, open(reader, "rb", buffering=0) as screen, open(terminal) as output:
        for name in "abc":
            machine.start(name)
        command = [COMMAND, "top", "--count=2", "--interval=10ms"]
        subprocess.run(command, env=machine.environment, stdout=output, check=True, timeout=60)
        drawn = b""
        while drawn.count(b"\x1b[?7h") < 2:
            drawn += screen.read(4096)
    frames = drawn.decode().split("\x1b[H\x1b[J\x1b[?7l")[1:]
    first_words = [[line.split()[0] for line in frame.splitlines()] for frame in frames]
    assert first_words == [["NAME", "a", "and", "\x1b[?7h"]] * 2
    assert "and 2 more" in frames[0]


def test_metrics_that_cannot_be_written_are_a_failure():
    with Machine() as machine, open("/dev/full", "w") as full:
        result = subprocess.run(
            [COMMAND, "metrics"], env=machine.environment, stdout=full, stderr=subprocess.PIPE
        )
    assert (result.returncode, result.stderr) == (1, b"vmm: cannot write to standard output\n")
