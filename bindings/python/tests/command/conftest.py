import subprocess

import pytest
from programs import Machine

FROZEN_CLOCK = """
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec* time) {
  if (clock != CLOCK_MONOTONIC_COARSE) return syscall(SYS_clock_gettime, clock, time);
  *time = (struct timespec){.tv_sec = 1000};
  return 0;
}
"""


@pytest.fixture
def machine():
    with Machine() as started:
        yield started


@pytest.fixture
def frozen_clock(tmp_path):
    """The variables for a `Machine` on which no time passes for the command and its policy."""
    library = tmp_path / "frozen_clock.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=FROZEN_CLOCK, text=True, check=True)
    return {"LD_PRELOAD": str(library)}
