"""Which program gives memory to a call that lacks it, and how much."""

import time

import pytest
from programs import MIB, OUT_OF_MEMORY, Machine, needs_command, wait_until
from turn_programs import CHECK, events, keep_busy, start, train

pytestmark = [pytest.mark.stand_in, needs_command]


def test_an_idle_program_gives_only_the_shortfall_and_takes_it_back():
    with Machine(300) as machine:
        first, second = start(machine, "first", 10), start(machine, "second", 8)
        for client, other in ((second, "first"), (first, "second"), (second, "first")):
            assert client(CHECK) is True
            row = machine.row(other)
            assert row["state"] == "asleep"
            assert 60 * MIB <= row["paused_bytes"] <= (60 + 32 + 20) * MIB


def test_a_program_that_cannot_sleep_is_named_and_not_waited_for(new_errors):
    with Machine(128) as machine:
        giver = machine.start("giver", "--max-host=0", "--minimum-stay=0")
        expected = giver("scramble(address := allocate(100 * MIB), 100 * MIB)")
        assert machine.start("asker")("allocate(60 * MIB)") == OUT_OF_MEMORY
        assert giver("checksum(address, 100 * MIB)") == expected
    assert new_errors().count("giver cannot give room") == 1


def test_a_call_in_which_the_driver_takes_memory_of_its_own_gets_room_too():
    with Machine(400) as machine:
        first, second = start(machine, "first", 19), start(machine, "second", 0)
        assert second("call('cuCtxSetLimit', 2, 150 * MIB)") is None
        assert machine.state("first") == "asleep"
        second.kill()
        assert first(CHECK) is True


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
        assert busy(CHECK) is True


def test_a_higher_priority_takes_memory_from_a_busy_program():
    with Machine(100) as machine:
        busy = start(machine, "busy", 3)
        busy("len(threads := workers())")
        assert start(machine, "urgent", 4, "--priority=1")(CHECK) is True
        assert busy(f"[thread.finish() for thread in threads], {CHECK}") == (["passed"] * 3, True)


def test_a_minimum_stay_is_kept_even_for_a_higher_priority():
    with Machine(100) as machine:
        start(machine, "staying", 4, "--minimum-stay=1h")
        urgent = machine.start("urgent", "--priority=1", "--timeout=0.5")
        assert urgent("allocate(40 * MIB)") == OUT_OF_MEMORY
        assert machine.state("staying") == "awake"


def test_a_program_that_has_given_some_room_gives_back_the_rest_once_it_is_idle():
    with Machine(200) as machine:
        asker = start(machine, "asker", 0, "--priority=1")
        giver = start(machine, "giver", 8, "--idle=1s")
        asker("allocate(42 * MIB)")
        wait_until(lambda: machine.row("giver")["resident_bytes"] == 0)
        asker.kill()
        assert giver(CHECK) is True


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
        assert start(machine, "asker", 2)(CHECK) is True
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


def test_a_program_that_has_begun_waits_for_one_that_cannot_save_its_memory(new_errors):
    with Machine(128) as machine:
        giver, asker = machine.start("giver", "--max-host=0"), start(machine, "asker", 1)
        giver("scramble(allocate(80 * MIB), 80 * MIB)")
        asker.send("read(allocate(60 * MIB), MIB)")
        wait_until(lambda: "giver cannot give room" in new_errors())
        time.sleep(0.3)
        giver.kill()
        assert asker.answer() == [1]


def test_a_busy_program_gets_host_memory_ahead_for_what_a_sleeper_will_need():
    with Machine(200) as machine:
        server = start(machine, "server", 4)
        machine.do("sleep", "server")
        train(start(machine, "trainer", 8))
        wait_until(lambda: machine.row("trainer")["host_bytes"] >= 40 * MIB)
        row = machine.row("trainer")
        assert (row["sleeps"], row["host_bytes"] <= 60 * MIB) == (0, True)
        assert server(CHECK) is True


def test_a_program_that_keeps_allocating_needs_few_hand_overs(tmp_path, frozen_clock):
    """It takes more at a time only while less than a second lies between its hand-overs."""
    with Machine(300, **frozen_clock) as machine:
        start(machine, "idle", 14)
        grower = machine.start("grower", f"--log={tmp_path / 'log'}")
        assert grower("len([get('cuMemAlloc_v2', 4 * MIB) for _ in range(56)])") == 56
        # 204 MiB are lacking, and a first hand-over moves 40.
        assert 1 <= len(events(tmp_path / "log", "turn")) <= 4
