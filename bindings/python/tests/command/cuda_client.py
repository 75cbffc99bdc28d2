"""A CUDA program that evaluates each line of its input, and prints the value or the error's code.

It knows nothing of vmm. With --lookup it finds the driver's functions as the CUDA runtime does.
"""

import ctypes
import os
import subprocess
import sys
import threading
import time
import zlib
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

MIB = 1 << 20
driver = ctypes.CDLL("libcuda.so.1")


class DriverError(Exception):
    pass


class IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def function(name):
    if "--lookup" not in sys.argv and name[2].isupper():
        return getattr(driver, name)
    found = c_void_p()
    driver.cuGetProcAddress_v2(name.removesuffix("_v2").encode(), byref(found), 12000, 0, None)
    return ctypes.CFUNCTYPE(c_int)(found.value)


def call(name, *arguments):
    if code := function(name)(*(c_uint64(a) if isinstance(a, int) else a for a in arguments)):
        raise DriverError(code)


def get(name, *arguments):
    """For a function whose first argument takes its result."""
    result = c_uint64()
    call(name, byref(result), *arguments)
    return result.value


def use(device=0):
    call("cuCtxSetCurrent", context := get("cuDevicePrimaryCtxRetain", device))
    return context


def fill(address, size, value, stream=0):
    call("cuMemsetD8Async", address, value, size, stream)
    return address


def read(address, size):
    """The values that occur in samples of the bytes."""
    data = ctypes.create_string_buffer(size)
    call("cuMemcpyAsync", data, address, size, 0)
    call("cuCtxSynchronize")
    return sorted({*data.raw[::4099], data.raw[-1]})


def scramble(address, size):
    """Writes bytes that cannot be packed. A backup of one repeated value takes no room."""
    call("cuMemcpyAsync", address, data := ctypes.create_string_buffer(os.urandom(size)), size, 0)
    call("cuCtxSynchronize")
    return zlib.crc32(data.raw[:size])


def checksum(address, size):
    call("cuMemcpyAsync", data := ctypes.create_string_buffer(size), address, size, 0)
    call("cuCtxSynchronize")
    return zlib.crc32(data.raw)


def allocate(size, value=1):
    return fill(get("cuMemAlloc_v2", size), size, value)


def allocate_pitched(size, value=1):
    return fill(get("cuMemAllocPitch_v2", byref(c_size_t()), 1000, size // 1024, 4), size, value)


def allocate_async(size, value=1):
    return fill(get("cuMemAllocAsync", size, 0), size, value)


def create(size, is_exportable=False):
    return get("cuMemCreate", size, (c_int * 8)(1, is_exportable, 1, 0), 0)


def map_anywhere(handle, size):
    address = get("cuMemAddressReserve", size, 0, 0, 0)
    call("cuMemMap", address, size, 0, handle, 0)
    call("cuMemSetAccess", address, size, (c_int * 3)(1, 0, 3), 1)
    return address


def allocate_mapped(size, value=1):
    """As ggml does: it lets go of the handle at once."""
    address = map_anywhere(handle := create(size), size)
    call("cuMemRelease", handle)
    return fill(address, size, value)


def status(name, *arguments):
    try:
        call(name, *arguments)
    except DriverError as error:
        return error.args[0]
    return 0


def attribute(name, address):
    names = {"context": 1, "tokens": 5, "sync": 6, "id": 7, "ipc": 10, "start": 11, "size": 12}
    names |= {"handle_types": 14, "rdma": 15, "access": 16, "pool": 17}
    call("cuPointerGetAttribute", value := (c_uint64 * 2)(), names[name], address)
    return value[0]


def create_pool(device=0, max_size=0, is_exportable=False):
    return get("cuMemPoolCreate", (c_int * 22)(1, is_exportable, 1, device, 0, 0, max_size))


def from_pool(pool, size, stream=0):
    return get("cuMemAllocFromPoolAsync", size, pool, stream)


def keep_in_pool(pool, size=2**64 - 1):
    call("cuMemPoolSetAttribute", pool, 4, byref(c_uint64(size)))
    return pool


def pool_mib(pool):
    """What is reserved, the most that was, what is used, and the most that was."""
    values = [c_uint64() for _ in range(4)]
    for number, value in enumerate(values, 5):
        call("cuMemPoolGetAttribute", pool, number, byref(value))
    return [value.value // MIB for value in values]


def synchronize():
    call("cuCtxSynchronize")


class Blockage:
    """Holds up a stream until it is ended, or for long enough to show that a call has waited."""

    def __init__(self, stream):
        self.ended, self.has_timed_out = threading.Event(), False
        self.function = ctypes.CFUNCTYPE(None, c_void_p)(self.wait)
        call("cuLaunchHostFunc", stream, self.function, 0)

    def wait(self, _):
        self.has_timed_out = not self.ended.wait(10)

    def end(self):
        """True unless something has waited for the stream."""
        self.ended.set()
        synchronize()
        return not self.has_timed_out


def capture_beside_frees(count):
    """The statuses that occur while one thread captures again and again, and this one frees."""
    statuses, is_done = set(), threading.Event()

    def capture():
        use()
        stream = get("cuStreamCreate", 1)
        while not is_done.wait(0.0002):
            statuses.add(status("cuStreamBeginCapture_v2", stream, 1))
            time.sleep(0)
            statuses.add(status("cuStreamEndCapture", stream, byref(graph := c_void_p())))
            status("cuGraphDestroy", graph)

    (thread := threading.Thread(target=capture)).start()
    statuses.update(status("cuMemFree_v2", get("cuMemAlloc_v2", 4 * MIB)) for _ in range(count))
    is_done.set()
    thread.join()
    return statuses


def copy_rows(to, source, width, height, pitch):
    device = 2
    sides = [word for a in (source, to) for word in (0, 0, device, 0, a, 0, pitch)]
    return status("cuMemcpy2D_v2", (c_uint64 * 16)(*sides, width, height))


def graph_that_allocates(size, stream):
    call("cuStreamBeginCapture_v2", stream, 0)
    call("cuMemFreeAsync", fill(get("cuMemAllocAsync", size, stream), MIB, 1, stream), stream)
    call("cuStreamEndCapture", stream, byref(graph := c_void_p()))
    return get("cuGraphInstantiateWithFlags", graph, 0)


def memory_info():
    free, total = c_size_t(), c_size_t()
    call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value, total.value


def address_range(address):
    size = c_size_t()
    return get("cuMemGetAddressRange_v2", byref(size), address), size.value


def get_ipc_handle(address):
    call("cuIpcGetMemHandle", byref(handle := IpcHandle()), address)
    return bytes(handle)


def open_ipc_handle(handle):
    return get("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(handle), 1)


def nvml_memory_info():
    nvml, figures = ctypes.CDLL("libnvidia-ml.so.1"), (c_uint64 * 3)()
    nvml.nvmlInit_v2()
    device = c_void_p()
    if "VMM_CUDA_STAND_IN" not in os.environ:
        nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(device))
    assert nvml.nvmlDeviceGetMemoryInfo(device, figures) == 0
    return list(figures)


class Worker(threading.Thread):
    """Keeps making memory of one kind, and checks that old and new memory hold what it wrote."""

    def __init__(self, allocator, free):
        super().__init__(daemon=True)
        self.allocator, self.free, self.rounds, self.is_wanted = allocator, free, 0, True
        self.outcome = "failed"
        self.start()

    def run(self):
        use()
        size = 2 * MIB
        lasting = self.allocator(size, 0)
        while self.is_wanted:
            value = self.rounds % 255
            fresh = self.allocator(size, value)
            assert read(lasting, size) == read(fresh, size) == [value]
            fill(lasting, size, (value + 1) % 255)
            self.free(fresh, size)
            self.rounds += 1
        self.outcome = "passed"

    def finish(self):
        self.is_wanted = False
        self.join()
        return self.outcome


def workers():
    return [
        Worker(allocate, lambda address, size: call("cuMemFree_v2", address)),
        Worker(allocate_async, lambda address, size: call("cuMemFreeAsync", address, 0)),
        Worker(allocate_mapped, lambda address, size: call("cuMemUnmap", address, size)),
    ]


def start_child(expression):
    pipe = subprocess.PIPE
    child = subprocess.Popen([sys.executable, "-S", __file__], bufsize=0, stdin=pipe, stdout=pipe)
    child.stdin.write(f"{expression}\n".encode())
    child.stdout.readline()
    return child


def fork_and_linger():
    if (child := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    return child


call("cuInit", 0)
use()
for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except DriverError as error:
        print(repr(f"error {error}"), flush=True)
