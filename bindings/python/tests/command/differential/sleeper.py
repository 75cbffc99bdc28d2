"""Puts a program under `vmm run` to sleep at random moments, whatever it is doing."""

import random
import subprocess
import threading
import time


class Sleeper:
    """A sleep may be refused: before the program has started CUDA, or in a long call."""

    def __init__(self, command, name, environment=None):
        self.sleeps = 0
        self._command, self._name, self._environment = command, name, environment
        self._is_done = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._is_done.set()
        self._thread.join()

    def _run(self):
        took = 0
        # Slow sleeps are rarer, so that the program has most of the time.
        while not self._is_done.wait(random.uniform(0, 0.05 + 8 * min(took, 0.2))):
            start = time.monotonic()
            self.sleeps += self._tell("sleep")
            if random.random() < 0.2:
                self._tell("wake")
            took = time.monotonic() - start

    def _tell(self, what):
        command = [self._command, what, self._name]
        return subprocess.run(command, env=self._environment, capture_output=True).returncode == 0
