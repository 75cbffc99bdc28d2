"""Programs that do not fit together. They need a device whose size the test can choose."""

import json
import random
import signal
import sys
import time
from pathlib import Path

import pytest
from programs import CLIENT, COMMAND, MIB, OUT_OF_MEMORY, Machine, needs_command, wait_until

pytestmark = [pytest.mark.stand_in, needs_command]

HOLD = "len(buffers := [allocate(20 * MIB, value) for value in range({})])"
CHECK = "all(read(a + 19 * MIB, MIB) == [value] for value, a in enumerate(buffers))"


def start(machine, name, count, *options):
    """A program that has `count` buffers of 20 MiB."""
    client = machine.start(name, "--minimum-stay=0", *options)
    assert client(HOLD.format(count)) == count
    return client


def start_deep_sleeper(machine, *options):
    """Its context takes 100 MiB."""
    client = start(machine, "sleeper", 2, *options)
    machine.do("sleep", "--deep", "sleeper")
    return client


def keep_busy(client):
    """A wait for a stream that does not go on is a call in flight."""
    client("call('cuda_stand_in_hold_stream', held := get('cuStreamCreate', 1))")
    client("threading.Thread(target=lambda: (use(), call('cuStreamSynchronize', held))).start()")


def train(client):
    """It counts its steps, each of which checks and rewrites the end of every buffer."""
    client.define("""
        steps, is_training = 0, True
        def step_on():
            global steps
            use()
            for address in buffers:
                fill(address + 19 * MIB, 4096, 0)
            while is_training:
                for address in buffers:
                    assert read(address + 19 * MIB, 4096) == [steps % 256]
                    fill(address + 19 * MIB, 4096, (steps + 1) % 256)
                steps += 1
                time.sleep(0.005)
        (trainer := threading.Thread(target=step_on, daemon=True)).start()
    """)
    return client


def events(log, kind):
    lines = log.read_text().splitlines() if log.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def test_an_idle_program_gives_only_the_shortfall_and_takes_it_back():
    with Machine(300) as machine:
        first, second = start(machine, "first", 10), start(machine, "second", 8)
        for client, other in ((second, "first"), (first, "second"), (second, "first")):
            assert client(CHECK)
            row = machine.row(other)
            assert row["state"] == "asleep"
            assert 60 * MIB <= row["paused_bytes"] <= (60 + 32 + 20) * MIB


def test_a_program_that_cannot_sleep_is_named_and_not_waited_for(capfd):
    with Machine(128) as machine:
        giver = machine.start("giver", "--max-host=0", "--minimum-stay=0")
        expected = giver("scramble(address := allocate(100 * MIB), 100 * MIB)")
        assert machine.start("asker")("allocate(60 * MIB)") == OUT_OF_MEMORY
        assert giver("checksum(address, 100 * MIB)") == expected
    assert capfd.readouterr().err.count("giver cannot give room") == 1


def test_a_call_in_which_the_driver_takes_memory_of_its_own_gets_room_too():
    with Machine(400) as machine:
        first, second = start(machine, "first", 19), start(machine, "second", 0)
        assert second("call('cuCtxSetLimit', 2, 150 * MIB)") is None
        assert machine.state("first") == "asleep"
        second.kill()
        assert first(CHECK)


def test_what_can_never_fit_fails_at_once_and_disturbs_nobody():
    with Machine(100) as machine:
        start(machine, "first", 2)
        assert machine.start("second")("allocate(102 * MIB)") == OUT_OF_MEMORY
        assert machine.state("first") == "awake"


def test_a_call_waits_for_one_that_is_in_flight_in_another_program_or_times_out():
    with Machine(100) as machine:
        busy = start(machine, "busy", 4)
        keep_busy(busy)
        assert machine.start("hasty", "--timeout=0.3")("allocate(40 * MIB)") == OUT_OF_MEMORY
        patient = machine.start("patient")
        patient.send("read(allocate(40 * MIB), MIB)")
        wait_until(lambda: machine.state("patient") == "waiting")
        assert machine.state("busy") == "awake"
        busy("function('cuda_stand_in_release_streams')()")
        assert patient.answer() == [1]
        assert busy(CHECK)


def test_a_higher_priority_takes_memory_from_a_busy_program():
    with Machine(100) as machine:
        busy = start(machine, "busy", 3)
        busy("len(threads := workers())")
        assert start(machine, "urgent", 4, "--priority=1")(CHECK)
        assert busy(f"[thread.finish() for thread in threads], {CHECK}") == (["passed"] * 3, True)


def test_a_minimum_stay_is_kept_even_for_a_higher_priority():
    with Machine(100) as machine:
        start(machine, "staying", 4, "--minimum-stay=1h")
        urgent = machine.start("urgent", "--priority=1", "--timeout=0.5")
        assert urgent("allocate(40 * MIB)") == OUT_OF_MEMORY
        assert machine.state("staying") == "awake"


def test_a_wake_that_times_out_loses_nothing():
    with Machine(100) as machine:
        sleeper = start(machine, "sleeper", 3, "--timeout=0.3")
        machine.do("sleep", "sleeper")
        other = start(machine, "other", 4, "--minimum-stay=1h")
        assert sleeper(CHECK) == OUT_OF_MEMORY
        assert "no room for 60 MiB" in machine.vmm("wake", "sleeper").stderr
        other.kill()
        other.wait()
        assert sleeper(CHECK)


def test_programs_that_all_grow_at_once_all_finish():
    with Machine(140) as machine:
        clients = [machine.start(f"p{i}", "--minimum-stay=50ms") for i in range(3)]
        for expression, expected in ((HOLD.format(5), 5), (CHECK, True), (CHECK, True)):
            for client in clients:
                client.send(expression)
            assert [client.answer() for client in clients] == [expected] * 3


def test_a_stopped_program_is_passed_over_and_gives_nothing_when_it_goes_on():
    with Machine(160) as machine:
        stopped, _ = start(machine, "stopped", 3), start(machine, "idle", 4)
        stopped.send_signal(signal.SIGSTOP)
        wait_until(lambda: machine.state("stopped") == "stopped")
        assert "it is stopped" in machine.vmm("sleep", "stopped").stderr
        assert start(machine, "new", 3)(CHECK)
        stopped.send_signal(signal.SIGCONT)
        time.sleep(0.1)
        assert machine.state("stopped") == "awake"


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_signal_at_any_moment_leaves_the_others_running(blow):
    """The one that is hit is asking, giving, sleeping or waking. It holds at most 40 MiB."""
    moments = random.Random(blow)
    with Machine(130) as machine:
        survivors = [start(machine, f"survivor {i}", 4) for i in range(2)]
        for _ in range(10):
            victim = machine.start("victim", "--minimum-stay=0", "--idle=0")
            victim.send(f"{HOLD.format(2)}, [({CHECK}, time.sleep(0.11)) for _ in range(99)]")
            machine.spawn(COMMAND, "sleep", "victim")
            for survivor in survivors:
                survivor.send(CHECK)
            time.sleep(moments.uniform(0, 0.4))
            victim.send_signal(blow)
            assert [survivor.answer() for survivor in survivors] == [True, True]
            victim.kill()
            victim.wait()


def test_a_deep_sleeper_gets_room_for_its_context_from_an_idle_program():
    with Machine(400, VMM_CUDA_STAND_IN_CONTEXT_MIB="100") as machine:
        sleeper = start_deep_sleeper(machine, "--limit=60m")
        idle = start(machine, "idle", 14)
        assert sleeper(CHECK) is True
        assert (machine.state("sleeper"), machine.state("idle")) == ("awake", "asleep")
        sleeper.stdin.close()
        assert idle(CHECK) is True


def test_a_deep_sleeper_that_fills_the_device_wakes():
    with Machine(210, VMM_CUDA_STAND_IN_CONTEXT_MIB="100") as machine:
        sleeper = start(machine, "sleeper", 5, "--timeout=20s")
        machine.do("sleep", "--deep", "sleeper")
        assert sleeper(CHECK) is True


def test_a_deep_sleeper_that_gets_no_room_can_wake_later_and_can_exit():
    with Machine(400, VMM_CUDA_STAND_IN_CONTEXT_MIB="100") as machine:
        sleeper = start_deep_sleeper(machine, "--timeout=100ms")
        stays = start(machine, "stays", 14, "--minimum-stay=1h")
        assert sleeper(CHECK) == OUT_OF_MEMORY
        assert machine.state("sleeper") == "deep"
        machine.do("sleep", "stays")
        assert sleeper(CHECK) is True
        machine.do("sleep", "--deep", "sleeper")
        assert stays(CHECK) is True
        sleeper.stdin.close()
        assert sleeper.wait() == 0


@pytest.mark.parametrize("gets_room", [False, True])
def test_a_deep_sleeper_runs_all_its_exit_handlers_on_a_full_device(tmp_path, gets_room):
    """The first calls the driver, and the second removes a file. Without room, a call that goes
    round the shim would crash."""
    (witness := tmp_path / "witness").touch()
    library = "ctypes.CDLL(os.environ['VMM_RUN_DRIVER'])" if gets_room else "driver"
    with Machine(200, VMM_CUDA_STAND_IN_CONTEXT_MIB="60") as machine:
        sleeper = start(machine, "sleeper", 1)
        sleeper.define(f"""
            libc = ctypes.CDLL(None)
            libc.strdup.restype = c_void_p
            libc.__cxa_atexit(libc.unlink, c_void_p(libc.strdup({bytes(witness)})), None)
            libc.__cxa_atexit({library}.cuCtxSynchronize, None, None)
        """)
        machine.do("sleep", "--deep", "sleeper")
        start(machine, "other", 6, "--priority=-1" if gets_room else "--minimum-stay=1h")
        sleeper.send("libc.exit(7)")
        assert (sleeper.wait(), witness.exists()) == (7, False)
        assert machine.state("other") == ("asleep" if gets_room else "awake")


def test_a_program_that_has_given_some_room_gives_back_the_rest_once_it_is_idle():
    with Machine(200) as machine:
        asker = start(machine, "asker", 0, "--priority=1")
        giver = start(machine, "giver", 8, "--idle=1s")
        asker("allocate(42 * MIB)")
        wait_until(lambda: machine.row("giver")["resident_bytes"] == 0)
        asker.kill()
        assert giver(CHECK)


def test_a_call_waits_for_the_memory_of_a_program_that_has_just_ended():
    """The driver may take it back late. Here a program that is not under vmm holds it that long."""
    with Machine(100) as machine:
        ending, waiter = start(machine, "ending", 4, "--minimum-stay=1h"), machine.start("waiter")
        outsider = machine.spawn(sys.executable, "-S", CLIENT)
        waiter.send("read(allocate(40 * MIB), MIB)")
        wait_until(lambda: machine.state("waiter") == "waiting")
        waiter.send_signal(signal.SIGSTOP)
        wait_until(lambda: machine.state("waiter") == "stopped")
        ending.kill()
        ending.wait()
        assert outsider("read(allocate(80 * MIB), MIB)") == [1]
        waiter.send_signal(signal.SIGCONT)
        time.sleep(0.2)
        outsider.kill()
        assert waiter.answer() == [1]


def test_a_thread_that_is_cancelled_while_it_waits_for_room_finishes_its_call():
    with Machine(100) as machine:
        client = start(machine, "client", 2)
        machine.do("sleep", "client")
        other = start(machine, "other", 4, "--minimum-stay=1h")
        client.define("""
            libc, thread = ctypes.CDLL(None), c_void_p()
            libc.pthread_create(byref(thread), None, driver.cuCtxDisablePeerAccess, None)
        """)
        wait_until(lambda: machine.state("client") == "waiting")
        assert client("libc.pthread_cancel(thread), time.sleep(0.05)") == (0, None)
        other.kill()
        assert client("libc.pthread_join(thread, None)") == 0
        assert client(CHECK)


@pytest.mark.parametrize("count", [2, 3])
def test_busy_programs_take_turns_at_the_defaults(count):
    with Machine(40 * count - 10) as machine:
        clients = [machine.start(f"p{i}") for i in range(count)]
        for client in clients:
            assert client(HOLD.format(2)) == 2
            train(client)
        wait_until(lambda: all(row["turns"] >= 2 for row in machine.rows()))
        for client in clients:
            before = client("steps")
            wait_until(lambda client=client, before=before: client("steps") > before)


def test_a_request_goes_ahead_of_a_program_that_waits_for_its_turn(tmp_path):
    log = tmp_path / "log"
    with Machine(60) as machine:
        server = start(machine, "server", 2, f"--log={log}")
        time.sleep(0.2)
        machine.do("sleep", "server")
        waiter = start(machine, "waiter", 0, f"--log={log}")
        waiter.define("""
            def keep_calling():
                use()
                while True:
                    synchronize(), time.sleep(0.01)
            threading.Thread(target=keep_calling, daemon=True).start()
        """)
        keeper = start(machine, "keeper", 2, "--minimum-stay=1h")
        waiter.send(HOLD.format(2))
        wait_until(lambda: machine.state("waiter") == "waiting")
        server.send(CHECK)
        wait_until(lambda: machine.state("server") == "waiting")
        keeper.kill()
        assert (server.answer(), waiter.answer()) == (True, 2)
    assert events(log, "turn")[0]["name"] == "server"


def test_a_busy_program_keeps_its_memory_from_a_lower_priority_and_the_wait_says_so(capfd):
    with Machine(100) as machine:
        busy = start(machine, "busy", 4, "--priority=1")
        keep_busy(busy)
        waiter = machine.start("waiter")
        waiter.send("read(allocate(40 * MIB), MIB)")
        said = []
        wait_until(lambda: said.append(capfd.readouterr().err) or said[-1].endswith("\n"))
        assert "".join(said) == (
            "vmm run: waiter waits for 40 MiB on device 0, where 20 MiB is free; "
            "busy has 80 MiB, and is busy with a higher priority\n"
        )
        busy("function('cuda_stand_in_release_streams')()")
        assert waiter.answer() == [1]


def test_a_waiter_that_cannot_be_served_takes_nothing_and_holds_up_nobody():
    with Machine(200) as machine:
        keeper, server = start(machine, "keeper", 5, "--minimum-stay=1h"), start(machine, "idle", 1)
        large = machine.start("large")
        large.send("read(allocate(160 * MIB), MIB)")
        wait_until(lambda: machine.state("large") == "waiting")
        time.sleep(0.3)
        assert machine.row("idle")["sleeps"] == 0
        machine.do("sleep", "idle")
        assert server(CHECK)
        keeper.kill()
        assert large.answer() == [1]


def test_nobody_gives_while_another_giver_is_held_up():
    with Machine(130) as machine:
        held_up, _ = start(machine, "held up", 3), start(machine, "idle", 3)
        keep_busy(held_up)
        assert machine.start("asker", "--timeout=0.5")("allocate(100 * MIB)") == OUT_OF_MEMORY
        assert machine.row("idle")["sleeps"] == 0


def test_a_program_with_work_on_the_gpu_is_busy_although_it_makes_no_call():
    with Machine(130) as machine:
        working = start(machine, "working", 3)
        working("call('cuda_stand_in_hold_stream', held := get('cuStreamCreate', 1))")
        working("fill(buffers[0], 1, 0, held)")
        start(machine, "idle", 3)
        time.sleep(0.3)
        assert start(machine, "asker", 2)(CHECK)
        assert (machine.state("working"), machine.state("idle")) == ("awake", "asleep")


def test_a_program_whose_calls_outlast_the_first_attempts_still_gives():
    with Machine(100) as machine:
        slow = start(machine, "slow", 4)
        slow.define("""
            def run_long_kernels():
                use()
                while True:
                    call("cuLaunchHostFunc", 0, ctypes.CDLL(None).usleep, 2_100_000)
                    synchronize()
            threading.Thread(target=run_long_kernels, daemon=True).start()
        """)
        assert machine.start("asker")("read(allocate(40 * MIB), MIB)") == [1]


def test_a_program_that_has_begun_waits_for_one_that_cannot_save_its_memory(capfd):
    with Machine(128) as machine:
        giver, asker = machine.start("giver", "--max-host=0"), start(machine, "asker", 1)
        giver("scramble(allocate(80 * MIB), 80 * MIB)")
        asker.send("read(allocate(60 * MIB), MIB)")
        wait_until(lambda: "giver cannot give room" in capfd.readouterr().err)
        time.sleep(0.3)
        giver.kill()
        assert asker.answer() == [1]


def test_a_small_allocation_is_not_kept_behind_a_large_one_of_the_same_program():
    with Machine(200) as machine:
        start(machine, "keeper", 4, "--minimum-stay=1h")
        start(machine, "idle", 5)
        both = machine.start("both")
        both("threading.Thread(target=lambda: (use(), allocate(160 * MIB)), daemon=True).start()")
        wait_until(lambda: machine.state("both") == "waiting")
        assert both("read(allocate(40 * MIB), MIB)") == [1]
        assert both("allocate(202 * MIB)") == OUT_OF_MEMORY


def test_programs_that_want_two_gpus_in_opposite_orders_both_get_them():
    with Machine(60, VMM_CUDA_STAND_IN_DEVICES="2") as machine:
        clients = [machine.start(name) for name in "ab"]
        for client, order in zip(clients, ((0, 1), (1, 0)), strict=True):
            client.send(f"len(both := [(use(i), allocate(40 * MIB, i + 5)) for i in {order}])")
        assert [client.answer() for client in clients] == [2, 2]
        for _ in range(2):
            for client in clients:
                client.send("[call('cuCtxSetCurrent', c) or read(a, MIB) for c, a in both]")
            assert [client.answer() for client in clients] == [[[5], [6]], [[6], [5]]]


def test_a_pool_gives_up_what_it_keeps_before_anybody_sleeps():
    with Machine(128) as machine:
        holder = start(machine, "holder", 1)
        holder("(pool := keep_in_pool(create_pool()))")
        holder("call('cuMemFreeAsync', from_pool(pool, 64 * MIB), 0), synchronize()")
        train(holder)
        assert start(machine, "asker", 3)(CHECK)
        assert machine.row("holder")["sleeps"] == 0


def test_a_busy_program_gets_host_memory_ahead_for_what_a_sleeper_will_need():
    with Machine(200) as machine:
        server = start(machine, "server", 4)
        machine.do("sleep", "server")
        train(start(machine, "trainer", 8))
        wait_until(lambda: machine.row("trainer")["host_bytes"] >= 40 * MIB)
        row = machine.row("trainer")
        assert (row["sleeps"], row["host_bytes"] <= 60 * MIB) == (0, True)
        assert server(CHECK)


def test_waiters_leave_the_processor_alone():
    """Each time that a thread waits, the kernel counts a switch."""

    def switches(client):
        files = Path(f"/proc/{client.pid}/task").glob("*/status")
        lines = [line for file in files for line in file.read_text().splitlines()]
        return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt"))

    with Machine(100) as machine:
        start(machine, "keeper", 4, "--minimum-stay=1h")
        waiters = [machine.start(f"waiter {i}") for i in range(6)]
        for waiter in waiters:
            waiter.send("allocate(40 * MIB)")
        wait_until(lambda: [row["state"] for row in machine.rows()].count("waiting") == 6)
        time.sleep(0.2)
        before, begun = switches(waiter), time.monotonic()
        time.sleep(1)
        assert switches(waiter) - before <= 30 * (time.monotonic() - begun)


def begin_capture(client):
    """In the relaxed mode, in which it may allocate, as PyTorch does."""
    assert (
        client("call('cuStreamBeginCapture_v2', captured := get('cuStreamCreate', 1), 2)") is None
    )


END_CAPTURE = "call('cuStreamEndCapture', captured, byref(c_void_p()))"
GROW = "get('cuMemAlloc_v2', 40 * MIB) > 0"


def test_of_two_captures_that_need_each_others_memory_the_later_fails(capfd):
    with Machine(100) as machine:
        first, second = start(machine, "first", 2), start(machine, "second", 2)
        begin_capture(first)
        begin_capture(second)
        first.send(GROW)
        wait_until(lambda: machine.state("first") == "waiting")
        assert second(GROW) == OUT_OF_MEMORY
        assert second(END_CAPTURE) is None
        assert (first.answer(), first(END_CAPTURE)) == (True, None)
        assert (first(CHECK), second(CHECK)) == (True, True)
    assert capfd.readouterr().err.count("second gets no room: it and another program") == 1


def test_captures_wait_for_each_other_if_a_third_program_can_serve_one():
    with Machine(140) as machine:
        keeper = start(machine, "keeper", 2, "--minimum-stay=1h")
        clients = [start(machine, name, 2) for name in "ab"]
        for client in clients:
            begin_capture(client)
        for client in clients:
            client.send(f"{GROW}, {END_CAPTURE}")
        time.sleep(3)
        keeper.kill()
        assert [client.answer() for client in clients] == [(True, None)] * 2


def test_a_capture_that_lacks_room_borrows_from_one_that_waits_for_its_end():
    with Machine(100) as machine:
        plain, capturing = start(machine, "plain", 2), start(machine, "capturing", 2)
        begin_capture(capturing)
        plain.send(GROW)
        wait_until(lambda: machine.state("plain") == "waiting")
        assert capturing(f"{GROW}, {END_CAPTURE}") == (True, None)
        assert (plain.answer(), plain(CHECK), capturing(CHECK)) == (True, True, True)


def test_a_wake_that_no_turn_can_serve_says_what_would_help(capfd):
    with Machine(200, VMM_CUDA_STAND_IN_CONTEXT_MIB="40") as machine:
        large = start(machine, "large", 7)
        machine.do("sleep", "large")
        start(machine, "small", 1)
        large.send(CHECK)
        wait_until(lambda: "vmm sleep --deep" in capfd.readouterr().err)
        machine.do("sleep", "--deep", "small")
        assert large.answer() is True
