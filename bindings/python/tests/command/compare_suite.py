"""Runs any pytest suite plain, and under `vmm run` with forced sleeps.

python compare_suite.py [--vmm COMMAND] [--seconds N] [--logs FOLDER] -- PYTEST_ARGUMENTS

It lists the tests that pass only without vmm, and ends with status 1 if there are any, or if the
comparison is not complete. There is a sleep before each test, and more come at random moments.
"""

import argparse
import collections
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from differential.sleeper import Sleeper

INSIDE = "--inside"
CRASHED, OUT_OF_TIME = "crashed", "out of time"


def read_records(path):
    """By test. The last line about one holds."""
    lines = path.read_text().splitlines() if path.exists() else []
    return dict(map(json.loads, lines))


def add_record(path, test, outcome):
    with path.open("a") as file:
        print(json.dumps([test, outcome]), file=file)


class Recorder:
    """A plugin of pytest. After a crash it goes on with the tests that have no record."""

    def __init__(self, path, sleep_command):
        self.path, self.sleep_command, self.outcome = path, sleep_command, None

    def pytest_collection_modifyitems(self, items):
        done = read_records(self.path)
        items[:] = [item for item in items if item.nodeid not in done]

    def pytest_runtest_logstart(self, nodeid):
        self.outcome = "passed"
        add_record(self.path, nodeid, CRASHED)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self):
        if self.sleep_command:
            subprocess.run(self.sleep_command, capture_output=True)

    def pytest_runtest_logreport(self, report):
        if not report.passed and self.outcome != "failed":
            self.outcome = report.outcome
        if report.failed:  # At once, in case the run does not reach its summary.
            print(f"\n{report.nodeid}\n{report.longreprtext}", file=sys.__stdout__, flush=True)

    def pytest_runtest_logfinish(self, nodeid):
        add_record(self.path, nodeid, self.outcome)


def run_for(command, log, seconds):
    """Returns its status, or None if the time has run out."""
    output = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **output) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_suite(options, label, launcher=(), sleep_command=()):
    """Returns the outcomes by test, and the status of the last run of pytest."""
    deadline = time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as folder, open(options.logs / f"{label}.log", "w") as log:
        path = Path(folder, "records")
        settings = json.dumps([str(path), sleep_command, options.pytest_arguments])
        command = [*launcher, sys.executable, __file__, INSIDE, settings]
        while True:
            known = len(read_records(path))
            status = run_for(command, log, max(0, deadline - time.monotonic()))
            records = read_records(path)
            last = next(reversed(records), None)
            if len(records) == known or records[last] != CRASHED:
                return records, status
            if status is None:
                return records | {last: OUT_OF_TIME}, status


def report(label, records, status):
    """Returns whether pytest has come to its end."""
    counts = ", ".join(f"{n} {each}" for each, n in collections.Counter(records.values()).items())
    ending = OUT_OF_TIME if status is None else f"status {status}"
    print(f"{label}: {counts or 'no tests'} ({ending})")
    return bool(records) and status in (0, 1, pytest.ExitCode.NO_TESTS_COLLECTED)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vmm", default="vmm", help="the command")
    parser.add_argument("--seconds", type=float, default=3600, help="for each of the two runs")
    parser.add_argument("--logs", type=Path, default=Path(), help="takes plain.log and vmm.log")
    parser.add_argument("pytest_arguments", nargs="+")
    options = parser.parse_args()
    if not (command := shutil.which(options.vmm)):
        parser.error(f"there is no command {options.vmm}")
    command, name = os.path.abspath(command), f"suite-{os.getpid()}"
    options.logs.mkdir(parents=True, exist_ok=True)

    plain, plain_status = run_suite(options, "plain")
    is_complete = report("plain", plain, plain_status)
    with Sleeper(command, name) as sleeper:
        launcher = [command, "run", f"--name={name}", "--"]
        ours, status = run_suite(options, "vmm", launcher, [command, "sleep", name])
    is_complete &= report("under vmm", ours, status)
    print(f"{sleeper.sleeps} sleeps at random moments")

    passed = [test for test, outcome in plain.items() if outcome == "passed"]
    worse = [test for test in passed if ours.get(test, "passed") != "passed"]
    unreached = sum(test not in ours for test in passed)
    print(f"{len(worse)} of {len(passed)} pass only without vmm, and {unreached} were not reached")
    for test in worse:
        print(f"  {ours[test]}: {test}")
    return 0 if is_complete and not worse and not unreached else 1


def run_inside(path, sleep_command, arguments):
    sys.path[0] = os.getcwd()  # As with `python -m pytest`.
    sys.path.append(os.path.dirname(__file__))  # A spawned child imports this file again.
    return pytest.main(arguments, plugins=[Recorder(Path(path), sleep_command)])


if __name__ == "__main__":
    sys.exit(run_inside(*json.loads(sys.argv[2])) if sys.argv[1:2] == [INSIDE] else main())
