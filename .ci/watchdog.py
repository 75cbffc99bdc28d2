#!/usr/bin/env python3
"""Ends a stage of CI that takes too long, and first shows where its processes are waiting.

Usage: watchdog.py stage seconds

The stage is whatever else this program's parent has started in its own process group.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

FRAMES = 20
COLUMNS = 160


def children_of(pid: int) -> list[int]:
    listed = subprocess.run(["pgrep", "--parent", str(pid)], capture_output=True, check=False)
    return [int(child) for child in listed.stdout.split()]


def with_descendants(pid: int) -> Iterator[int]:
    yield pid
    for child in children_of(pid):
        yield from with_descendants(child)


def processes_of_stage() -> list[int]:
    processes: list[int] = []
    for child in children_of(os.getppid()):
        with contextlib.suppress(ProcessLookupError):
            if child != os.getpid() and os.getpgid(child) == os.getpgrp():
                processes += with_descendants(child)
    return processes


def show_stacks(pid: int) -> None:
    settings = ["frame-arguments none", "frame-info short-location", "address off"]
    commands = [f"set print {each}" for each in settings] + [f"thread apply all bt {FRAMES}"]
    gdb = ["timeout", "120", "gdb", "--batch", f"--pid={pid}"]
    gdb += [f"--eval-command={command}" for command in commands]
    output = subprocess.run(gdb, capture_output=True, text=True, errors="replace", check=False)
    print(f"---- process {pid}")
    for line in output.stdout.splitlines():
        if line.startswith(("Thread ", "#")):
            print(line[:COLUMNS])


def main(stage: str, seconds: int) -> None:
    if select.select([os.pidfd_open(os.getppid())], [], [], seconds)[0]:
        return  # CI has ended.
    processes = processes_of_stage()
    for pid in processes:
        if not children_of(pid):
            show_stacks(pid)
    print(*Path("/proc/meminfo").read_text().splitlines()[:3], sep="\n", flush=True)
    listed = ",".join(map(str, processes))
    columns = "pid,stat,etime,time,wchan:20,args"
    subprocess.run(
        ["ps", "--forest", f"--cols={COLUMNS}", "-o", columns, "-p", listed], check=False
    )
    print(f"==== {stage} did not end within {seconds} s", flush=True)
    for pid in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
