"""Pools, stream-ordered frees and the memory of graphs behave as the driver's do."""

import pytest
from programs import MIB, OUT_OF_MEMORY, Machine, needs_command, wait_until

pytestmark = [pytest.mark.gpu, needs_command]


def test_a_pool_counts_releases_and_trims(machine):
    client = machine.start("a")
    client("(pool := keep_in_pool(create_pool(), 70 * MIB))")
    client("(buffers := [from_pool(pool, 30 * MIB) for _ in range(5)])")
    assert client("pool_mib(pool)") == [160, 160, 150, 150]
    client("[call('cuMemFreeAsync', a, 0) for a in buffers], synchronize()")
    assert client("pool_mib(pool)") == [64, 160, 0, 150]
    assert machine.mib("resident") == [64]
    assert client("call('cuMemPoolTrimTo', pool, 1) or pool_mib(pool)[0]") == 32
    machine.do("sleep", "a")
    assert machine.mib("resident", "paused") == [0, 0]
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
    assert machine.mib("resident") == [2]
    assert client("blockage.end()") is True
    assert machine.mib("resident") == [0]


def test_a_destroyed_pool_lasts_until_its_last_free_which_does_not_wake(machine):
    client = machine.start("a")
    client("call('cuDeviceSetMemPool', 0, pool := keep_in_pool(create_pool()))")
    address = client("allocate_async(8 * MIB, 4)")
    assert client(f"attribute('pool', {address}) == pool")
    assert client(f"call('cuMemPoolDestroy', pool) or read({address}, 8 * MIB)") == [4]
    machine.do("sleep", "a")
    client(f"call('cuMemFreeAsync', {address}, 0), synchronize()")
    assert (machine.state("a"), machine.mib("resident", "paused")) == ("asleep", [0, 0])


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
    assert machine.mib("resident") == [96]


def test_what_graphs_allocate_counts_against_the_limit_and_gives_way(machine):
    client = machine.start("a", "--limit=100m")
    client("(stream := get('cuStreamCreate', 1))")
    launch = "call('cuGraphLaunch', graph_that_allocates({} * MIB, stream), stream)"
    assert client(launch.format(120)) == OUT_OF_MEMORY
    assert client(f"{launch.format(60)} or synchronize() or memory_info()[0]") == 36 * MIB
    assert client("read(allocate(96 * MIB), MIB)") == [1]
    assert machine.mib("resident") == [96]


@pytest.mark.stand_in
def test_a_graph_that_allocates_gets_room_from_an_idle_program():
    with Machine(mib=256) as machine:
        machine.start("idle", "--minimum-stay=0")(
            "[get('cuMemAlloc_v2', 20 * MIB) for _ in range(12)]"
        )
        wait_until(lambda: machine.mib("resident", program="idle") == [240])
        client = machine.start("a")
        client("(graph := graph_that_allocates(96 * MIB, stream := get('cuStreamCreate', 1)))")
        assert client("status('cuGraphLaunch', graph, stream), synchronize()") == (0, None)
        assert 80 <= machine.mib("paused", program="idle")[0] < 240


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
def test_an_ordered_free_makes_room_on_a_full_device():
    with Machine(mib=64) as machine:
        client = machine.start("a")
        client("call('cuMemFreeAsync', allocate(64 * MIB), 0)")
        assert client("status('cuCtxSynchronize'), read(allocate(64 * MIB), MIB)") == (0, [1])


def test_ordered_frees_of_plain_memory_end_in_a_program_that_only_polls(machine):
    client = machine.start("a")
    client.define("""
        for _ in range(5):
            call('cuMemFreeAsync', allocate(4 * MIB), 0)
            while status('cuStreamQuery', 0):
                pass
        """)
    assert machine.mib("resident") == [4]
