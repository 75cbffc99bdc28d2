"""The driver's objects have their owners, lifetimes and answers under `vmm run` too."""

import pytest
from programs import MIB, OUT_OF_MEMORY, Machine, needs_command, wait_until

pytestmark = [pytest.mark.gpu, needs_command]

INVALID_VALUE, REFUSED_IN_CAPTURE, CAPTURE_INVALIDATED = 1, 900, 901
READ_AND_WRITE = 3
USE_UP_FIRST_SMALL = "len([allocate(MIB) for _ in range(16)])"
ENDINGS = ("cuDevicePrimaryCtxReset_v2", "cuDevicePrimaryCtxRelease_v2")


@pytest.fixture
def machine():
    with Machine() as started:
        yield started


def mib(machine, *names, program="a"):
    row = machine.row(program)
    return [row[f"{name}_bytes"] // MIB for name in names]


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
    assert mib(machine, "resident", "paused") == [0, 14]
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
    assert mib(machine, "resident") == [0]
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
    assert mib(machine, "resident") == [16]


def test_calls_that_the_driver_makes_at_once_wait_for_no_work(machine):
    client = machine.start("a")
    client("(other := get('cuStreamCreate', 1)), allocate(2 * MIB), synchronize()")
    client("(handle := create(4 * MIB)), (mapped := allocate_mapped(4 * MIB)), synchronize()")
    client("(pooled := get('cuMemAllocAsync', MIB, 0)), synchronize()")
    client("bool(blockage := Blockage(0))")
    client("call('cuMemRelease', handle), call('cuMemUnmap', mapped, 4 * MIB)")
    client("call('cuMemFree_v2', pooled), (plain := get('cuMemAlloc_v2', 4 * MIB))")
    client("call('cuMemFreeAsync', plain, other), call('cuStreamSynchronize', other)")
    assert mib(machine, "resident") == [2]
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


def test_what_is_prepared_for_a_network_card_stays_resident(machine):
    client = machine.start("a")
    client(USE_UP_FIRST_SMALL)
    large, small, other, _ = client("[allocate(n) for n in (4 * MIB, 1000, 8 * MIB, 6 * MIB)]")
    for address in (large, small):
        assert client(f"status('cuPointerSetAttribute', byref(c_int(1)), 6, {address})") == 0
    client(f"attribute('tokens', {other})")
    assert client(f"[attribute('sync', a) for a in ({large}, {small}, {other})]") == [1, 1, 1]
    machine.do("sleep", "a")
    assert mib(machine, "unpausable", "paused") == [16 + 4 + 2 + 8, 6]


def test_a_program_that_has_gdrcopy_open_keeps_what_that_can_pin(machine, tmp_path):
    client = machine.start("a")
    client("allocate(4 * MIB), allocate_async(2 * MIB), allocate_mapped(8 * MIB)")
    client(f"os.open('{tmp_path}/gdrdrv', os.O_CREAT)")
    machine.do("sleep", "a")
    assert mib(machine, "unpausable", "paused") == [4, 10]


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
        assert mib(machine, "resident", "unpausable") == [8194, 8194]


def test_a_pool_counts_releases_and_trims(machine):
    client = machine.start("a")
    client("(pool := keep_in_pool(create_pool(), 70 * MIB))")
    client("(buffers := [from_pool(pool, 30 * MIB) for _ in range(5)])")
    assert client("pool_mib(pool)") == [160, 160, 150, 150]
    client("[call('cuMemFreeAsync', a, 0) for a in buffers], synchronize()")
    assert client("pool_mib(pool)") == [64, 160, 0, 150]
    assert mib(machine, "resident") == [64]
    assert client("call('cuMemPoolTrimTo', pool, 1) or pool_mib(pool)[0]") == 32
    machine.do("sleep", "a")
    assert mib(machine, "resident", "paused") == [0, 0]
    assert client("pool_mib(pool)") == [32, 160, 0, 150]


def test_a_full_pool_reuses_another_streams_memory_only_after_its_free(machine):
    client = machine.start("a")
    client("(pool := create_pool(max_size=32 * MIB))")
    client("(first := get('cuStreamCreate', 1)), (second := get('cuStreamCreate', 1))")
    address = client("from_pool(pool, 32 * MIB, first)")
    assert client("from_pool(pool, MIB, second)") == OUT_OF_MEMORY
    client(f"bool(blockage := Blockage(first)), fill({address}, MIB, 1, first)")
    client(f"call('cuMemFreeAsync', {address}, first)")
    assert client("fill(from_pool(pool, 32 * MIB, second), MIB, 2, second)") == address
    assert client(f"blockage.end(), read({address}, MIB)") == (True, [2])


def test_a_free_at_once_leaves_memory_to_the_work_of_its_earlier_user(machine):
    client = machine.start("a")
    client("(address := get('cuMemAllocAsync', MIB, stream := get('cuStreamCreate', 1)))")
    client("bool(blockage := Blockage(stream)), fill(address, MIB, 1, stream)")
    client("call('cuMemFreeAsync', address, stream)")
    assert client("call('cuMemFree_v2', a := get('cuMemAllocAsync', MIB, stream)) or a == address")
    assert mib(machine, "resident") == [2]
    assert client("blockage.end()") is True
    assert mib(machine, "resident") == [0]


def test_a_destroyed_pool_lasts_until_its_last_free_which_does_not_wake(machine):
    client = machine.start("a")
    client("call('cuDeviceSetMemPool', 0, pool := keep_in_pool(create_pool()))")
    address = client("allocate_async(8 * MIB, 4)")
    assert client(f"attribute('pool', {address}) == pool")
    assert client(f"call('cuMemPoolDestroy', pool) or read({address}, 8 * MIB)") == [4]
    machine.do("sleep", "a")
    client(f"call('cuMemFreeAsync', {address}, 0), synchronize()")
    assert (machine.state("a"), mib(machine, "resident", "paused")) == ("asleep", [0, 0])


@pytest.mark.parametrize(
    "pool",
    [
        "get('cuMemGetDefaultMemPool', (c_int * 2)(1, 0), 1)",
        "create_pool()",
        "create_pool(is_exportable=True)",
    ],
)
def test_what_a_pool_keeps_counts_against_the_limit_and_gives_way(machine, pool):
    client = machine.start("a", "--limit=100m")
    client(f"(pool := keep_in_pool({pool}))")
    assert client("from_pool(pool, 102 * MIB)") == OUT_OF_MEMORY
    client("call('cuMemFreeAsync', from_pool(pool, 96 * MIB), 0), synchronize()")
    assert client("memory_info()[0]") == 4 * MIB
    assert client("read(allocate(96 * MIB), MIB), pool_mib(pool)[0]") == ([1], 0)
    assert mib(machine, "resident") == [96]


def test_what_graphs_allocate_counts_against_the_limit_and_gives_way(machine):
    client = machine.start("a", "--limit=100m")
    client("(stream := get('cuStreamCreate', 1))")
    launch = "call('cuGraphLaunch', graph_that_allocates({} * MIB, stream), stream)"
    assert client(launch.format(120)) == OUT_OF_MEMORY
    assert client(f"{launch.format(60)} or synchronize() or memory_info()[0]") == 36 * MIB
    assert client("read(allocate(96 * MIB), MIB)") == [1]
    assert mib(machine, "resident") == [96]


@pytest.mark.stand_in
def test_a_graph_that_allocates_gets_room_from_an_idle_program():
    with Machine(mib=256) as machine:
        machine.start("idle", "--minimum-stay=0")(
            "[get('cuMemAlloc_v2', 20 * MIB) for _ in range(12)]"
        )
        wait_until(lambda: mib(machine, "resident", program="idle") == [240])
        client = machine.start("a")
        client("(graph := graph_that_allocates(96 * MIB, stream := get('cuStreamCreate', 1)))")
        assert client("status('cuGraphLaunch', graph, stream), synchronize()") == (0, None)
        assert 80 <= mib(machine, "paused", program="idle")[0] < 240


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
        assert mib(machine, "unpausable", "paused") == [384, 0]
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
        assert mib(machine, "unpausable", "paused") == [4, 8]
        assert client("fill(map_anywhere(team, size), size, 9) and read(pooled, size)") == [9]


def test_a_pool_reuses_what_a_stream_has_freed_that_is_never_idle(machine):
    client = machine.start("a")
    client.define("""
        pool, blockages = keep_in_pool(create_pool()), []
        producer, consumer = get('cuStreamCreate', 1), get('cuStreamCreate', 1)
        passed = get('cuEventCreate', 2)
        for _ in range(12):
            address = from_pool(pool, 32 * MIB, producer)
            call('cuEventRecord', passed, consumer)
            blockages.append(Blockage(consumer))
            call('cuMemFreeAsync', address, consumer)
            for earlier in blockages[:-1]:
                earlier.ended.set()
            call('cuEventSynchronize', passed)
        """)
    assert client("pool_mib(pool)[1]") <= 3 * 32
    assert client("blockages[-1].end()") is True


@pytest.mark.stand_in
def test_a_released_handle_of_memory_that_stays_is_refused_while_that_is_mapped(machine):
    client = machine.start("a")
    client("(handle := get('cuMemCreate', 2 * MIB, (c_int * 8)(1, 0, 1, 0, 0, 0, 1), 0))")
    client("fill(address := map_anywhere(handle, 2 * MIB), MIB, 3), call('cuMemRelease', handle)")
    assert client("status('cuMemRelease', handle)") == INVALID_VALUE
    assert client("read(address, MIB)") == [3]
    assert client("get('cuMemRetainAllocationHandle', address) == handle")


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


@pytest.mark.stand_in
def test_an_ordered_free_makes_room_on_a_full_device():
    with Machine(mib=64) as machine:
        client = machine.start("a")
        client("call('cuMemFreeAsync', allocate(64 * MIB), 0)")
        assert client("status('cuCtxSynchronize'), read(allocate(64 * MIB), MIB)") == (0, [1])


def test_a_first_handle_can_be_made_in_a_global_capture(machine):
    client = machine.start("a")
    client("call('cuStreamBeginCapture_v2', stream := get('cuStreamCreate', 1), 0)")
    client("map_anywhere(create(2 * MIB), 2 * MIB)")
    assert client("status('cuStreamEndCapture', stream, byref(c_void_p()))") == 0


@pytest.mark.stand_in
def test_a_thread_captures_on_its_own_streams_of_two_devices():
    with Machine(VMM_CUDA_STAND_IN_DEVICES="2") as machine:
        client = machine.start("a")
        client("[use(n) and call('cuStreamBeginCapture_v2', own := 2, 2) for n in (0, 1)]")
        end = "status('cuStreamEndCapture', own, byref(c_void_p()))"
        assert client(end) == 0
        assert client("use(0) and status('cuMemAllocAsync', byref(c_uint64()), MIB, own)") == 0
        assert client(end) == 0


def test_ordered_frees_of_plain_memory_end_in_a_program_that_only_polls(machine):
    client = machine.start("a")
    client.define("""
        for _ in range(5):
            call('cuMemFreeAsync', allocate(4 * MIB), 0)
            while status('cuStreamQuery', 0):
                pass
        """)
    assert mib(machine, "resident") == [4]


@pytest.mark.parametrize("function", ["allocate", "allocate_async", "allocate_mapped"])
def test_device_memory_is_not_taken_for_host_memory_during_a_sleep(machine, function):
    client = machine.start("a")
    address = client(f"{function}(2 * MIB)")
    machine.do("sleep", "a")
    assert client(f"status('cuMemHostUnregister', {address})") == INVALID_VALUE
    assert machine.state("a") == "asleep"
