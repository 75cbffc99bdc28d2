"""Runs the random program plain, under `vmm run`, and under it with sleeps."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from . import allowed, traces
from .sleeper import Sleeper

FOLDER = Path(__file__).parent.parent
SECONDS_FOR_A_RUN = 150


class Run(NamedTuple):
    trace: str
    trouble: str  # Empty if it has ended well.
    sleeps: int = 0


def run(arguments, environment, launcher=(), seconds=SECONDS_FOR_A_RUN):
    command = [*launcher, sys.executable, "-B", "-S", "-m", "differential", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, cwd=FOLDER, env=environment, start_new_session=True, **pipes
    ) as process:
        try:
            trace, errors = process.communicate(timeout=seconds)
            ending = f"status {process.returncode}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            trace, errors = process.communicate()
            ending = f"no end after {seconds} s"
    if process.returncode == 0 and "Traceback" not in errors:
        return Run(trace, "")
    step = next((line for line in reversed(trace.splitlines()) if line[:1].isdigit()), "0")
    last_lines = "\n".join(trace.splitlines()[-4:])
    return Run(trace, f"{ending} in step {step}, after\n{last_lines}\n{errors[-2000:]}")


def run_with_sleeps(arguments, environment, command, options=(), **limit):
    """The program asks for some itself, between two calls. The others come at any time."""
    name = f"differential-{os.getpid()}"
    arguments = [*arguments, "--by", command, "sleep", name]
    with Sleeper(command, name, environment) as sleeper:
        launcher = [command, "run", f"--name={name}", *options, "--"]
        result = run(arguments, environment, launcher, **limit)
    return result._replace(sleeps=sleeper.sleeps + result.trace.count("# interrupted"))


def run_three_ways(arguments, environment, command, **limit):
    return {
        "plain": run(arguments, environment, **limit),
        "under vmm": run(arguments, environment, [command, "run", "--"], **limit),
        "with sleeps": run_with_sleeps(arguments, environment, command, **limit),
    }


def complaints(runs):
    """About the runs by their names, of which the first is the judge. Empty if all is well."""
    (_, judge), *others = runs.items()
    texts = [f"{name}: {each.trouble}" for name, each in runs.items() if each.trouble]
    for name, each in others:
        found = [d for d in traces.compare(judge.trace, each.trace) if not allowed.name_of(d)]
        if found:
            texts.append(f"{name}:\n{traces.summarize(found)}")
    return "\n".join(texts)
