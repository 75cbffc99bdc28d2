"""How the walk stages a mistake, and sees the error or the warning that it gives."""

import contextlib
import ctypes
import json
import re
import struct
import warnings

from support import MIB, runtime, torch

import vmm


@contextlib.contextmanager
def recorded_warnings():
    """Yields a list, which has their texts afterwards."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            yield texts
        finally:
            texts += [str(each.message) for each in caught]


class Refusal:
    """Like `pytest.raises`, but it keeps no traceback, which would keep tensors and graphs alive.

    It is no generator, since Python 3.12 leaves the traceback of one in a reference cycle.
    """

    def __init__(self, kind, pattern):
        self.kind, self.pattern = kind, pattern

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        if error is None:
            raise AssertionError(f"it was not refused with '{self.pattern}'")
        return isinstance(error, self.kind) and bool(re.search(self.pattern, str(error)))


def refused(kind, pattern):
    return Refusal(kind, pattern)


def refused_as(state, tags):
    return refused(vmm.InvalidState, f'tag "({"|".join(sorted(tags))})" is {state}')


@contextlib.contextmanager
def ballast(spare):
    """Takes all of the device's memory but about `spare` bytes, where PyTorch cannot free it."""
    blocks, size = [], 1 << 40
    try:
        while size >= 2 * MIB:
            block = ctypes.c_void_p()
            has_room = torch.cuda.mem_get_info()[0] >= size + spare
            if has_room and not runtime().cudaMalloc(ctypes.byref(block), ctypes.c_size_t(size)):
                blocks.append(block)
            else:
                runtime().cudaGetLastError()
                size //= 2
        yield
    finally:
        for block in blocks:
            assert runtime().cudaFree(block) == 0


def write_safetensors(path, arrays):
    header, end = {}, 0
    for name, array in arrays.items():
        begin, end = end, end + len(array)
        header[name] = {"dtype": "U8", "shape": [len(array)], "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    path.write_bytes(b"".join([struct.pack("<Q", len(text)), text, *arrays.values()]))
