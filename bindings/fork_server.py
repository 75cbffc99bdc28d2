"""Runs each test in a forked process, so that PyTorch is imported once for many tests.

The server never initialises CUDA and never imports vmm, so each child starts with neither.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import subprocess
import sys


class ForkServer:
    def __init__(self, environment, modules):
        """Starts a server that has imported those of `modules` that are installed."""
        self._process = subprocess.Popen(
            [sys.executable, __file__, *modules],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def run(self, arguments, *, directory, environment, log, seconds):
        """Runs pytest in a child, and returns its exit code, or None if its time ran out."""
        request = [arguments, str(directory), environment, str(log)]
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        child = self._read_number()
        try:
            if self._has_answer(seconds):
                return self._read_number()
            os.kill(child, signal.SIGABRT)  # pytest prints the stack of each thread.
            if not self._has_answer(10):
                os.kill(child, signal.SIGKILL)
            self._read_number()
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)

    def is_running(self):
        return self._process.poll() is None

    def close(self):
        self._process.kill()
        self._process.communicate()

    def _has_answer(self, seconds):
        return bool(select.select([self._process.stdout], [], [], seconds)[0])

    def _read_number(self):
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"the fork server ended with code {self._process.wait()}")
        return int(line)


def run_child(arguments, directory, environment, log):
    import pytest

    os.setpgid(0, 0)
    os.chdir(directory)
    os.environ.update(environment)
    with open(os.devnull) as nothing, open(log, "w") as output:
        os.dup2(nothing.fileno(), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    return pytest.main(arguments)


def serve(modules):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for module in ["pytest", *modules]:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(module)
    gc.freeze()  # Or each child's collections would copy all of those modules' pages.
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            answers.close()
            # An ordinary exit, because a crash during it has to fail the test.
            sys.exit(run_child(*json.loads(line)))
        print(child, file=answers)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers)


if __name__ == "__main__":
    serve(sys.argv[1:])
