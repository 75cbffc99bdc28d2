"""What the rows of turns.py run on: a card of a chosen size, and programs that share it."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from children import VMM
from timing import require


class Card:
    """Shrinks the GPU with a ballast, which this process holds outside vmm."""

    def __init__(self) -> None:
        self.device_bytes = torch.cuda.mem_get_info()[1]
        self._ballast: torch.Tensor | None = None

    def leave_free(self, size: int) -> None:
        self._ballast = None
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
        require(free >= size, f"{size >> 20} MiB are free, but only {free >> 20} are")
        self._ballast = torch.empty(free - size, dtype=torch.uint8, device="cuda")


class Program:
    """A running turns_program.py."""

    def __init__(self, command: Sequence[str], framework: str, width: int) -> None:
        source = str(Path(__file__).with_name("turns_program.py"))
        command = [*command, sys.executable, source, framework, str(width)]
        self.framework = framework
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def send(self, method: str, *arguments: object) -> None:
        self._process.stdin.write(json.dumps([method, *arguments]).encode() + b"\n")
        self._process.stdin.flush()

    def answer(self) -> Any:
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise RuntimeError(f"a program has ended with status {self._process.wait()}")

    def __call__(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.answer()

    def end(self) -> None:
        self._process.kill()
        self._process.wait()


class Programs(contextlib.ExitStack):
    """Those of one row. They have a registry of their own, so other rows' programs play no part."""

    def __init__(self, width: int, log: Path) -> None:
        super().__init__()
        self._width = width
        self._folder = self.enter_context(tempfile.TemporaryDirectory())
        self._vmm = ["env", f"VMM_RUN_DIRECTORY={self._folder}/registry", VMM]
        self._log = log
        log.write_text("")
        self._starting: list[Program] = []

    def vmm_run(self, name: str) -> list[str]:
        """With the default options."""
        return [*self._vmm, "run", f"--name={name}", f"--log={self._log}", "--"]

    def start(self, name: str | None, framework: str = "torch") -> Program:
        """It does not wait for the program. One with no name runs without vmm."""
        program = Program(self.vmm_run(name) if name else [], framework, self._width)
        self.callback(program.end)
        self._starting.append(program)
        return program

    def wait_until_ready(self) -> None:
        while self._starting:
            self._starting.pop().answer()

    def table(self) -> str:
        return subprocess.check_output([*self._vmm, "ps"], text=True)

    def events(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._log.read_text().splitlines()]
