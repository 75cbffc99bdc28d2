import sys
import time
from typing import TextIO

from ._sizes import format_size

_WIDTH = 30


class ProgressBar:
    """For `on_progress`. It draws only once a call has been copying for `delay` seconds."""

    def __init__(self, delay: float = 0.5, file: TextIO | None = None) -> None:
        self._delay = delay
        self._file = file
        self._done = sys.maxsize
        self._due = 0.0
        self._shown = False

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if done <= self._done:
            self._due, self._shown = now + self._delay, False
        finished = done >= total
        self._done = sys.maxsize if finished else done
        if now >= self._due or (finished and self._shown):
            self._due, self._shown = now + 0.1, True
            bar = "#" * (_WIDTH if finished else _WIDTH * done // total)
            line = f"\rvmm [{bar:{_WIDTH}}] {format_size(done):>11} of {format_size(total)}"
            print(line, end="\n" if finished else "", file=self._file or sys.stderr, flush=True)
