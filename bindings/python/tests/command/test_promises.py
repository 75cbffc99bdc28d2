"""The command's promised options and output. Changing a line here breaks users' scripts."""

import re

import pytest
from programs import Machine, needs_command

pytestmark = needs_command

RUN_OPTIONS = {
    "--name": "chat",
    "--idle": "30s",
    "--deep-idle": "never",
    "--log": "-",
    "--limit": "20g",
    "--overflow": "256m",
    "--priority": "-1",
    "--minimum-stay": "200ms",
    "--timeout": "1.5m",
    "--max-host": "512MiB",
    "--spill": ".",
}
OTHER_OPTIONS = {"--json", "--deep", "--hold", "--interval", "--count", "--version"}
JSON_TYPES = {
    "name": str,
    "pid": int,
    "state": str,
    "resident_bytes": int,
    "unpausable_bytes": int,
    "paused_bytes": int,
    "offloaded_bytes": int,
    "overflow_bytes": int,
    "host_bytes": int,
    "disk_bytes": int,
    "id": str,
    "partial": bool,
    "held": bool,
    "priority": int,
    "limit_bytes": int,
    "waited_seconds": float,
    "sleeps": int,
    "turns": int,
    "gpus": list,
}
GPU_KEYS = {
    "uuid",
    "limit_bytes",
    "resident_bytes",
    "unpausable_bytes",
    "paused_bytes",
    "offloaded_bytes",
    "wanted_bytes",
}


def test_the_options_are_those_that_were_promised():
    with Machine() as machine:
        assert set(re.findall(r"--[a-z-]+", machine.do("--help"))) == {*RUN_OPTIONS, *OTHER_OPTIONS}
        machine.do("run", *(word for pair in RUN_OPTIONS.items() for word in pair), "--", "true")
        machine.do("run", *map("=".join, RUN_OPTIONS.items()), "true")
        assert re.fullmatch(r"vmm \d+\.\d+\.\d+\n", machine.do("--version"))
        for command in (
            ["sleep"],
            ["sleep", "--deep"],
            ["sleep", "--hold"],
            ["wake"],
            ["set", "--limit=1g"],
        ):
            assert machine.vmm(*command, "nobody").returncode == 1


@pytest.mark.gpu
def test_the_json_has_the_keys_that_were_promised():
    with Machine() as machine:
        machine.start("a", "--limit=1g")("allocate(2 * MIB)")
        row = machine.row("a")
    assert {key: type(value) for key, value in row.items()} == JSON_TYPES
    assert set(row["gpus"][0]) == GPU_KEYS
