"""One process of a job whose work on the GPU waits for that of the others, as a collective's does.

python collective_rank.py FILE RANK

The file starts with a pthread barrier. The process counts its steps in it, at 64 + 8 * RANK.
"""

import ctypes
import mmap
import random
import sys
import time
from ctypes import byref, c_uint64

MIB = 1 << 20
driver, libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)


def call(name: str, *arguments: object) -> None:
    words = (c_uint64(each) if isinstance(each, int) else each for each in arguments)
    assert getattr(driver, name)(*words) == 0, name


def main() -> None:
    rank = int(sys.argv[2])
    with open(sys.argv[1], "r+b") as file:
        shared = mmap.mmap(file.fileno(), 0)
    barrier, steps = c_uint64.from_buffer(shared), c_uint64.from_buffer(shared, 64 + 8 * rank)
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context := c_uint64()), rank)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", byref(address := c_uint64()), 12 * MIB)
    libc.pthread_barrier_wait(byref(barrier))
    value = ctypes.c_ubyte()
    while True:
        # It never waits for the GPU between collectives, and the ranks queue them at other speeds.
        for _ in range(8):
            call("cuMemsetD8Async", address, steps.value % 256, 4096, 0)
            call("cuLaunchHostFunc", 0, libc.pthread_barrier_wait, byref(barrier))
            time.sleep(random.uniform(0, 0.004) * rank)
        call("cuMemcpyAsync", byref(value), address, 1, 0)
        call("cuCtxSynchronize")
        assert value.value == steps.value % 256
        steps.value += 1


if __name__ == "__main__":
    main()
