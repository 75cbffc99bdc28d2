"""What tests of PyTorch need in order to run both on a GPU and on the CUDA stand-in.

Importing it skips the importing module where PyTorch is not installed.
"""

import contextlib
import ctypes
import functools
import os

import pytest

torch = pytest.importorskip("torch")

MIB = 1 << 20

on_stand_in = "VMM_CUDA_STAND_IN" in os.environ


@functools.cache
def driver():
    library = ctypes.CDLL("libcuda.so.1")
    if on_stand_in:
        library.cuda_stand_in_bytes_in_use.restype = ctypes.c_size_t
        library.cuda_stand_in_take_peak_bytes.restype = ctypes.c_size_t
        library.cuda_stand_in_is_rdma_capable.argtypes = [ctypes.c_uint64]
        library.cuda_stand_in_hold_stream.argtypes = [ctypes.c_void_p]
    return library


@functools.cache
def runtime():
    return ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")


def fill(tensor, value):
    """Sets every byte of a contiguous uint8 tensor, on the current stream."""
    if not on_stand_in:
        return tensor.fill_(value)
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    with torch.cuda.device(tensor.device):
        error = runtime().cudaMemsetAsync(
            ctypes.c_void_p(tensor.data_ptr()),
            value,
            ctypes.c_size_t(tensor.nbytes),
            ctypes.c_void_p(stream),
        )
    if error:
        runtime().cudaGetLastError()
        raise RuntimeError(f"CUDA error {error} in a fill at {tensor.data_ptr():#x}")
    return tensor


def filled(size, value, device="cuda"):
    """A uint8 tensor, made with exactly one device allocation. It works inside a capture."""
    return fill(torch.empty(size, dtype=torch.uint8, device=device), value)


def holds(tensor, value):
    """Whether every element is `value`. It allocates nothing on the device."""
    values = tensor.cpu()
    return values.numel() == 0 or all(end.item() == value for end in torch.aminmax(values))


def device_bytes_in_use():
    """The device memory of this process, on all devices. Compare it with an earlier value.

    In a container that hides the process from NVML, it is all that is in use on the current device.
    """
    if on_stand_in:
        return driver().cuda_stand_in_bytes_in_use()
    free, total = torch.cuda.mem_get_info()  # This also makes the context, which NVML counts.
    return _bytes_by_nvml() or total - free


def is_rdma_capable(tensor):
    """Whether the tensor's memory was created RDMA-capable. Only on the stand-in."""
    answer = driver().cuda_stand_in_is_rdma_capable(tensor.data_ptr())
    assert answer >= 0, "the tensor's memory is not mapped"
    return bool(answer)


@contextlib.contextmanager
def held(stream):
    """Work queued on `stream` inside does not start before the end. Only on the stand-in."""
    assert driver().cuda_stand_in_hold_stream(stream.cuda_stream) == 0
    try:
        yield
    finally:
        driver().cuda_stand_in_release_streams()


class _NvmlProcess(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_uint64), ("instance", ctypes.c_uint * 2))


@functools.cache
def _nvml_devices():
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None, []
    count = ctypes.c_uint()
    nvml.nvmlInit_v2()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    devices = [ctypes.c_void_p() for _ in range(count.value)]
    for index, device in enumerate(devices):
        nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device))
    return nvml, devices


def _bytes_by_nvml():
    """Zero if NVML does not know."""
    nvml, devices = _nvml_devices()
    unknown = ctypes.c_uint64(-1).value
    total = 0
    for device in devices:
        processes = (_NvmlProcess * 256)()
        count = ctypes.c_uint(len(processes))
        if nvml.nvmlDeviceGetComputeRunningProcesses_v3(device, ctypes.byref(count), processes):
            continue
        own = [process.bytes for process in processes[: count.value] if process.pid == os.getpid()]
        total += sum(size for size in own if size != unknown)
    return total
