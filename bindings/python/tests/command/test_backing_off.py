"""A sleep that cannot finish lets the program go on, and says why."""

import time

import pytest
from programs import COMMAND, MIB, OUT_OF_MEMORY, Machine, needs_command, wait_until

pytestmark = [pytest.mark.gpu, needs_command]

WORK = "a kernel, a host function or other work on the GPU has not ended"

# The stream waits in a host function, as it would in a kernel, until the program lets it go on.
BLOCKING = """
    libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.sem_init(semaphore, 0, 0)
    blocked, other = get("cuStreamCreate", 1), get("cuStreamCreate", 1)
    address = allocate(40 * MIB, 3)
    call("cuCtxSynchronize")
    fill(address, 1, 3, other)  # The driver may load a kernel for it, which waits for the device.

    def block():
        call("cuLaunchHostFunc", blocked, libc.sem_wait, semaphore)

    def unblock():
        libc.sem_post(semaphore)
"""

with_old_drivers_too = pytest.mark.parametrize(
    "variables",
    [{}, pytest.param({"VMM_CUDA_STAND_IN_CONTEXT_EVENTS": "0"}, marks=pytest.mark.stand_in)],
    ids=["events", "no events"],
)


def start(machine, *options):
    client = machine.start("a", "--minimum-stay=0", *options)
    client.define(BLOCKING)
    return client


@with_old_drivers_too
def test_a_host_function_may_want_a_lock_that_a_thread_at_the_gate_holds(variables):
    with Machine(**variables) as machine:
        client = start(machine)
        client.define("""
            rounds = 0
            def schedule():
                global rounds
                use()
                while True:
                    block()
                    time.sleep(0.01)
                    fill(address, 1, 3, other)
                    unblock()
                    call("cuStreamSynchronize", blocked)
                    rounds += 1
            threading.Thread(target=schedule, daemon=True).start()
        """)
        for _ in range(3):
            machine.do("sleep", "a")
            before = client("rounds")
            wait_until(lambda before=before: client("rounds") > before + 1)


@with_old_drivers_too
def test_work_that_waits_for_the_program_is_named_and_a_later_capture_is_unharmed(variables):
    with Machine(**variables) as machine:
        client = start(machine, "--timeout=100ms")
        client("block()")
        for arguments in (["a"], ["--deep", "a"]):
            assert f"{WORK} in time" in machine.vmm("sleep", *arguments).stderr
        assert machine.state("a") == "awake"
        assert client("call('cuStreamBeginCapture_v2', other, 0)") is None
        assert "a graph capture has not ended in time" in machine.vmm("sleep", "a").stderr
        client("fill(address, MIB, 9, other), unblock(), time.sleep(0.05)")
        assert client("call('cuStreamEndCapture', other, byref(graph := c_void_p()))") is None
        machine.insist("sleep", "a")
        client("call('cuGraphLaunch', get('cuGraphInstantiateWithFlags', graph, 0), other)")
        client("call('cuCtxSynchronize')")
        assert client("read(address, 2 * MIB)") == [3, 9]


def test_work_that_waits_for_many_later_calls_gets_them_and_then_the_program_sleeps():
    with Machine() as machine:
        client = start(machine)
        client("block()")
        sleep = machine.spawn(COMMAND, "sleep", "a")
        client("len([(fill(address, 1, 3, other), time.sleep(0.002)) for _ in range(100)])")
        assert (sleep.poll(), machine.state("a")) == (None, "awake")
        client("unblock()")
        assert (sleep.wait(), machine.state("a")) == (0, "asleep")


def test_a_call_in_flight_is_named():
    with Machine() as machine:
        client = start(machine, "--timeout=100ms")
        client("block()")
        client("threading.Thread(target=lambda: (use(), call('cuCtxSynchronize'))).start()")
        wait_until(lambda: "a call of the driver has not" in machine.vmm("sleep", "a").stderr)
        client("fill(address, 1, 3, other), unblock()")
        machine.insist("sleep", "a")


@with_old_drivers_too
def test_the_program_can_reset_its_device_and_exit_after_a_sleep_has_backed_off(variables):
    with Machine(**variables) as machine:
        client = start(machine, "--timeout=100ms")
        client("block()")
        assert WORK in machine.vmm("sleep", "a").stderr
        assert client("unblock(), call('cuDevicePrimaryCtxReset_v2', 0)") == (None, None)
        client("use(), (address := allocate(4 * MIB, 5))")
        machine.insist("sleep", "a")
        assert client("read(address, 4 * MIB)") == [5]
        client("(blocked := get('cuStreamCreate', 1)), block()")
        assert WORK in machine.vmm("sleep", "a").stderr
        client.send("unblock(), libc.exit(7)")
        assert client.wait() == 7


def test_an_idle_sleep_says_why_once_and_happens_later(new_errors):
    with Machine() as machine:
        client = start(machine, "--idle=50ms", "--timeout=100ms")
        # On a busy GPU a slow call of its start can hold up the first sleep, for another reason.
        wait_until(lambda: machine.state("a") == "asleep")
        new_errors()
        client("block()")
        wait_until(lambda: f"a cannot sleep yet: {WORK}" in new_errors())
        time.sleep(0.5)
        client("unblock()")
        wait_until(lambda: machine.state("a") == "asleep")
    assert new_errors() == ""


@pytest.mark.stand_in
def test_the_asker_is_told_why_and_turns_to_another_program(new_errors):
    with Machine(100) as machine:
        start(machine)("block()")
        hasty = machine.start("hasty", "--timeout=0.3")

        def is_told_once():
            assert hasty("allocate(80 * MIB)") == OUT_OF_MEMORY
            return new_errors().count(f"a cannot give room yet: {WORK}") == 1

        wait_until(is_told_once)
        machine.start("idle", "--minimum-stay=0")("allocate(40 * MIB)")
        assert machine.start("asker")("read(allocate(24 * MIB), MIB)") == [1]
        assert (machine.state("a"), machine.row("idle")["paused_bytes"]) == ("awake", 40 * MIB)


def test_a_program_that_is_in_a_deep_sleep_of_its_own_is_left_alone():
    with Machine() as machine:
        client = start(machine, "--timeout=100ms")
        client.define(f"libvmm = ctypes.CDLL({str(COMMAND.parents[1] / 'libvmm.so')!r})")
        assert client("libvmm.vmm_deep_sleep_begin()") == 0
        assert "own deep sleep has not ended in time" in machine.vmm("sleep", "a").stderr
        assert client("libvmm.vmm_deep_sleep_end()") == 0
        machine.insist("sleep", "a")
        assert client("read(address, MIB)") == [3]
