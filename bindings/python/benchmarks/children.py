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
from typing import IO, Any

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


def unused_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def http_server(
    command: Sequence[str], environment: Mapping[str, str] | None = None
) -> contextlib.AbstractContextManager[Callable[..., Any]]:
    """For a server that takes `--host` and `--port`, and answers at /health."""
    port = unused_port()
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    return running_server(command, port, "/health", environment)


@contextlib.contextmanager
def running_server(
    command: Sequence[str],
    port: int,
    health_path: str,
    environment: Mapping[str, str] | None = None,
    output: IO[str] | None = None,
) -> Iterator[Callable[..., Any]]:
    """Yields a function that posts JSON to a path, or gets the path if it is given no body."""
    url = f"http://127.0.0.1:{port}"

    def send(path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            return json.loads(response.read() or "null")

    with subprocess.Popen(command, env=environment, stdout=output, stderr=output) as server:
        try:
            while not _answers(url + health_path):
                if server.poll() is not None:
                    raise RuntimeError(f"the server has ended with status {server.returncode}")
                time.sleep(0.1)
            yield send
        finally:
            server.terminate()


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url).close()
    except OSError:
        return False
    return True
