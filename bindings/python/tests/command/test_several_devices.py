"""Peer access, copies between devices and multicast under `vmm run`."""

import pytest
from programs import INVALID_VALUE, Machine, needs_command

pytestmark = [pytest.mark.gpu, needs_command]

READ_AND_WRITE = 3


@pytest.mark.stand_in
def test_copies_between_devices_without_peer_access():
    with Machine(VMM_CUDA_STAND_IN_DEVICES="2", VMM_CUDA_STAND_IN_PEERS="0") as machine:
        client = machine.start("a")
        large, small = client("allocate(4 * MIB, 3), allocate(1024, 4)")
        target = client("synchronize() or use(1) and allocate(4 * MIB, 0)")
        assert client(f"status('cuMemcpyAsync', {target}, {large}, 4 * MIB, 0)") == 0
        assert client(f"read({target}, 4 * MIB)") == [3]
        assert client(f"status('cuMemcpyDtoD_v2', {target}, {small}, 1024)") == 0
        assert client(f"copy_rows({large}, {target}, 256, 2, 512), synchronize()") == (0, None)
        assert client(f"[read({large} + n, 256) for n in (0, 256, 512)]") == [[4], [3], [4]]


@pytest.mark.stand_in
def test_a_stream_allocates_on_its_own_device_and_peers_keep_their_access():
    with Machine(VMM_CUDA_STAND_IN_DEVICES="2") as machine:
        client = machine.start("a")
        owner, stream = client("use(0), get('cuStreamCreate', 1)")
        client(f"use(1), call('cuCtxEnablePeerAccess', {owner}, 0)")
        pooled = client(f"get('cuMemAllocAsync', MIB, {stream})")
        assert client(f"attribute('pool', {pooled}) == get('cuDeviceGetDefaultMemPool', 0)")
        plain = client("use(0) and allocate(4 * MIB)")
        machine.do("sleep", "a")
        assert client(f"use(1) and attribute('access', {plain})") == READ_AND_WRITE
        client("call('cuDevicePrimaryCtxReset_v2', 1), use(0)")
        assert client(f"status('cuMemFree_v2', {plain})") == 0


@pytest.mark.stand_in
def test_a_large_handle_is_bound_to_a_multicast_object_and_stays():
    with Machine(VMM_CUDA_STAND_IN_DEVICES="2") as machine:
        client = machine.start("a")
        client("(team := get('cuMulticastCreate', (c_uint64 * 4)(2, size := 384 * MIB)))")
        client("[call('cuMulticastAddDevice', team, device) for device in (0, 1)]")
        client("(address := map_anywhere(handle := create(size), size))")
        assert client("status('cuMulticastBindMem', team, 0, handle, 0, size, 0)") == 0
        machine.do("sleep", "a")
        assert machine.mib("unpausable", "paused") == [384, 0]
        client("fill(map_anywhere(team, size) + size - MIB, MIB, 9)")
        assert client("read(address + size - MIB, MIB)") == [9]


@pytest.mark.stand_in
def test_a_multicast_object_takes_pool_memory_but_no_plain_memory_and_is_no_memory_handle():
    with Machine(VMM_CUDA_STAND_IN_DEVICES="2") as machine:
        client = machine.start("a")
        client("(team := get('cuMulticastCreate', (c_uint64 * 4)(2, size := 4 * MIB)))")
        client("[call('cuMulticastAddDevice', team, device) for device in (0, 1)]")
        client("(plain := allocate(size)), (pooled := allocate_async(size)), (h := create(size))")
        for wrong in (
            "'cuMulticastBindAddr', team, 0, plain, size, 0",
            "'cuMulticastBindAddr', h, 0, pooled, size, 0",
            "'cuMulticastBindMem', h, 0, team, 0, size, 0",
            "'cuMulticastAddDevice', h, 0",
            "'cuMulticastUnbind', h, 0, 0, size",
        ):
            assert client(f"status({wrong})") == INVALID_VALUE
        assert client("status('cuMulticastBindAddr', team, 0, pooled, size, 0)") == 0
        machine.do("sleep", "a")
        assert machine.mib("unpausable", "paused") == [4, 8]
        assert client("fill(map_anywhere(team, size), size, 9) and read(pooled, size)") == [9]


@pytest.mark.stand_in
def test_a_thread_captures_on_its_own_streams_of_two_devices():
    with Machine(VMM_CUDA_STAND_IN_DEVICES="2") as machine:
        client = machine.start("a")
        client("[use(n) and call('cuStreamBeginCapture_v2', own := 2, 2) for n in (0, 1)]")
        end = "status('cuStreamEndCapture', own, byref(c_void_p()))"
        assert client(end) == 0
        assert client("use(0) and status('cuMemAllocAsync', byref(c_uint64()), MIB, own)") == 0
        assert client(end) == 0
