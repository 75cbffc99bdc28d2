"""Another process on the same GPU, which uses only the driver. As a program, it is that process."""

import ast
import ctypes
import os
import subprocess
import sys

MIB = 1 << 20


def share_device(monkeypatch, folder):
    """Makes this process and its children share the stand-in's capacity. Call it before CUDA."""
    monkeypatch.setenv("VMM_CUDA_STAND_IN_SHARED", str(folder / "device"))


class Neighbour(subprocess.Popen):
    """Calling it evaluates an expression there, with the functions below."""

    def __init__(self):
        pipe = subprocess.PIPE
        super().__init__([sys.executable, "-S", __file__], stdin=pipe, stdout=pipe, text=True)
        self("None")

    def __call__(self, expression):
        print(expression, file=self.stdin, flush=True)
        return ast.literal_eval(self.stdout.readline())

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)


def free_mib():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    return free.value // MIB


def take(mib):
    address = ctypes.c_uint64()
    assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(mib * MIB)) == 0
    taken.append(address)


def leave_free(mib):
    take((free_mib() - mib) // 2 * 2)


def give_back():
    while taken:
        assert driver.cuMemFree_v2(taken.pop()) == 0


def create_stream():
    return driver.cuStreamCreate(ctypes.byref(ctypes.c_void_p()), 0)


def step(name):
    arguments = ctypes.create_string_buffer(256)
    return getattr(driver, f"cuCheckpointProcess{name}")(os.getpid(), arguments)


if __name__ == "__main__":
    driver, context, taken = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), []
    assert driver.cuInit(0) == 0
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    for line in sys.stdin:
        print(repr(eval(line)), flush=True)
