"""The systemd units of docs/deploying.md, with this test's own files in place of their paths."""

import configparser
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from programs import CLIENT, COMMAND, MIB, Machine, needs_command

pytestmark = needs_command

MANUAL = Path(__file__).parents[4] / "docs/deploying.md"


def write_units(folder, registry):
    server = folder / "server"
    server.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, '-S', str(CLIENT)])}\n")
    server.chmod(0o700)
    text = MANUAL.read_text()
    for path, own in {
        "/usr/local/bin/vmm": COMMAND,
        "/usr/local/bin/llama-server": server,
        "/var/lib/prometheus/node-exporter": folder,
        "=/run/vmm": f"={registry}",
    }.items():
        text = text.replace(path, str(own))
    units = dict(re.findall(r"```ini\n# /etc/systemd/system/(\S+)\n(.*?)```", text, re.DOTALL))
    assert list(units) == ["chat.service", "vmm-metrics.service", "vmm-metrics.timer"]
    for name, unit in units.items():
        (folder / name).write_text(unit)
    return [folder / name for name in units]


def start_service(machine, unit):
    """With the unit's variable, and else only those that lead to the driver."""
    parser = configparser.ConfigParser()
    parser.read(unit)
    service = parser["Service"]
    machine.registry.mkdir(int(service["RuntimeDirectoryMode"], 8), exist_ok=True)
    kept = [
        f"{name}={value}"
        for name, value in machine.environment.items()
        if name.startswith(("VMM_CUDA_STAND_IN", "LD_LIBRARY_PATH"))
    ]
    bare = ["env", "-i", "-C", service.get("WorkingDirectory", "/"), service["Environment"], *kept]
    return machine.spawn(*bare, *shlex.split(service["ExecStart"]))


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_finds_no_fault_in_the_units(tmp_path):
    command = ["systemd-analyze", "verify", *write_units(tmp_path, "/run/vmm")]
    result = subprocess.run(command, capture_output=True, text=True)
    # An unknown key is only a warning, and the machine's own units can have warnings too.
    assert (result.returncode, str(tmp_path) in result.stderr) == (0, False), result.stderr


@pytest.mark.gpu
def test_the_commands_of_the_units_log_write_metrics_and_end_at_a_signal(tmp_path, new_errors):
    with Machine() as machine:
        chat_unit, metrics_unit, _ = write_units(tmp_path, machine.registry)
        chat = start_service(machine, chat_unit)
        chat("allocate(4 * MIB)")
        assert json.loads(new_errors())["pid"] == chat.pid
        machine.do("sleep", "chat")

        assert start_service(machine, metrics_unit).wait() == 0
        metrics = (tmp_path / "vmm.prom").read_text()
        assert re.search(rf'^vmm_paused_bytes{{name="chat",.*}} {4 * MIB}$', metrics, re.MULTILINE)
        chat.terminate()
        chat.wait()
        assert machine.rows() == []
