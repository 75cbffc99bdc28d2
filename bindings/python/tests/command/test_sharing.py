"""Memory that other processes or a network card use under `vmm run`."""

import pytest
from programs import INVALID_VALUE, Machine, needs_command

pytestmark = [pytest.mark.gpu, needs_command]

READ_AND_WRITE = 3
USE_UP_FIRST_SMALL = "len([allocate(MIB) for _ in range(16)])"


def test_what_is_prepared_for_a_network_card_stays_resident(machine):
    client = machine.start("a")
    client(USE_UP_FIRST_SMALL)
    large, small, other, _ = client("[allocate(n) for n in (4 * MIB, 1000, 8 * MIB, 6 * MIB)]")
    for address in (large, small):
        assert client(f"status('cuPointerSetAttribute', byref(c_int(1)), 6, {address})") == 0
    client(f"attribute('tokens', {other})")
    assert client(f"[attribute('sync', a) for a in ({large}, {small}, {other})]") == [1, 1, 1]
    machine.do("sleep", "a")
    assert machine.mib("unpausable", "paused") == [16 + 4 + 2 + 8, 6]


def test_a_program_that_has_gdrcopy_open_keeps_what_that_can_pin(machine, tmp_path):
    client = machine.start("a")
    client("allocate(4 * MIB), allocate_async(2 * MIB), allocate_mapped(8 * MIB)")
    client(f"os.open('{tmp_path}/gdrdrv', os.O_CREAT)")
    machine.do("sleep", "a")
    assert machine.mib("unpausable", "paused") == [4, 10]


def test_late_small_allocations_can_be_shared_and_imports_end_with_their_context(machine):
    owner, reader = machine.start("a"), machine.start("reader")
    owner(USE_UP_FIRST_SMALL)
    first, second = owner("allocate(1000, 3), allocate(5000, 4)")
    handles = owner(f"synchronize() or [*map(get_ipc_handle, ({first}, {second}))]")
    opened = reader(f"[*map(open_ipc_handle, {handles})]")
    assert reader(f"read({opened[0]}, 1000), read({opened[1]}, 5000)") == ([3], [4])
    assert reader(f"address_range({opened[1]} + 9)") == (opened[1], 5000)
    reader("call('cuDevicePrimaryCtxReset_v2', 0), use()")
    assert reader(f"status('cuIpcCloseMemHandle', {opened[0]})") == INVALID_VALUE
    assert owner(f"call('cuMemFree_v2', {first}) or allocate(1000)") == first
    assert reader(f"open_ipc_handle({handles[0]})") == "error 400"


def test_a_large_handle_can_be_exported_and_an_ordinary_one_cannot(machine):
    client = machine.start("a")
    client("(address := map_anywhere(handle := create(size := 384 * MIB, True), size))")
    client("fill(address + size - MIB, MIB, 6), synchronize()")
    client("(fd := get('cuMemExportToShareableHandle', handle, 1, 0))")
    copy = client("map_anywhere(get('cuMemImportFromShareableHandle', fd, 1), size)")
    assert client(f"read({copy} + size - MIB, MIB), attribute('rdma', {copy})") == ([6], 0)
    assert client("get('cuMemExportToShareableHandle', create(2 * MIB), 1, 0)") == "error 1"


@pytest.mark.stand_in
def test_a_handle_of_several_parts_is_shared_only_before_it_is_mapped():
    with Machine(mib=20 << 10) as machine:
        client = machine.start("a")
        client("(address := map_anywhere(handle := create(size := 8194 * MIB, True), size))")
        assert client("read(fill(address + 255 * MIB, 2 * MIB, 4), 2 * MIB)") == [4]
        assert client("address_range(address + size - 1) == (address, size)")
        assert client("get('cuMemExportToShareableHandle', handle, 1, 0)") == "error 801"
        client("call('cuMemRelease', handle), call('cuMemUnmap', address, size)")
        assert client("get('cuMemExportToShareableHandle', create(size, True), 1, 0)") > 0
        assert machine.mib("resident", "unpausable") == [8194, 8194]


def share_with_reader(machine):
    """The reader has an owner's 4 MiB of threes at `opened`."""
    owner, reader = machine.start("owner"), machine.start("a")
    handle = owner("(address := allocate(4 * MIB, 3)) and synchronize() or get_ipc_handle(address)")
    reader(f"(opened := open_ipc_handle(handle := {handle}))")
    return reader


def test_a_program_that_has_opened_an_ipc_handle_keeps_its_context(machine):
    reader = share_with_reader(machine)
    assert "has imported memory" in machine.vmm("sleep", "--deep", "a").stderr
    assert reader("read(opened, 4 * MIB)") == [3]


def test_closing_an_ipc_handle_cancels_no_capture_that_allows_it(machine):
    reader = share_with_reader(machine)
    reader("call('cuStreamBeginCapture_v2', stream := get('cuStreamCreate', 1), 2)")
    assert reader("[status('cuIpcCloseMemHandle', opened) for _ in range(2)]") == [0, INVALID_VALUE]
    assert reader("attribute('size', opened)") == "error 1"
    assert reader("status('cuStreamEndCapture', stream, byref(c_void_p()))") == 0
    assert reader("read(open_ipc_handle(handle), 4 * MIB)") == [3]


@pytest.mark.stand_in
def test_another_device_can_copy_opened_memory_and_a_peer_can_use_it():
    with Machine(VMM_CUDA_STAND_IN_DEVICES="2") as machine:
        reader = share_with_reader(machine)
        reader("(first := use(0)), use(1), (target := allocate(4 * MIB, 0))")
        assert reader("status('cuMemcpyAsync', target, opened, 4 * MIB, 0)") == 0
        assert reader("read(target, 4 * MIB)") == [3]
        reader("call('cuCtxEnablePeerAccess', first, 0)")
        assert reader("attribute('access', opened)") == READ_AND_WRITE
        reader("use(0), call('cuIpcCloseMemHandle', opened), (opened := open_ipc_handle(handle))")
        assert reader("use(1) and attribute('access', opened)") == READ_AND_WRITE
        assert reader("call('cuCtxDisablePeerAccess', first) or attribute('access', opened)") == 0
