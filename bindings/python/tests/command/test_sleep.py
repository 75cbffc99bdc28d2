"""One program sleeps and wakes."""

import os
import random
import signal
import time

import pytest
from programs import COMMAND, MIB, OUT_OF_MEMORY, Machine, needs_command, wait_until

pytestmark = [pytest.mark.gpu, needs_command]

KINDS = ("allocate", "allocate_pitched", "allocate_async", "allocate_mapped")


def figures(row, *names):
    return [row[f"{name}_bytes"] // MIB for name in names]


@pytest.mark.parametrize("flags", [(), ("--lookup",)])
def test_every_kind_of_memory_goes_and_comes_back(flags):
    name = 'my "chat" \\ ../é'
    with Machine() as machine:
        client = machine.start(name, flags=flags)
        buffers = [client(f"{kind}(8 * MIB, {value})") for value, kind in enumerate(KINDS)]
        client("get('cuMemAllocManaged', 4 * MIB, 1)")
        expected = client("scramble(scrambled := allocate(2 * MIB), 2 * MIB)")
        free = client("memory_info()[0]")
        for _ in range(2):
            machine.do("sleep", name)
            row = machine.row(name)
            assert (row["state"], row["pid"]) == ("asleep", client.pid)
            assert figures(row, "resident", "unpausable", "paused") == [4, 4, 34]
            assert row["host_bytes"] >= 2 * MIB
            if "VMM_CUDA_STAND_IN" in os.environ:
                assert client("memory_info()[0]") == free
                assert machine.start("other")("memory_info()[0]") == 4092 * MIB
            assert [client(f"read({a}, 8 * MIB)") for a in buffers] == [[0], [1], [2], [3]]
            assert client("checksum(scrambled, 2 * MIB)") == expected
            assert figures(machine.row(name), "resident", "paused") == [38, 0]
        assert name in machine.do("ps")


def test_small_allocations_beyond_the_first_few_sleep_too():
    with Machine() as machine:
        client = machine.start("a")
        client("len(buffers := [allocate(MIB, value) for value in range(40)])")
        machine.do("sleep", str(client.pid))
        assert figures(machine.row("a"), "resident", "paused") == [16, 24]
        assert client("[read(a, MIB)[0] for a in buffers]") == list(range(40))


def test_a_handle_of_several_chunks_that_is_mapped_twice():
    with Machine() as machine:
        client = machine.start("a")
        client("(handle := create(size := 260 * MIB))")
        first, second = client("[map_anywhere(handle, size) for _ in range(2)]")
        assert client(f"address_range({first} + size - 1)") == (first, 260 * MIB)
        client(f"fill({first} + size - MIB, MIB, 5)")
        machine.do("sleep", "a")
        assert client(f"read({second} + size - MIB, MIB)") == [5]
        client(f"call('cuMemUnmap', {first}, size), call('cuMemRelease', handle)")
        machine.do("sleep", "a")
        client(f"call('cuMemUnmap', {second}, size)")
        assert figures(machine.row("a"), "resident", "paused") == [0, 0]


def test_mappings_are_made_and_woken_by_threads_that_have_no_context():
    with Machine() as machine:
        client = machine.start("a")
        client("call('cuCtxSetCurrent', None)")
        address = client("map_anywhere(create(4 * MIB), 4 * MIB)")
        assert client("get('cuCtxGetCurrent')") == 0
        client(f"use(), fill({address}, 4 * MIB, 7)")
        machine.do("sleep", "a")
        machine.do("wake", "a")
        assert machine.state("a") == "awake"
        assert client(f"read({address}, 4 * MIB)") == [7]


def test_queries_and_frees_leave_an_idle_program_asleep_and_it_ends_so():
    with Machine() as machine:
        client = machine.start("a", "--idle=50ms")
        first, second = client("allocate(4 * MIB), allocate(4 * MIB, 2)")
        polling = "call('cuStreamQuery', 0), memory_info(), get('cuCtxGetDevice')"
        wait_until(lambda: client(polling) and machine.row("a")["paused_bytes"] == 8 * MIB)
        client(f"{polling}, call('cuCtxSynchronize'), call('cuMemFree_v2', {first})")
        assert (machine.state("a"), machine.row("a")["paused_bytes"]) == ("asleep", 4 * MIB)
        assert client(f"read({second}, 4 * MIB)") == [2]
        wait_until(lambda: machine.state("a") == "asleep")
        client.stdin.close()
        assert client.wait() == 0
        assert machine.rows() == []


@pytest.mark.stand_in
def test_a_call_that_the_shim_does_not_know_wakes_the_program():
    with Machine() as machine:
        client = machine.start("a")
        address = client("allocate(4 * MIB)")
        machine.do("sleep", "a")
        kernel = f"(c_uint64 * 12)({address}, MIB)"
        assert client(f"call('cuda_stand_in_launch', {kernel}, 0), read({address}, 1)")[1] == [1]


def test_a_sleep_waits_for_a_capture_to_end_and_the_graph_replays():
    with Machine() as machine:
        client = machine.start("a", "--idle=0")
        address, stream = client("allocate(4 * MIB), get('cuStreamCreate', 1)")
        client(f"call('cuStreamBeginCapture_v2', {stream}, 0)")
        sleep = machine.spawn(COMMAND, "sleep", "a")
        time.sleep(0.3)
        client(f"fill({address}, 4 * MIB, 9, {stream}), call('cuMemRelease', create(2 * MIB))")
        assert (sleep.poll(), machine.state("a")) == (None, "awake")
        client(f"call('cuStreamEndCapture', {stream}, byref(graph := c_void_p()))")
        assert sleep.wait() == 0
        assert machine.row("a")["paused_bytes"] == 4 * MIB
        instantiate = "cuGraphInstantiateWithFlags"
        client(f"call('cuGraphLaunch', get('{instantiate}', graph, 0), {stream})")
        client(f"call('cuStreamSynchronize', {stream})")
        assert client(f"read({address}, 4 * MIB)") == [9]


def test_a_free_during_a_relaxed_capture_leaves_the_capture_whole():
    with Machine() as machine:
        client = machine.start("a")
        address, stream = client("allocate(4 * MIB), get('cuStreamCreate', 1)")
        client(f"call('cuCtxSynchronize'), call('cuStreamBeginCapture_v2', {stream}, 2)")
        assert client(f"call('cuMemFree_v2', {address})") is None
        assert client(f"call('cuMemFree_v2', {address})") == "error 1"
        assert client(f"call('cuStreamEndCapture', {stream}, byref(c_void_p()))") is None
        machine.do("sleep", "a")
        assert figures(machine.row("a"), "resident", "paused") == [0, 0]


def test_an_exit_handler_can_call_the_real_driver_after_a_deep_sleep():
    with Machine() as machine:
        client = machine.start("a")
        client("allocate(4 * MIB)")
        handler = "ctypes.CDLL(os.environ['VMM_RUN_DRIVER']).cuCtxSynchronize"
        assert client(f"ctypes.CDLL(None).__cxa_atexit({handler}, None, None)") == 0
        machine.do("sleep", "--deep", "a")
        client.stdin.close()
        assert client.wait() == 0


def test_busy_threads_notice_nothing_of_100_sleeps():
    with Machine() as machine:
        client, moments = machine.start("a"), random.Random(1)
        client("len(threads := workers())")
        for number in range(100):
            time.sleep(moments.uniform(0, 0.01))
            machine.do("sleep", *(["--deep"] if number % 25 == 24 else []), "a")
        wait_until(lambda: client("min(thread.rounds for thread in threads)") > 3)
        assert client("[thread.finish() for thread in threads]") == ["passed"] * 3


def test_a_deep_sleep_ends_by_a_wake_a_query_or_the_exit():
    with Machine() as machine:
        client = machine.start("a")
        address = client("allocate(4 * MIB)")
        for end, state in (
            (lambda: machine.do("wake", "a"), "awake"),
            (lambda: client("memory_info()"), "asleep"),
        ):
            machine.do("sleep", "--deep", "a")
            assert machine.state("a") == "deep"
            end()
            assert machine.state("a") == state
        assert client(f"read({address}, 4 * MIB)") == [1]
        machine.do("sleep", "--deep", "a")
        client.stdin.close()
        assert client.wait() == 0


@pytest.mark.stand_in
def test_the_sleep_stands_where_the_driver_cannot_checkpoint():
    with Machine(VMM_CUDA_STAND_IN_CHECKPOINTS="0") as machine:
        client = machine.start("a")
        address = client("allocate(4 * MIB)")
        assert "keeps its context" in machine.vmm("sleep", "--deep", "a").stderr
        assert machine.state("a") == "asleep"
        assert client(f"read({address}, 4 * MIB)") == [1]


def test_a_program_that_has_imported_memory_keeps_its_context():
    with Machine() as machine:
        client = machine.start("a")
        client("(handle := create(2 * MIB, is_exportable=True))")
        client("(descriptor := get('cuMemExportToShareableHandle', handle, 1, 0))")
        client("(imported := get('cuMemImportFromShareableHandle', descriptor, 1))")
        address = client("fill(map_anywhere(imported, 2 * MIB), 2 * MIB, 5)")
        assert "has imported memory" in machine.vmm("sleep", "--deep", "a").stderr
        assert client(f"read({address}, 2 * MIB)") == [5]


@pytest.mark.parametrize("flags", [[], ["--lookup"]])
def test_the_calls_that_bypass_the_shim_do_not_end_a_deep_sleep(flags):
    with Machine() as machine:
        client = machine.start("a", flags=flags)
        address = client("allocate(2 * MIB, 5)")
        questions = (
            "call('cuCtxSetCurrent', get('cuCtxGetCurrent')), get('cuCtxGetDevice'),"
            "call('cuStreamIsCapturing', 0, byref(capture := c_int(9))) or capture.value,"
            "call('cuDevicePrimaryCtxGetState', 0, byref(c_int()), byref(on := c_int())), on.value"
        )
        awake = client(questions)
        machine.do("sleep", "--deep", "a")
        assert (client(questions), machine.state("a")) == (awake, "deep")
        assert client(f"read({address}, 2 * MIB)") == [5]


ON_HOST = """
    def from_handle(size):
        return map_anywhere(get("cuMemCreate", size, (c_int * 8)(1, 0, 3, 0), 0), size)

    def from_pool(size):
        pool = get("cuMemPoolCreate", (c_int * 22)(1, 0, 3, 0))
        call("cuMemPoolSetAccess", pool, (c_int * 3)(1, 0, 3), 1)
        return get("cuMemAllocFromPoolAsync", size, pool, 0)
"""


@pytest.mark.parametrize("allocate", ["from_handle", "from_pool"])
def test_a_program_with_host_memory_that_cannot_be_restored_keeps_its_context(allocate):
    with Machine() as machine:
        client = machine.start("a")
        client.define(ON_HOST)
        address = client(f"fill({allocate}(2 * MIB), 2 * MIB, 5)")
        assert "a handle or a pool of host memory" in machine.vmm("sleep", "--deep", "a").stderr
        assert client(f"read({address}, 2 * MIB)") == [5]


def test_backups_beyond_the_host_cap_fail_the_sleep_or_go_to_disk(tmp_path):
    with Machine() as machine:
        capped = machine.start("capped", "--max-host=0")
        spills = machine.start("spills", "--max-host=0", f"--spill={tmp_path}")
        scramble = "scramble(address := allocate_mapped(8 * MIB), 8 * MIB)"
        expected = [client(scramble) for client in (capped, spills)]
        assert "host" in machine.vmm("sleep", "capped").stderr
        machine.do("sleep", "spills")
        assert machine.state("capped") == "awake"
        assert machine.row("spills")["disk_bytes"] > machine.row("spills")["host_bytes"] == 0
        assert [client("checksum(address, 8 * MIB)") for client in (capped, spills)] == expected


def test_ipc_works_and_what_is_shared_stays_resident():
    with Machine() as machine:
        owner, reader = machine.start("owner"), machine.start("reader", flags=["--lookup"])
        large, small, _ = owner("allocate(5 * MIB, 3), allocate(1024, 4), allocate(8 * MIB)")
        handles = owner(f"call('cuCtxSynchronize') or [*map(get_ipc_handle, ({large}, {small}))]")
        machine.do("sleep", "owner")
        assert figures(machine.row("owner"), "resident", "unpausable", "paused") == [6, 6, 8]
        opened = reader(f"[*map(open_ipc_handle, {handles})]")
        assert reader(f"read({opened[0]}, 5 * MIB), read({opened[1]}, 1024)") == ([3], [4])
        assert reader(f"address_range({opened[0]} + 9)") == (opened[0], 5 * MIB)
        assert machine.state("owner") == "asleep"
        reader(f"fill({opened[0]}, 5 * MIB, 7), call('cuIpcCloseMemHandle', {opened[0]})")
        assert owner(f"read({large}, 5 * MIB)") == [7]
        owner(f"call('cuMemFree_v2', {large})")
        assert reader(f"open_ipc_handle({handles[0]})") == "error 400"


@pytest.mark.kernels
def test_a_context_of_the_programs_own_keeps_its_memory_and_can_use_what_has_slept():
    with Machine() as machine:
        client = machine.start("a")
        paused = client("allocate(8 * MIB, 1)")
        own = client("get('cuCtxCreate_v2', 0, 0)")
        kept = client("allocate(4 * MIB, 2)")
        machine.do("sleep", "a")
        assert figures(machine.row("a"), "unpausable", "paused") == [4, 8]
        assert client(f"read({paused}, 8 * MIB), read({kept}, 4 * MIB)") == ([1], [2])
        client(f"call('cuCtxDestroy_v2', {own})")
        wait_until(lambda: figures(machine.row("a"), "unpausable") == [0])


def test_an_exported_handle_stays_resident():
    with Machine() as machine:
        client = machine.start("a")
        client("fill(address := map_anywhere(handle := create(4 * MIB, True), 4 * MIB), MIB, 6)")
        client("(fd := get('cuMemExportToShareableHandle', handle, 1, 0))")
        copy = client("map_anywhere(get('cuMemImportFromShareableHandle', fd, 1), 4 * MIB)")
        machine.do("sleep", "a")
        assert figures(machine.row("a"), "unpausable", "paused") == [4, 0]
        assert client(f"read({copy}, MIB), read(address, MIB)") == ([6], [6])


@pytest.mark.stand_in
def test_two_devices_with_peer_access_and_a_reset():
    with Machine(VMM_CUDA_STAND_IN_DEVICES="2") as machine:
        client = machine.start("a")
        context, first, _, second = client(
            "use(0), allocate(4 * MIB), use(1), allocate(2 * MIB, 2)"
        )
        assert client(f"call('cuCtxEnablePeerAccess', {context}, 0)") is None
        machine.do("sleep", "a")
        assert client(f"read({first}, MIB), read({second}, MIB)") == ([1], [2])
        client("call('cuDevicePrimaryCtxReset_v2', 1)")
        assert machine.row("a")["resident_bytes"] == 4 * MIB
        assert client("use(1) and read(allocate(2 * MIB, 3), MIB)") == [3]


def test_a_forked_child_does_not_keep_a_killed_program_listed():
    with Machine() as machine:
        client = machine.start("a")
        child = client("allocate(2 * MIB) and fork_and_linger()")
        try:
            client.kill()
            client.wait()
            wait_until(lambda: machine.rows() == [])
            left = {path.suffix for path in machine.registry.iterdir()}
            # The real driver keeps the parent's memory for the child, so it still counts.
            assert left <= (set() if "VMM_CUDA_STAND_IN" in os.environ else {".limit"})
        finally:
            os.kill(child, signal.SIGKILL)
        wait_until(lambda: machine.rows() == list(machine.registry.iterdir()) == [])


@pytest.mark.parametrize(
    "variables", [{}, {"CUDA_DEVICE_MEMORY_LIMIT": "1g", "CUDA_DEVICE_MEMORY_LIMIT_0": "64m"}]
)
def test_the_processes_of_a_program_share_its_limit(variables):
    with Machine(**variables) as machine:
        parent = machine.start("a", *([] if variables else ["--limit=64m"]))
        parent("(child := start_child('allocate(40 * MIB)')).pid")
        assert parent("memory_info(), get('cuDeviceTotalMem_v2', 0)") == (
            (24 * MIB, 64 * MIB),
            64 * MIB,
        )
        assert parent("nvml_memory_info()") == [64 * MIB, 24 * MIB, 40 * MIB]
        assert parent("call('cuMemGetInfo_v2', None, None)") is None

        machine.do("sleep", "a")
        assert [row["state"] for row in machine.rows()] == ["asleep"] * 2
        for kind in KINDS:
            assert parent(f"{kind}(26 * MIB)") == OUT_OF_MEMORY
        assert parent("get('cuMemAllocManaged', 26 * MIB, 1)") == OUT_OF_MEMORY
        assert parent("allocate(2**64 - 1)") == OUT_OF_MEMORY
        assert machine.start("other")("read(allocate(60 * MIB), 1)") == [1]
        parent("child.kill(), child.wait()")
        assert parent("read(allocate(64 * MIB), 1)") == [1]
