"""Makes a driver call in this thread, in another thread, or in a second process."""

import ctypes
import os
import pickle
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

MISSING = "missing"  # The status of a function that the driver does not have.
BINDINGS = ("symbols", "lookup", "lookup-per-thread")

# A lookup with CUDA 12.0's version finds every other function that the steps call.
VERSIONS = {"cuCtxCreate_v2": 11000, "cuMemGetDefaultMemPool": 13000, "cuMemGetMemPool": 13000}


class Block:
    """Bytes that a call gets a pointer to. `links` are the offsets of pointers to other blocks."""

    def __init__(self, data, links=()):
        self.data, self.links = bytearray(data), links

    def pin(self):
        for offset, block in self.links:
            self.data[offset : offset + 8] = block.pin().to_bytes(8, "little")
        return ctypes.addressof(ctypes.c_char.from_buffer(self.data))


class ByValue(bytes):
    """An IPC handle, which is a struct of 64 bytes."""


class Descriptor(int):
    """A file descriptor, which a second process needs a copy of."""


class IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def to_ctypes(argument):
    if isinstance(argument, ByValue):
        return IpcHandle.from_buffer_copy(argument)
    return ctypes.c_uint64(argument.pin() if isinstance(argument, Block) else argument)


class Driver:
    def __init__(self, binding):
        self.binding = binding
        self._library = ctypes.CDLL("libcuda.so.1")
        self._functions = {}

    def _find(self, name):
        if self.binding == "symbols":
            return getattr(self._library, name, None)
        found = ctypes.c_void_p()
        self._library.cuGetProcAddress_v2(
            re.sub(r"_v\d$", "", name).encode(),
            ctypes.byref(found),
            VERSIONS.get(name, 12000),
            ctypes.c_uint64(2 if self.binding == "lookup-per-thread" else 0),
            None,
        )
        return ctypes.CFUNCTYPE(ctypes.c_int)(found.value) if found else None

    def call(self, name, arguments, wait_for=None):
        """With the stream `wait_for`, the blocks stay in place until that has finished."""
        if name not in self._functions:
            self._functions[name] = self._find(name)
        if self._functions[name] is None:
            return MISSING
        status = self._functions[name](*map(to_ctypes, arguments))
        if status == 0 and wait_for is not None:
            return self.call("cuStreamSynchronize", [wait_for])
        return status


class ThisThread:
    def __init__(self, name, driver):
        self.name, self.context, self.call = name, None, driver.call


class OtherThread:
    def __init__(self, name, driver):
        self.name, self.context = name, None
        self._driver, self._thread = driver, ThreadPoolExecutor(1)

    def call(self, *call):
        return self._thread.submit(self._driver.call, *call).result()


class SecondProcess:
    def __init__(self, binding):
        self.name, self.context = "second", None
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-S", __file__, binding], stdin=theirs
            )

    def call(self, name, arguments, wait_for=None):
        descriptors = [each for each in arguments if isinstance(each, Descriptor)]
        plain = [(type(each).__name__, getattr(each, "data", each)) for each in arguments]
        plain = [
            (kind, int(each) if isinstance(each, int) else bytes(each)) for kind, each in plain
        ]
        socket.send_fds(self._socket, [pickle.dumps((name, plain, wait_for))], descriptors)
        reply = self._socket.recv(MAX_MESSAGE)
        if not reply:
            raise RuntimeError(f"the second process ended in {name}: {self._process.wait()}")
        status, results = pickle.loads(reply)
        blocks = [each for each in arguments if isinstance(each, Block)]
        for block, data in zip(blocks, results, strict=True):
            block.data = data
        return status

    def close(self):
        self._socket.close()
        return self._process.wait()


MAX_MESSAGE = 1 << 17


def serve(driver, channel):
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, MAX_MESSAGE, 1)
        if not message:
            return
        name, plain, wait_for = pickle.loads(message)
        kinds = {"Block": Block, "ByValue": ByValue}
        arguments = [
            descriptors[0] if kind == "Descriptor" else kinds.get(kind, int)(each)
            for kind, each in plain
        ]
        status = driver.call(name, arguments, wait_for)
        for descriptor in descriptors:
            os.close(descriptor)
        channel.send(pickle.dumps((status, [a.data for a in arguments if isinstance(a, Block)])))


if __name__ == "__main__":
    serve(Driver(sys.argv[1]), socket.socket(fileno=0))
