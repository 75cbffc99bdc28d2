"""Starts programs under `vmm run`, each test with a registry and a stand-in device of its own."""

import ast
import json
import os
import select
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

import vmm

MIB = 1 << 20
COMMAND = Path(vmm.__file__).with_name("bin") / "vmm"
CLIENT = Path(__file__).with_name("cuda_client.py")
INVALID_VALUE = 1
OUT_OF_MEMORY = "error 2"

needs_command = pytest.mark.skipif(not COMMAND.exists(), reason="this build has no command")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Client(subprocess.Popen):
    """Calling it evaluates an expression in cuda_client.py."""

    def send(self, expression):
        self.stdin.write(f"{expression}\n")
        self.stdin.flush()

    def wait(self, timeout=60):
        return super().wait(timeout)

    def has_answered(self):
        return bool(select.select([self.stdout], [], [], 0)[0])

    def answer(self):
        wait_until(self.has_answered)
        return ast.literal_eval(self.stdout.readline())

    def __call__(self, expression):
        self.send(expression)
        return self.answer()

    def define(self, statements):
        assert self(f"exec({textwrap.dedent(statements)!r}, globals())") is None


class Machine:
    def __init__(self, mib=4096, **variables):
        self._folder = tempfile.TemporaryDirectory()  # Short enough for a socket.
        self.registry = Path(self._folder.name, "run")
        self.environment = os.environ | variables
        self.environment |= {
            "VMM_RUN_DIRECTORY": str(self.registry),
            "VMM_CUDA_STAND_IN_MIB": str(mib),
            "VMM_CUDA_STAND_IN_SHARED": f"{self._folder.name}/device",
        }
        self._clients = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for client in self._clients:
            client.kill()
            client.wait()
        self._folder.cleanup()

    def vmm(self, *arguments, **options):
        return subprocess.run(
            [COMMAND, *arguments],
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=60,
            **options,
        )

    def do(self, *arguments):
        result = self.vmm(*arguments)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def insist(self, *arguments):
        """For a program whose `--timeout` is so short that a busy machine can use it up."""
        wait_until(lambda: self.vmm(*arguments).returncode == 0)

    def spawn(self, *command):
        pipe = subprocess.PIPE
        client = Client(command, env=self.environment, stdin=pipe, stdout=pipe, text=True)
        self._clients.append(client)
        return client

    def start(self, name, *options, flags=()):
        program = [sys.executable, "-S", CLIENT, *flags]
        client = self.spawn(COMMAND, "run", f"--name={name}", *options, "--", *program)
        assert client("'ready'") == "ready"
        return client

    def rows(self):
        return json.loads(self.do("ps", "--json"))

    def row(self, name):
        (row,) = (row for row in self.rows() if row["name"] == name)
        return row

    def mib(self, *figures, program="a"):
        row = self.row(program)
        return [row[f"{figure}_bytes"] // MIB for figure in figures]

    def state(self, name):
        return self.row(name)["state"]
