"""Starts the programs that a benchmark times, and talks to them."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import vmm

VMM = str(Path(vmm.__file__).with_name("bin") / "vmm")

_ANSWER_EACH_LINE = """
import sys, time
for line in sys.stdin:
    start = time.perf_counter()
    exec(line)
    print(time.perf_counter() - start, flush=True)
"""


@contextlib.contextmanager
def python_program(source: str, launcher: Sequence[str] = ()) -> Iterator[Callable[[str], float]]:
    """Yields a function that runs a statement in the program, and returns its time in seconds."""
    command = [*launcher, sys.executable, "-c", source + _ANSWER_EACH_LINE]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as program:

        def run(statement: str) -> float:
            program.stdin.write(f"{statement}\n".encode())
            return float(program.stdout.readline())

        yield run


@contextlib.contextmanager
def http_server(
    command: Sequence[str], environment: Mapping[str, str] | None = None
) -> Iterator[Callable[[str, object], Any]]:
    """Yields a function that posts JSON to a path, once the server says that it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def post(path: str, body: object) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            return json.loads(response.read() or "null")

    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, env=environment) as server:
        try:
            while not _is_healthy(url):
                if server.poll() is not None:
                    raise RuntimeError(f"the server has ended with status {server.returncode}")
                time.sleep(0.1)
            yield post
        finally:
            server.terminate()


def _is_healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health").close()
    except OSError:
        return False
    return True
