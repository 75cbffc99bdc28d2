"""NVML's memory figures under `vmm run` are the driver's."""

import ast
import sys

import pytest
from programs import MIB, Machine, needs_command

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in, needs_command]

# It never starts CUDA. It prints the figures of both versions of the query, in MiB.
ASK_NVML = """
import ctypes
nvml, old, new = ctypes.CDLL("libnvidia-ml.so.1"), (ctypes.c_uint64 * 3)(), (ctypes.c_uint64 * 5)()
assert nvml.nvmlInit_v2() == 0
device = ctypes.c_void_p({device})
assert nvml.nvmlDeviceGetMemoryInfo(device, old) == 0
assert nvml.nvmlDeviceGetMemoryInfo_v2(device, new) == 0
assert [new[1], new[3], new[4]] == list(old) and new[2] == 0
print([size >> 20 for size in old])
"""


def total_free_and_used(machine, *options, device=0):
    program = [sys.executable, "-S", "-c", ASK_NVML.format(device=device)]
    return ast.literal_eval(machine.do("run", *options, *program))


def test_a_process_that_has_not_started_cuda_sees_what_others_could_give():
    with Machine(100, VMM_CUDA_STAND_IN_DEVICES="2") as machine:
        idle = machine.start("idle")
        idle("allocate(70 * MIB), get('cuMemAllocManaged', 10 * MIB, 1)")
        assert total_free_and_used(machine) == [100, 90, 10]
        assert total_free_and_used(machine, device=1) == [100, 100, 0]
        assert total_free_and_used(machine, "--limit=40m") == [40, 40, 0]
        assert total_free_and_used(machine, "--limit=96m") == [96, 90, 6]
        assert total_free_and_used(machine, "env", "VMM_WHOLE_DEVICE=1") == [100, 20, 80]
        assert machine.state("idle") == "awake"


@pytest.mark.parametrize(("limit", "free"), [("none", 70), ("1g", 70), ("96m", 70), ("50m", 30)])
def test_nvml_and_the_driver_agree_awake_and_asleep(limit, free):
    with Machine(100) as machine:
        machine.start("other")("allocate(40 * MIB), get('cuMemAllocManaged', 10 * MIB, 1)")
        client = machine.start("a", f"--limit={limit}")
        client("allocate(20 * MIB)")
        for name in (None, "a", "other"):
            if name:
                machine.do("sleep", name)
            by_driver, (total, by_nvml, used) = client("memory_info(), nvml_memory_info()")
            assert by_driver == (by_nvml, total) == (free * MIB, by_nvml + used)
        assert machine.state("a") == "asleep"
        assert client(f"read(allocate({free} * MIB), 1)") == [1]


def test_a_query_that_fails_because_of_vmm_says_why(machine):
    program = [sys.executable, "-S", "-c", ASK_NVML.format(device=0)]
    result = machine.vmm("run", "env", "CUDA_DEVICE_MEMORY_LIMIT=much", *program)
    assert 'CUDA_DEVICE_MEMORY_LIMIT: "much"' in result.stderr
