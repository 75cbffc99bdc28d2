"""Programs for the tests of turns. They need a device whose size the test can choose."""

import json
from pathlib import Path
from typing import Any

from programs import Client, Machine

HOLD = "len(buffers := [allocate(20 * MIB, value) for value in range({})])"
CHECK = "all(read(a + 19 * MIB, MIB) == [value] for value, a in enumerate(buffers))"


def start(machine: Machine, name: str, count: int, *options: str) -> Client:
    """A program that has `count` buffers of 20 MiB."""
    client = machine.start(name, "--minimum-stay=0", *options)
    assert client(HOLD.format(count)) == count
    return client


def keep_busy(client: Client) -> None:
    """A wait for a stream that does not go on is a call in flight."""
    client("call('cuda_stand_in_hold_stream', held := get('cuStreamCreate', 1))")
    client("threading.Thread(target=lambda: (use(), call('cuStreamSynchronize', held))).start()")


def train(client: Client) -> Client:
    """It counts its steps, each of which checks and rewrites the end of every buffer."""
    client.define("""
        steps, is_training = 0, True
        def step_on():
            global steps
            use()
            for address in buffers:
                fill(address + 19 * MIB, 4096, 0)
            while is_training:
                for address in buffers:
                    assert read(address + 19 * MIB, 4096) == [steps % 256]
                    fill(address + 19 * MIB, 4096, (steps + 1) % 256)
                steps += 1
                time.sleep(0.005)
        (trainer := threading.Thread(target=step_on, daemon=True)).start()
    """)
    return client


def events(log: Path, kind: str) -> list[dict[str, Any]]:
    lines = log.read_text().splitlines() if log.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]
