"""The driver of the stand-in, without vmm. Tests marked gpu hold a real driver to the same."""

import sys
import uuid

import pytest
from programs import CLIENT, MIB, OUT_OF_MEMORY, Machine

INVALID_VALUE, INVALID_DEVICE, NO_PEER_ACCESS = "error 1", "error 101", "error 217"
DESTROYED, CAPTURE_UNSUPPORTED, INVALIDATED = "error 709", "error 900", "error 901"
RELEASE_THRESHOLD, RESERVED = 4, 5


def start(machine):
    return machine.spawn(sys.executable, "-S", CLIENT)


def last_result(client, name, *arguments):
    """For a function whose last argument takes its result."""
    return client(f"call({name!r}, *{arguments}, byref(result := c_uint64())) or result.value")


def handle_on(client, device, size):
    return client(f"get('cuMemCreate', {size}, (c_int * 8)(1, 0, 1, {device}), 0)")


def set_access(client, address, size, device):
    return client(f"call('cuMemSetAccess', {address}, {size}, (c_int * 3)(1, {device}, 3), 1)")


def mapped_on(client, device, handle, size):
    address = client(f"get('cuMemAddressReserve', {size}, 0, 0, 0)")
    assert client(f"call('cuMemMap', {address}, {size}, 0, {handle}, 0)") is None
    assert set_access(client, address, size, device) is None
    return address


@pytest.mark.gpu
@pytest.mark.parametrize("end", ["cuDevicePrimaryCtxReset_v2", "cuDevicePrimaryCtxRelease_v2"])
def test_only_plain_memory_ends_with_its_context(end):
    with Machine() as machine:
        client = start(machine)
        plain, pooled, mapped = client(
            "allocate(MIB), allocate_async(MIB, 2), allocate_mapped(2 * MIB, 3)"
        )
        client("call('cuCtxSynchronize')")
        assert client(f"call('{end}', 0)") is None
        assert client("allocate(MIB)") == DESTROYED
        client("use()")
        assert client(f"call('cuMemFree_v2', {plain})") == INVALID_VALUE
        assert client(f"read({pooled}, MIB), read({mapped}, MIB)") == ([2], [3])


@pytest.mark.gpu
def test_a_pool_keeps_its_threshold_and_stays_within_its_maximum():
    with Machine() as machine:
        client = start(machine)
        pool = client("get('cuMemPoolCreate', (c_int * 22)(1, 0, 1, 0, 0, 0, 128 * MIB))")
        threshold = "byref(c_uint64(70 * MIB))"
        client(f"call('cuMemPoolSetAttribute', {pool}, {RELEASE_THRESHOLD}, {threshold})")
        address = client(f"get('cuMemAllocFromPoolAsync', 100 * MIB, {pool}, 0)")
        assert client(f"get('cuMemAllocFromPoolAsync', 40 * MIB, {pool}, 0)") == OUT_OF_MEMORY
        reserved = []
        for step in (
            f"'cuMemFreeAsync', {address}, 0",
            "'cuCtxSynchronize'",
            f"'cuMemPoolTrimTo', {pool}, 1",
        ):
            assert client(f"call({step})") is None
            reserved.append(last_result(client, "cuMemPoolGetAttribute", pool, RESERVED) // MIB)
        assert reserved == [128, 64, 32]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [0, 1, 2], ids=["global", "thread-local", "relaxed"])
def test_a_free_breaks_its_threads_capture_unless_that_is_relaxed(mode):
    with Machine() as machine:
        client = start(machine)
        address, stream = client("allocate(MIB), get('cuStreamCreate', 1)")
        client(f"call('cuStreamBeginCapture_v2', {stream}, {mode})")
        freed = client(f"call('cuMemFree_v2', {address})")
        ended = client(f"call('cuStreamEndCapture', {stream}, byref(c_uint64()))")
        assert (freed, ended) == ((None, None) if mode == 2 else (CAPTURE_UNSUPPORTED, INVALIDATED))


@pytest.mark.stand_in
def test_a_graph_takes_memory_at_its_launch_and_keeps_it_until_a_trim():
    with Machine(mib=100) as machine:
        client = start(machine)
        stream = client("get('cuStreamCreate', 1)")
        client(f"call('cuStreamBeginCapture_v2', {stream}, 0)")
        address = client(f"fill(get('cuMemAllocAsync', 40 * MIB, {stream}), MIB, 7, {stream})")
        graph = last_result(client, "cuStreamEndCapture", stream)
        executable = client(f"get('cuGraphInstantiateWithFlags', {graph}, 0)")
        launch = f"call('cuGraphLaunch', {executable}, 0)"

        ballast = client("allocate(60 * MIB)")
        assert client(launch) == OUT_OF_MEMORY
        client(f"call('cuMemFree_v2', {ballast})")
        assert client(f"{launch} or read({address}, MIB)") == [7]
        assert client(launch) == INVALID_VALUE
        assert client(f"call('cuMemFree_v2', {address}) or memory_info()[0]") == 36 * MIB
        assert client("call('cuDeviceGraphMemTrim', 0) or memory_info()[0]") == 100 * MIB


@pytest.mark.stand_in
@pytest.mark.parametrize("peers", [0, 1])
def test_a_copy_between_devices_needs_access_unless_the_memory_is_plain(peers):
    with Machine(VMM_CUDA_STAND_IN_DEVICES="2", VMM_CUDA_STAND_IN_PEERS=str(peers)) as machine:
        client = start(machine)
        size = 2 * MIB
        second, plain_there = client(f"use(1), allocate({size}, 5)")
        mapped_there = mapped_on(client, 1, handle_on(client, 1, size), size)
        client(f"read(fill({mapped_there}, {size}, 6), 1)")
        first, plain, mapped = client(f"use(0), allocate({size}), allocate_mapped({size})")

        def copy(to, source):
            return client(f"call('cuMemcpyAsync', {to}, {source}, {size}, 0) or read({to}, {size})")

        assert copy(plain, plain_there) == [5]
        assert copy(mapped, mapped_there) == INVALID_VALUE
        arguments = mapped, first, mapped_there, second, size
        assert client(f"call('cuMemcpyPeer', *{arguments}) or read({mapped}, {size})") == [6]
        enabled = client(f"call('cuCtxEnablePeerAccess', {second}, 0)")
        outcome = enabled, set_access(client, mapped_there, size, 0), copy(plain, mapped_there)
        refused = NO_PEER_ACCESS, INVALID_DEVICE, INVALID_VALUE
        assert outcome == ((None, None, [6]) if peers else refused)


@pytest.mark.stand_in
def test_a_write_to_a_multicast_object_reaches_the_memory_that_is_bound():
    with Machine(VMM_CUDA_STAND_IN_DEVICES="2") as machine:
        client = start(machine)
        size = 4 * MIB
        team = client(f"get('cuMulticastCreate', (c_uint64 * 4)(2, {size}))")
        client(f"[call('cuMulticastAddDevice', {team}, device) for device in (0, 1)]")

        def bind(handle):
            return client(f"call('cuMulticastBindMem', {team}, 0, {handle}, 0, {size}, 0)")

        assert bind(handle_on(client, 0, size // 2)) == INVALID_VALUE
        handles = [handle_on(client, device, size) for device in (0, 1)]
        assert [bind(handle) for handle in handles] == [None, None]
        both, *members = (mapped_on(client, 0, handle, size) for handle in [team, *handles])
        client(f"fill({both}, {size}, 8)")
        assert client(f"[read(each, {size}) for each in {members}]") == [[8], [8]]
        assert client(f"call('cuMulticastUnbind', {team}, 1, 0, {size})") is None
        client(f"fill({both}, {size}, 9)")
        assert client(f"[read(each, {size}) for each in {members}]") == [[9], [8]]


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("variables", "indices"),
    [
        ({}, [1, 0]),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, [0]),
        ({"VMM_CUDA_STAND_IN_MIG": "1"}, [1, 0]),
    ],
)
def test_nvml_finds_each_device_by_its_name(variables, indices):
    boards = {"VMM_CUDA_STAND_IN_DEVICES": "2", "VMM_CUDA_STAND_IN_LAST_IS_FASTEST": "1"}
    is_mig = "VMM_CUDA_STAND_IN_MIG" in variables
    with Machine(**boards, **variables) as machine:
        client = start(machine)
        client("(nvml := ctypes.CDLL('libnvidia-ml.so.1')).nvmlInit_v2()")
        found = []
        for device in range(client("get('cuDeviceGetCount')")):
            digits = client(
                f"call('cuDeviceGetUuid_v2', raw := (ctypes.c_char * 16)(), {device}) or raw.raw"
            ).hex()
            name = f"{'MIG' if is_mig else 'GPU'}-{uuid.UUID(digits)}".encode()
            assert client(f"nvml.nvmlDeviceGetHandleByUUID({name}, byref(one := c_void_p()))") == 0
            if is_mig:
                client("nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(one, byref(one))")
            found.append(client("nvml.nvmlDeviceGetIndex(one, byref(n := c_int())) or n.value"))
        assert found == indices


@pytest.mark.stand_in
def test_some_calls_are_answered_during_a_checkpoint(machine):
    client = start(machine)
    context = client("use()")
    for step in ("Lock", "Checkpoint"):
        assert client(f"call('cuCheckpointProcess{step}', os.getpid(), None)") is None
    assert client(f"call('cuCtxSetCurrent', {context}), get('cuCtxGetCurrent')") == (None, context)
    assert last_result(client, "cuStreamIsCapturing", 0) == 0
    state = "call('cuDevicePrimaryCtxGetState', 0, byref(c_int()), byref(is_active := c_int()))"
    assert client(f"{state} or is_active.value") == 1


@pytest.mark.stand_in
def test_a_large_reservation_is_refused_if_its_hint_is_taken(machine):
    def reserve(size, hint):
        return client(f"get('cuMemAddressReserve', {size}, 0, {hint}, 0)")

    client, large = start(machine), 1024 * MIB
    reserved = reserve(large, 0)
    on_host = client("ctypes.addressof(data := ctypes.create_string_buffer(64)) & -2 * MIB")
    for hint in (reserved, on_host):
        assert reserve(large, hint) == OUT_OF_MEMORY
        assert reserve(2 * MIB, hint) not in (hint, OUT_OF_MEMORY)
    client(f"call('cuMemAddressFree', {reserved}, {large})")
    assert reserve(large, reserved) == reserved
