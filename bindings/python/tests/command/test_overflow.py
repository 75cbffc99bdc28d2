"""`vmm run --overflow`. Most tests use a limit in place of a full GPU, so any GPU will do."""

import json
import os
import sys
import time

import pytest
from differential.runs import Sleeper
from programs import COMMAND, INVALID_VALUE, MIB, OUT_OF_MEMORY, Machine, needs_command, wait_until

pytestmark = [pytest.mark.gpu, needs_command]

# A whole number of the chunks that move, on any GPU.
UNIT = (8 if "VMM_CUDA_STAND_IN" in os.environ else 32) * MIB
LIMIT_AND_OVERFLOW = (f"--limit={8 * UNIT}", f"--overflow={8 * UNIT}")
ALLOCATORS = ["allocate", "allocate_pitched", "allocate_async", "allocate_mapped"]
SEVERAL_LOOKS = 0.6  # Seconds. For a test that nothing moves, which a slow machine can only pass.

# It asks the real driver, which sees through the shim. It is None while the memory moves.
PLACE = """
import ctypes, os
def place(address):
    real, kind = ctypes.CDLL(os.environ["VMM_RUN_DRIVER"]), ctypes.c_uint()
    real.cuPointerGetAttribute(ctypes.byref(kind), 2, ctypes.c_uint64(address))
    return {1: "host", 2: "device"}.get(kind.value)
"""
HELPERS = f"""{PLACE}
UNIT = {UNIT}
def write(address, value, size=UNIT):
    fill(address, size, value)
    synchronize()
def values(address, count):
    return [value for index in range(count) for value in read(address + index * UNIT, UNIT)]
"""


def start(machine, *options, name="a"):
    client = machine.start(name, *(options or LIMIT_AND_OVERFLOW))
    client.define(HELPERS)
    return client


def start_with_cache(machine, *options, allocator="allocate"):
    """Its `cache` has been cleared. The last 4 of its 12 units, up to `last`, are offloaded."""
    client = start(machine, *LIMIT_AND_OVERFLOW, *options)
    client(f"(cache := {allocator}(12 * UNIT, 0)), (last := cache + 11 * UNIT), synchronize()")
    assert units(machine, "resident", "offloaded") == [8, 4]
    assert client("place(cache), place(last)") == ("device", "host")
    return client


def units(machine, *figures):
    return [mib * MIB / UNIT for mib in machine.mib(*figures)]


def wait_for_device(client, address, size="UNIT"):
    pages = f"range({address}, {address} + {size}, 2 * MIB)"
    wait_until(lambda: client(f"{{place(page) for page in {pages}}}") == {"device"})
    client("get('cuEventCreate', 0)")  # It returns once the gate is open again.


def test_the_driver_and_nvml_show_that_much_more_memory(machine):
    def figures(client):
        (free, total), by_nvml = client("memory_info(), nvml_memory_info()")
        assert (by_nvml, client("get('cuDeviceTotalMem_v2', 0)")) == (
            [total, free, total - free],
            total,
        )
        return [free / UNIT, total / UNIT]

    client = start(machine)
    assert figures(client) == [16, 16]
    address = client("allocate(12 * UNIT, 0)")
    assert figures(client) == [4, 16]
    assert client("allocate(5 * UNIT)") == OUT_OF_MEMORY
    assert units(machine, "resident", "offloaded") == [8, 4]
    client("allocate(4 * UNIT, 0)")
    assert figures(client) == [0, 16]
    client(f"call('cuMemFree_v2', {address})")
    assert figures(client) == [12, 16]

    totals = "memory_info()[1], nvml_memory_info()[0], get('cuDeviceTotalMem_v2', 0)"
    without = machine.start("b", "--overflow=none")(totals)
    larger = machine.start("c", f"--overflow={UNIT}")(totals)
    assert [total + UNIT for total in without] == list(larger)


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_what_is_written_changes_places_with_what_is_not(machine, allocator):
    client = start_with_cache(machine, allocator=allocator)
    client("write(cache + 7 * UNIT + 4096, 3, 1), write(last, 5)")
    wait_for_device(client, "last")
    assert client("place(cache + 7 * UNIT)") == "device"
    assert units(machine, "resident", "offloaded") == [8, 4]
    assert client("read(cache + 7 * UNIT + 4096, 1)") == [3]
    assert client("values(cache, 12)") == [0] * 11 + [5]


def test_a_work_buffer_comes_to_the_device_before_it_is_seen_written(machine):
    client = start_with_cache(machine)
    client("(work := allocate(2 * UNIT, 0)), (small := get('cuMemAlloc_v2', 2 * MIB))")
    wait_for_device(client, "work", "2 * UNIT")
    wait_for_device(client, "small", "2 * MIB")
    assert sum(machine.mib("resident", "offloaded")) == 14 * UNIT // MIB + 2


def test_more_data_than_fits_stays_right_and_comes_back_when_there_is_room(machine):
    client = start(machine)
    client("(other := allocate(6 * UNIT)), (cache := allocate(6 * UNIT, 2)), synchronize()")
    time.sleep(SEVERAL_LOOKS)
    assert units(machine, "resident", "offloaded") == [8, 4]
    assert client("values(other, 6), values(cache, 6)") == ([1] * 6, [2] * 6)
    client("call('cuMemFree_v2', other)")
    wait_for_device(client, "cache", "6 * UNIT")
    assert units(machine, "resident", "offloaded") == [6, 0]
    assert client("values(cache, 6)") == [2] * 6


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_offloaded_memory_has_the_attributes_of_device_memory(machine, allocator):
    client = start_with_cache(machine, allocator=allocator)
    client.define("""
        def answers(address, name):
            one, many = c_uint64(), c_uint64()
            pointers = (c_void_p * 1)(ctypes.addressof(many))
            first = status("cuPointerGetAttribute", byref(one), name, address)
            second = status("cuPointerGetAttributes", 1, (c_int * 1)(name), pointers, address)
            return first, one.value, second, many.value
    """)
    memory_type, host_pointer = 2, 4
    assert client(f"answers(last, {memory_type})") == (0, 2, 0, 2)
    assert client(f"answers(last, {host_pointer})") == (INVALID_VALUE, 0, 0, 0)
    for name in (1, *range(6, 18)):
        assert client(f"{name}, answers(last, {name})") == client(f"{name}, answers(cache, {name})")


def test_nothing_moves_during_a_capture_and_the_graph_replays_afterwards(machine):
    client = start_with_cache(machine)
    client.define("""
        stream, other, graph = get("cuStreamCreate", 1), get("cuStreamCreate", 1), c_void_p()
        call("cuStreamBeginCapture_v2", stream, 2)
        call("cuMemcpyAsync", cache, last, UNIT, stream)
        fill(last, UNIT, 5, other)
        call("cuStreamSynchronize", other)
    """)
    time.sleep(SEVERAL_LOOKS)
    assert client("place(last), status('cuStreamEndCapture', stream, byref(graph))") == ("host", 0)
    client("(executable := get('cuGraphInstantiateWithFlags', graph, 0))")
    wait_for_device(client, "last")
    client("call('cuGraphLaunch', executable, stream), synchronize()")
    assert client("values(cache, 2)") == [5, 0]


def test_nothing_moves_under_running_work(machine):
    client = start_with_cache(machine, allocator="allocate_mapped")
    client("(stream := get('cuStreamCreate', 1)), (other := get('cuStreamCreate', 1))")
    client("(blockage := Blockage(stream)) and fill(last, MIB, 6, stream)")
    client("fill(last, UNIT, 5, other), call('cuStreamSynchronize', other)")
    time.sleep(SEVERAL_LOOKS)
    assert client("place(last) == 'host' or blockage.has_timed_out")
    client("blockage.end()")
    wait_for_device(client, "last")
    assert client("read(last, MIB), read(last + MIB, MIB)") == ([6], [5])


def test_busy_threads_notice_nothing_of_moves_and_sleeps(machine):
    client = start_with_cache(machine)
    client("len(threads := workers())")
    for index in range(8, 12):
        client(f"write(cache + {index} * UNIT, {index})")
        wait_for_device(client, f"cache + {index} * UNIT")
        machine.do("sleep", "a")
    wait_until(lambda: client("min(thread.rounds for thread in threads)") > 3)
    assert client("[thread.finish() for thread in threads]") == ["passed"] * 3
    assert client("values(cache, 12)") == [0] * 8 + [8, 9, 10, 11]


@pytest.mark.parametrize("allocator", ["allocate", "allocate_mapped"])
@pytest.mark.parametrize("is_deep", [False, True], ids=["sleep", "deep"])
def test_a_sleep_leaves_it_on_the_host(machine, allocator, is_deep):
    client = start_with_cache(machine, allocator=allocator)
    client("write(cache, 7, 12 * UNIT)")
    if is_deep:
        assert "has offloaded memory" in machine.vmm("sleep", "--deep", "a").stderr
    else:
        machine.do("sleep", "a")
    assert machine.state("a") == "asleep"
    assert units(machine, "resident", "paused", "offloaded") == [0, 8, 4]
    assert client("values(cache, 12)") == [7] * 12
    assert units(machine, "resident", "paused", "offloaded") == [8, 0, 4]


def test_a_deep_sleep_works_once_all_has_come_back_to_the_device(machine):
    client = start(machine)
    client("(first := allocate(8 * UNIT, 0)), (second := allocate(4 * UNIT, 3)), synchronize()")
    machine.do("sleep", "a")
    client("call('cuMemFree_v2', first), write(second, 3)")
    wait_until(lambda: client("values(second, 1)") and units(machine, "offloaded") == [0])
    machine.do("sleep", "--deep", "a")
    assert client("values(second, 4)") == [3] * 4


def test_it_can_be_freed_in_a_sleep(machine):
    client = start_with_cache(machine)
    machine.do("sleep", "a")
    client("call('cuMemFree_v2', cache)")
    assert (machine.state("a"), machine.mib("paused", "offloaded")) == ("asleep", [0, 0])


def test_a_handle_outlives_the_context_with_its_offloaded_part(machine):
    client = start_with_cache(machine, allocator="allocate_mapped")
    client("write(cache, 7, 12 * UNIT), call('cuDevicePrimaryCtxReset_v2', 0), use()")
    assert client("values(cache, 12)") == [7] * 12
    client("call('cuMemUnmap', cache, 12 * UNIT)")
    assert machine.mib("resident", "offloaded") == [0, 0]


def test_an_offloaded_handle_that_has_outlived_the_context_rules_out_a_deep_sleep(machine):
    client = start_with_cache(machine, allocator="allocate_mapped")
    client("write(cache, 7, 12 * UNIT), call('cuDevicePrimaryCtxReset_v2', 0)")
    assert "has offloaded memory" in machine.vmm("sleep", "--deep", "a").stderr
    assert client("use() and values(cache, 12)") == [7] * 12


def test_memory_that_cannot_be_offloaded_displaces_unwritten_memory(machine):
    client = start_with_cache(machine)
    client("write(cache + 7 * UNIT, 3)")
    assert client("get('cuMemAllocManaged', 5 * UNIT, 1)") == OUT_OF_MEMORY
    assert units(machine, "offloaded") == [4]
    assert client("read(fill(get('cuMemAllocManaged', 2 * UNIT, 1), UNIT, 2), UNIT)") == [2]
    assert units(machine, "unpausable", "offloaded") == [2, 6]
    assert client("place(cache + 7 * UNIT), values(cache + 7 * UNIT, 1)") == ("device", [3])


DISPLACE = """
from concurrent.futures import ThreadPoolExecutor
def displace(threads):
    \"""Fills the limit, and returns how many allocations then fail that must displace memory.\"""
    def allocate_managed(_):
        use()
        return status("cuMemAllocManaged", byref(data := c_void_p()), UNIT // 2, 1) or data
    cache = allocate(8 * UNIT, 0)
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(allocate_managed, range(12)))
    buffers = [each.value for each in results if isinstance(each, c_void_p)]
    for address in [cache, *buffers]:
        call("cuMemFree_v2", address)
    return len(results) - len(buffers)
"""


def test_an_allocation_displaces_memory_even_if_a_sleep_begins_just_then(machine):
    client = start(machine)
    client.define(DISPLACE)
    with Sleeper(COMMAND, "a", machine.environment) as sleeper:
        while sleeper.sleeps < 60:
            assert client("displace(1)") == 0


def test_an_allocation_finds_the_room_that_another_threads_move_is_making(machine):
    client = start(machine)
    client.define(DISPLACE)
    assert client("sum(displace(4) for _ in range(20))") == 0


def test_an_ipc_handle_brings_the_memory_to_the_device_first(machine):
    owner = start(machine)
    owner("(cache := allocate(8 * UNIT)), (shared := allocate(2 * UNIT, 2)), synchronize()")
    assert owner("place(shared)") == "host"
    handle = owner("get_ipc_handle(shared)")
    assert owner("place(shared), values(cache, 8)") == ("device", [1] * 8)
    assert units(machine, "unpausable", "offloaded") == [2, 2]
    importer = start(machine, "--limit=none", name="b")
    assert importer(f"values(shared := open_ipc_handle({handle}), 2)") == [2, 2]
    importer("write(shared, 9)")
    assert owner("values(shared, 2)") == [9, 2]


def test_an_exported_handle_is_device_memory(machine):
    client = start(machine)
    client("allocate(8 * UNIT), (handle := create(UNIT, is_exportable=True))")
    client("write(shared := map_anywhere(handle, UNIT), 4)")
    assert client("place(shared)") == "host"
    client("(descriptor := get('cuMemExportToShareableHandle', handle, 1, 0))")
    client("(again := map_anywhere(get('cuMemImportFromShareableHandle', descriptor, 1), UNIT))")
    assert client("place(shared), place(again), values(again, 1)") == ("device", "device", [4])


def test_sharing_more_than_fits_fails_and_loses_nothing(machine):
    client = start_with_cache(machine)
    client("write(cache, 7, 12 * UNIT)")
    assert client("get_ipc_handle(cache)") == OUT_OF_MEMORY
    assert client("values(cache, 12)") == [7] * 12


def test_the_processes_of_a_program_share_the_overflow(machine):
    client = start_with_cache(machine)
    client(f"(child := start_child('allocate({3 * UNIT}, 0)')).pid")
    assert client("memory_info()[0], status('cuMemAlloc_v2', byref(c_uint64()), 2 * UNIT)") == (
        UNIT,
        2,
    )
    client("child.kill(), child.wait()")
    wait_until(lambda: client("memory_info()[0]") == 4 * UNIT)


def test_under_a_lowered_limit_a_chunk_comes_back_only_if_enough_can_go(machine, new_errors):
    client = start_with_cache(machine)
    machine.do("set", "a", f"--limit={2 * UNIT}")
    client("write(last, 5)")
    time.sleep(SEVERAL_LOOKS)
    assert units(machine, "resident", "offloaded") == [8, 4]
    assert client("get('cuMemAllocManaged', UNIT, 1)") == OUT_OF_MEMORY
    assert units(machine, "resident", "offloaded") == [8, 4]
    machine.do("set", "a", f"--limit={6 * UNIT}")
    wait_for_device(client, "last")
    assert units(machine, "resident", "offloaded") == [6, 6]
    assert (client("values(cache, 12)"), new_errors()) == ([0] * 11 + [5], "")


def test_it_counts_against_the_host_cap(machine, tmp_path):
    cap = f"--max-host={8 * UNIT}"
    client = start_with_cache(machine, cap, f"--spill={tmp_path}")
    written = client("scramble(cache, 12 * UNIT)")
    machine.do("sleep", "a")
    host, disk, offloaded = units(machine, "host", "disk", "offloaded")
    assert host + offloaded <= 8
    assert disk >= 4
    assert client("checksum(cache, 12 * UNIT)") == written


@pytest.mark.parametrize("allocator", ["allocate", "allocate_mapped"])
def test_backups_that_were_kept_after_a_wake_give_way_to_it(machine, allocator):
    client = start_with_cache(machine, f"--max-host={13 * UNIT}")
    written = client("scramble(cache, 12 * UNIT)")
    machine.do("sleep", "a")
    assert client("checksum(cache, 12 * UNIT)") == written
    assert units(machine, "host")[0] >= 8
    assert client(f"values({allocator}(4 * UNIT, 2), 4)") == [2] * 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--overflow=2g", "--max-host=1g"], "counts against --max-host"),
        (["--overflow=1000t"], "of host memory"),
        (["--overflow=much"], "--overflow: "),
    ],
)
def test_an_overflow_that_cannot_be_had_is_refused(machine, options, cause):
    result = machine.vmm("run", *options, "true")
    assert (result.returncode, cause in result.stderr) == (2, True)


def test_the_list_the_metrics_and_the_log_show_it(machine, tmp_path):
    def events(kind):
        lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
        return [event for event in lines if event["event"] == kind]

    def metric(name):
        (line,) = (line for line in machine.do("metrics").splitlines() if line.startswith(name))
        return int(line.split()[-1])

    client = start_with_cache(machine, f"--log={tmp_path / 'log'}")
    wait_until(lambda: [each["offloaded_bytes"] for each in events("overflow")] == [4 * UNIT])
    row = machine.row("a")
    assert (row["overflow_bytes"], row["gpus"][0]["offloaded_bytes"]) == (8 * UNIT, 4 * UNIT)
    headings, cells = machine.do("ps").splitlines()
    assert cells[: headings.index("OFFLOADED") + len("OFFLOADED")].endswith(
        f" {4 * UNIT // MIB} MiB"
    )

    client("write(last, 1)")
    wait_until(lambda: sum(each["to_device_bytes"] for each in events("move")) == UNIT)
    assert sum(each["to_host_bytes"] for each in events("move")) == UNIT
    assert {(each["reason"], each["gpu"]) for each in events("move")} == {
        ("use", row["gpus"][0]["uuid"])
    }
    names = ("vmm_offloaded_bytes", "vmm_overflow_bytes", "vmm_moved_bytes_total")
    assert list(map(metric, names)) == [4 * UNIT, 8 * UNIT, 2 * UNIT]


@pytest.mark.stand_in
def test_a_full_device_keeps_room_for_the_driver():
    with Machine(128) as machine:
        client = start(machine, "--overflow=64m")
        client("(cache := get('cuMemAlloc_v2', 160 * MIB))")
        assert machine.mib("resident", "offloaded") == [124, 36]
        client("get('cuMemAllocManaged', 16 * MIB, 1)")
        wait_until(lambda: machine.mib("resident", "offloaded") == [124, 52])
        client("write(cache + 152 * MIB, 5)")
        wait_for_device(client, "cache + 152 * MIB")
        assert machine.mib("resident", "offloaded") == [124, 52]


@pytest.mark.stand_in
def test_other_programs_give_their_memory_before_any_is_offloaded():
    with Machine(64) as machine:
        other = machine.start("other")
        address = other("allocate(32 * MIB, 3)")
        client = start(machine, "--overflow=32m")
        client("(first := allocate(40 * MIB, 4))")
        assert machine.mib("resident", "offloaded") == [40, 0]
        client("(second := allocate(32 * MIB, 5)), synchronize()")
        assert machine.mib("resident", "offloaded") == [60, 12]
        assert other(f"read({address}, 32 * MIB)") == [3]
        assert (machine.state("a"), machine.mib("offloaded")) == ("asleep", [12])
        assert client("read(first, 40 * MIB), read(second, 32 * MIB)") == ([4], [5])


@pytest.mark.stand_in
def test_a_peer_keeps_its_access_when_memory_moves():
    with Machine(VMM_CUDA_STAND_IN_DEVICES="2") as machine:
        client = start_with_cache(machine)
        client("(first := use(0)), use(1), call('cuCtxEnablePeerAccess', first, 0), write(last, 5)")
        wait_for_device(client, "last")
        client.define("""
            def peer_rights(address):
                real, flags = ctypes.CDLL(os.environ["VMM_RUN_DRIVER"]), c_uint64()
                real.cuMemGetAccess(byref(flags), (c_int * 2)(1, 1), c_uint64(address))
                return flags.value
        """)
        assert client("{peer_rights(cache + index * UNIT) for index in range(12)}") == {3}


TORCH_PROGRAM = f"""{PLACE}
import sys, torch
data = torch.arange({UNIT} // 8)
# A copy, since the stand-in runs no kernels.
cache = torch.zeros(12, len(data), dtype=data.dtype).cuda()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    cache[0].copy_(cache[-1])
for line in sys.stdin:
    print(repr(eval(line)), flush=True)
"""


@pytest.mark.parametrize(
    "allocator",
    [
        "",
        "expandable_segments:True",
        pytest.param("backend:cudaMallocAsync", marks=pytest.mark.kernels),
    ],
)
def test_pytorch_has_a_tensor_that_is_larger_than_its_device_memory(allocator):
    pytest.importorskip("torch")
    with Machine(PYTORCH_ALLOC_CONF=allocator, PYTORCH_CUDA_ALLOC_CONF=allocator) as machine:
        client = machine.spawn(
            COMMAND, "run", *LIMIT_AND_OVERFLOW, sys.executable, "-c", TORCH_PROGRAM
        )
        assert client("torch.cuda.get_device_properties(0).total_memory") == 16 * UNIT
        assert client("place(cache[-1].data_ptr())") == "host"
        client("cache[-1].copy_(data).is_cuda, torch.cuda.synchronize()")
        wait_until(lambda: client("place(cache[-1].data_ptr())") == "device")
        assert client("graph.replay(), torch.equal(cache[0].cpu(), data)") == (None, True)
