"""The order in which waiting calls get memory, and what a wait costs."""

import time
from pathlib import Path

import pytest
from programs import COMMAND, OUT_OF_MEMORY, Machine, needs_command, wait_until
from turn_programs import CHECK, HOLD, keep_busy, start, train

pytestmark = [pytest.mark.stand_in, needs_command]


def test_a_wake_that_times_out_loses_nothing():
    with Machine(100) as machine:
        sleeper = start(machine, "sleeper", 3, "--timeout=0.3")
        machine.insist("sleep", "sleeper")
        other = start(machine, "other", 4, "--minimum-stay=1h")
        assert sleeper(CHECK) == OUT_OF_MEMORY
        assert "no room for 60 MiB" in machine.vmm("wake", "sleeper").stderr
        other.kill()
        wait_until(lambda: sleeper(CHECK) is True)


def test_a_wake_command_that_waits_for_room_says_so(new_errors):
    with Machine(100) as machine:
        sleeper = start(machine, "sleeper", 3)
        machine.do("sleep", "sleeper")
        other = start(machine, "other", 4, "--minimum-stay=1h")
        command = machine.spawn(COMMAND, "wake", "sleeper")
        wait_until(lambda: "still waiting, since there is no room for it" in new_errors())
        other.kill()
        assert (command.wait(), machine.state("sleeper"), sleeper(CHECK)) == (0, "awake", True)


def test_programs_that_all_grow_at_once_all_finish():
    grow = "len(buffers := [allocate(10 * MIB, value) for value in range(5)])"
    check = "all(read(a + 9 * MIB, MIB) == [value] for value, a in enumerate(buffers))"
    with Machine(70) as machine:
        clients = [machine.start(f"p{i}", "--minimum-stay=50ms") for i in range(3)]
        for expression, expected in ((grow, 5), (check, True), (check, True)):
            for client in clients:
                client.send(expression)
            assert [client.answer() for client in clients] == [expected] * 3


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


def test_a_request_goes_ahead_of_a_program_that_waits_for_its_turn():
    """Whichever gets the memory keeps it. The waits are the least that the rules ask for."""
    with Machine(50) as machine:
        server = start(machine, "server", 2, "--minimum-stay=1h")
        time.sleep(0.2)
        machine.do("sleep", "server")
        keeper = start(machine, "keeper", 2, "--minimum-stay=1h")
        waiter = start(machine, "waiter", 0, "--minimum-stay=1h")
        keep_busy(waiter)
        # After a pause that would be a request, which vmm notices at a call that lacks memory.
        assert waiter("allocate(60 * MIB)") == OUT_OF_MEMORY
        time.sleep(0.3)
        waiter.send("get('cuMemAlloc_v2', 44 * MIB) > 0")
        wait_until(lambda: machine.state("waiter") == "waiting")
        server.send(CHECK)
        wait_until(lambda: machine.state("server") == "waiting")
        keeper.kill()
        assert (server.answer(), machine.state("waiter")) == (True, "waiting")
        server.kill()
        assert waiter.answer() is True


def test_a_busy_program_keeps_its_memory_from_a_lower_priority_and_the_wait_says_so(new_errors):
    with Machine(100) as machine:
        busy = start(machine, "busy", 4, "--priority=1")
        keep_busy(busy)
        waiter = machine.start("waiter")
        waiter.send("read(allocate(40 * MIB), MIB)")
        said = []
        wait_until(lambda: said.append(new_errors()) or said[-1].endswith("\n"))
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
        assert server(CHECK) is True
        keeper.kill()
        assert large.answer() == [1]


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

        def is_quiet_for_a_second():
            before, begun = switches(waiter), time.monotonic()
            time.sleep(1)
            return switches(waiter) - before <= 30 * (time.monotonic() - begun)

        wait_until(is_quiet_for_a_second)
