"""Runs each row in a process of its own, so that one that faults or hangs does not stop the rest.

The processes start together, because importing the libraries takes as long as a row does.
"""

import contextlib
import importlib
import multiprocessing
import sys
import time
import traceback
from multiprocessing.connection import Connection

import torch

from .results import Results
from .settings import Settings

# A row is the function of that name in the module that is given here.
VMM_ROWS = {
    "prefill": "streaming",
    "diffusion": "flux",
    "decoding": "streaming",
    "offloaded_experts": "offloading",
    "short_prefill": "streaming",
    "streamed_experts": "streaming",
    "offloaded_llama": "offloading",
}
PEER_ROWS = {
    "accelerate": "hugging_face_peers",
    "group_offload": "hugging_face_peers",
    "vllm_uva": "vllm_peer",
}
ROWS = VMM_ROWS | PEER_ROWS


class RowProcess:
    def __init__(self, name: str, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")
        self.name = name
        self.connection, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(name, settings, other_end), daemon=True)
        self.process.start()
        other_end.close()

    def wait_for_imports(self, time_limit: float) -> None:
        """If they fail, `run` says so."""
        self.connection.poll(time_limit)

    def run(self, results: Results, time_limit: float) -> Results:
        """Returns `results` with what the row has added, and ends the process."""
        print(f"\n==== {self.name}", flush=True)
        start = time.monotonic()
        try:
            self._receive(time_limit)
            self.connection.send(results)
            results = self._receive(time_limit)
        except TimeoutError:
            results.fail(f"{self.name}: it took more than {time_limit} s")
        except (EOFError, ConnectionError):
            self.process.join(time_limit)
            results.fail(f"{self.name}: its process ended with status {self.process.exitcode}")
        self.process.kill()
        self.process.join()
        print(f"({self.name} took {time.monotonic() - start:.0f} s)", flush=True)
        return results

    def _receive(self, time_limit: float) -> Results:
        if not self.connection.poll(time_limit):
            raise TimeoutError
        return self.connection.recv()


def _serve(name: str, settings: Settings, connection: Connection) -> None:
    sys.stdout.reconfigure(line_buffering=True)
    row = getattr(importlib.import_module(f".{ROWS[name]}", __package__), name)
    connection.send(Results())
    with contextlib.suppress(EOFError):  # The run was stopped before this row's turn.
        results = connection.recv()
        try:
            with torch.no_grad():
                row(settings, results)
        except Exception as error:
            traceback.print_exc(limit=-6)
            results.fail(f"{name}: {type(error).__name__}")
        connection.send(results)
