"""What the command does with or without a GPU."""

import os
import signal
import subprocess
import sys

import pytest
from programs import COMMAND, Machine, needs_command

pytestmark = needs_command


@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_arguments_streams_signals_and_the_exit_status_pass_through(has_gpu):
    script = 'cat; printf "%s|" "$@" >&2; exit 7'
    with Machine() as machine:
        result = machine.vmm("run", "sh", "-c", script, "sh", "a b", "--name", "", input="hello")
        assert (result.returncode, result.stdout, result.stderr) == (7, "hello", "a b|--name||")
        assert machine.vmm("run", "--", "sh", "-c", "kill $$").returncode == -signal.SIGTERM
        assert machine.vmm("run", "no such program").returncode == 127
        assert "libcuda.so.1" in machine.do("run", "env") or not has_gpu


def test_the_script_that_pip_installs_leaves_no_signal_ignored():
    def ignored_by(*command):
        return subprocess.check_output([*command, "run", "grep", "SigIgn", "/proc/self/status"])

    assert ignored_by(sys.executable, "-m", "vmm") == ignored_by(COMMAND)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["start"], 'no command "start"'),
        (["run"], "needs a program"),
        (["run", "--idle"], "--idle needs a value"),
        (["run", "--idle", "soon", "true"], '--idle: "soon" is not a time'),
        (["run", "--timeout=-1s", "true"], "is not a time"),
        (["run", "--limit", "20x", "true"], '--limit: "20x" is not a size'),
        (["run", "--priority", "1.5", "true"], "not a whole number"),
        (["run", "--spill", "/no/such/folder", "true"], 'cannot write to "/no/such/folder"'),
        (["run", "--name", "a\nb", "true"], "no control characters"),
        (["run", "--name", os.fsdecode(b"\xff"), "true"], "UTF-8"),
        (["run", "--name", "x" * 128, "true"], "1 to 127 bytes"),
        (["run", "--deep=1", "true"], "--deep: there is no such option"),
        (["ps", "chat"], "only --json"),
        (["sleep"], "one name"),
        (["wake", "--deep", "chat"], "no such option"),
        (["run", "--deep-idle=sometimes", "true"], "as in 30s. It can also be never"),
        (["run", "--log", "/no/such/folder/log", "true"], '--log: cannot write to "/no/such/'),
        (["run", "--log", "/", "true"], "is not a regular file"),
        (["sleep", "--hold=1", "chat"], "--hold takes no value"),
        (["set", "chat"], "needs --priority or --limit"),
        (["set", "--priority=1"], "one name"),
        (["set", "chat", "--limit"], "--limit needs a value"),
        (["set", "chat", "--priority=high"], '--priority: "high" is not a whole number'),
        (["set", "chat", "--idle=5s"], "--idle: there is no such option"),
        (["top", "--interval=0"], "10ms or more"),
        (["top", "--count=0"], "1 or more"),
        (["top", "chat"], "only options"),
        (["metrics", "--json"], "no arguments"),
        (["a\nb\x1b[2J"], r'no command "a\x0ab\x1b[2J"'),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with Machine() as machine:
        result = machine.vmm(*arguments)
    assert result.returncode == 2
    assert message in result.stderr


def test_a_wrong_variable_an_unknown_name_and_an_open_registry_are_named():
    with Machine(CUDA_DEVICE_MEMORY_LIMIT_1="lots") as machine:
        assert 'CUDA_DEVICE_MEMORY_LIMIT_1: "lots"' in machine.vmm("run", "true").stderr
        assert machine.rows() == []
        assert 'no program "../chat"' in machine.vmm("wake", "../chat").stderr
        machine.registry.chmod(0o755)
        assert "nobody else can enter" in machine.vmm("ps").stderr
