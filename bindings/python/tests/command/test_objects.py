"""Contexts, allocations and handles have the driver's owners, lifetimes and answers."""

import pytest
from programs import INVALID_VALUE, MIB, Machine, needs_command

pytestmark = [pytest.mark.gpu, needs_command]

USE_UP_FIRST_SMALL = "len([allocate(MIB) for _ in range(16)])"
ENDINGS = ("cuDevicePrimaryCtxReset_v2", "cuDevicePrimaryCtxRelease_v2")
REFUSED_IN_CAPTURE = 900
CAPTURE_INVALIDATED = 901


@pytest.mark.parametrize("ending", ENDINGS)
def test_handles_and_pools_outlive_the_primary_context_and_sleep_again(machine, ending):
    client = machine.start("a")
    plain, mapped, pooled = client(
        "allocate(8 * MIB), allocate_mapped(4 * MIB, 5), allocate_async(2 * MIB, 6)"
    )
    client("(unmapped := create(4 * MIB)), call('cuMemFreeAsync', allocate_async(MIB), 0)")
    machine.do("sleep", "a")
    assert client(f"status('{ending}', 0)") == 0
    assert client(f"use() and status('cuMemFree_v2', {plain})") == INVALID_VALUE
    fresh = client("allocate(4 * MIB, 7)")
    client("fill(late := map_anywhere(unmapped, 4 * MIB), 4 * MIB, 8)")
    machine.do("sleep", "a")
    assert machine.mib("resident", "paused") == [0, 14]
    reads = f"[read(a, 2 * MIB) for a in ({mapped}, {pooled}, {fresh}, late)]"
    assert client(reads) == [[5], [6], [7], [8]]
    client("call('cuMemUnmap', late, 4 * MIB), call('cuMemRelease', unmapped)")
    assert client(f"read({fresh}, 4 * MIB)") == [7]


def test_only_the_last_release_ends_the_primary_context(machine):
    client = machine.start("a")
    address = client("use() and allocate(8 * MIB, 3)")
    release = "status('cuDevicePrimaryCtxRelease_v2', 0)"
    state = (
        "call('cuDevicePrimaryCtxGetState', 0, byref(c_int()), byref(on := c_int())) or on.value"
    )
    assert client(f"{release}, {state}, read({address}, MIB)") == (0, 1, [3])
    assert client(f"{release}, {state}, {release}") == (0, 0, 201)
    assert machine.mib("resident") == [0]
    assert client(f"create(2 * MIB) and ({state})") == 0


def test_a_reference_that_went_round_the_shim_keeps_the_primary_context(machine):
    client = machine.start("a")
    client("call('cuDevicePrimaryCtxRelease_v2', 0)")
    retain = "ctypes.CDLL(os.environ['VMM_RUN_DRIVER']).cuDevicePrimaryCtxRetain"
    assert client(f"{retain}(byref(c_void_p()), 0)") == 0
    address = client("allocate(4 * MIB, 3)")
    client("use(), call('cuDevicePrimaryCtxRelease_v2', 0)")
    assert client(f"read({address}, 4 * MIB)") == [3]


def test_an_arena_of_the_program_keeps_the_primary_context(machine):
    client = machine.start("a")
    address = client("allocate(4 * MIB, 3)")
    client("(own := __import__('vmm').Arena(backend='gpu').allocate(2 * MIB)).fill(4)")
    client("call('cuDevicePrimaryCtxRelease_v2', 0)")
    assert client(f"read({address}, 4 * MIB), own.read()[-1]") == ([3], 4)


@pytest.mark.stand_in
def test_a_freed_address_does_not_come_to_show_a_handles_memory():
    with Machine(VMM_CUDA_STAND_IN_REUSE_ADDRESSES="1") as machine:
        client = machine.start("a")
        client("call('cuMemFree_v2', freed := allocate(4 * MIB)), create(4 * MIB)")
        assert client("attribute('size', freed)") == client("fill(freed, 1, 1)") == "error 1"


def test_a_released_handle_never_comes_to_mean_other_memory(machine):
    client = machine.start("a")
    client("call('cuMemRelease', old := create(2 * MIB))")
    assert client("old not in [create(2 * MIB) for _ in range(8)]")
    assert client("status('cuMemRelease', old)") == INVALID_VALUE
    assert client("map_anywhere(old, 2 * MIB)") == "error 1"
    assert machine.mib("resident") == [16]


def test_calls_that_the_driver_makes_at_once_wait_for_no_work(machine):
    client = machine.start("a")
    client("(other := get('cuStreamCreate', 1)), allocate(2 * MIB), synchronize()")
    client("(handle := create(4 * MIB)), (mapped := allocate_mapped(4 * MIB)), synchronize()")
    client("(pooled := get('cuMemAllocAsync', MIB, 0)), synchronize()")
    client("bool(blockage := Blockage(0))")
    client("call('cuMemRelease', handle), call('cuMemUnmap', mapped, 4 * MIB)")
    client("call('cuMemFree_v2', pooled), (plain := get('cuMemAlloc_v2', 4 * MIB))")
    client("call('cuMemFreeAsync', plain, other), call('cuStreamSynchronize', other)")
    assert machine.mib("resident") == [2]
    assert client("blockage.end()") is True


def test_frees_and_captures_on_two_threads_all_succeed(machine):
    assert machine.start("a", "--limit=4m")("capture_beside_frees(100)") == {0}


@pytest.mark.parametrize(
    "refused",
    [
        "'cuMemAlloc_v2', byref(c_uint64()), 4 * MIB",
        "'cuMemFree_v2', plain",
        "'cuMemFree_v2', pooled",
        "'cuMemFreeAsync', pooled, other",
    ],
)
def test_a_global_capture_refuses_allocations_and_frees(machine, refused):
    client = machine.start("a")
    client("(plain := allocate(4 * MIB)), (pooled := allocate_async(MIB)), synchronize()")
    client("(stream := get('cuStreamCreate', 1)), (other := get('cuStreamCreate', 1))")
    client("call('cuStreamBeginCapture_v2', stream, 0)")
    assert client(f"status({refused})") == REFUSED_IN_CAPTURE
    assert client("status('cuStreamEndCapture', stream, byref(c_void_p()))") == CAPTURE_INVALIDATED
    assert client("read(plain, MIB), read(pooled, MIB)") == ([1], [1])


def test_attributes_are_those_of_an_allocation_and_last_through_a_sleep(machine):
    client = machine.start("a")
    client(USE_UP_FIRST_SMALL)
    context, pool = client("use(), get('cuDeviceGetDefaultMemPool', 0)")
    names = "'context', 'ipc', 'start', 'size', 'pool', 'handle_types', 'id'"
    asked = {}
    for function, size, expected in (
        ("allocate", 3 * MIB + 100, (context, 1, 0)),
        ("allocate", 1000, (context, 1, 0)),
        ("allocate_async", 5000, (0, 0, pool)),
    ):
        address = client(f"{function}({size})")
        question = f"[attribute(name, {address + size - 1}) for name in ({names})]"
        asked[question] = answer = client(question)
        assert answer[:6] == [*expected[:2], address, size, expected[2], 0]
        assert client(f"attribute('size', {address + size})") == "error 1"
        assert client(f"fill({address}, {size + 1}, 0)") == "error 1"
        assert client(f"status('cuMemUnmap', {address // (2 * MIB) * 2 * MIB}, 2 * MIB)") == 1
        assert client(f"status('cuPointerSetAttribute', byref(c_int(1)), 12, {address})") == 1
        assert client(f"status('cuMemFree_v2', {address + 512})") == INVALID_VALUE
    assert len({answer[6] for answer in asked.values()}) == 3
    machine.do("sleep", "a")
    assert {question: client(question) for question in asked} == asked


def test_mappings_are_checked_during_a_sleep(machine):
    client = machine.start("a")
    address = client("allocate_mapped(4 * MIB, 2)")
    machine.do("sleep", "a")
    assert client(f"status('cuMemUnmap', {address}, 2 * MIB)") == INVALID_VALUE
    assert client(f"status('cuMemAddressFree', {address}, 4 * MIB)") == INVALID_VALUE
    assert machine.state("a") == "asleep"
    assert client(f"read({address}, 4 * MIB)") == [2]


@pytest.mark.stand_in
def test_a_released_handle_of_memory_that_stays_is_refused_while_that_is_mapped(machine):
    client = machine.start("a")
    client("(handle := get('cuMemCreate', 2 * MIB, (c_int * 8)(1, 0, 1, 0, 0, 0, 1), 0))")
    client("fill(address := map_anywhere(handle, 2 * MIB), MIB, 3), call('cuMemRelease', handle)")
    assert client("status('cuMemRelease', handle)") == INVALID_VALUE
    assert client("read(address, MIB)") == [3]
    assert client("get('cuMemRetainAllocationHandle', address) == handle")


def test_a_first_handle_can_be_made_in_a_global_capture(machine):
    client = machine.start("a")
    client("call('cuStreamBeginCapture_v2', stream := get('cuStreamCreate', 1), 0)")
    client("map_anywhere(create(2 * MIB), 2 * MIB)")
    assert client("status('cuStreamEndCapture', stream, byref(c_void_p()))") == 0


@pytest.mark.parametrize("function", ["allocate", "allocate_async", "allocate_mapped"])
def test_device_memory_is_not_taken_for_host_memory_during_a_sleep(machine, function):
    client = machine.start("a")
    address = client(f"{function}(2 * MIB)")
    machine.do("sleep", "a")
    assert client(f"status('cuMemHostUnregister', {address})") == INVALID_VALUE
    assert machine.state("a") == "asleep"
