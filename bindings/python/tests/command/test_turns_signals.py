"""Programs that are stopped, killed, interrupted or cancelled while they take turns."""

import random
import signal
import sys
import time

import pytest
from programs import CLIENT, COMMAND, Machine, needs_command, wait_until
from turn_programs import CHECK, HOLD, start

pytestmark = [pytest.mark.stand_in, needs_command]


def test_a_stopped_program_is_passed_over_and_gives_nothing_when_it_goes_on():
    with Machine(160) as machine:
        stopped, _ = start(machine, "stopped", 3), start(machine, "idle", 4)
        stopped.send_signal(signal.SIGSTOP)
        wait_until(lambda: machine.state("stopped") == "stopped")
        assert "it is stopped" in machine.vmm("sleep", "stopped").stderr
        assert start(machine, "new", 3)(CHECK) is True
        stopped.send_signal(signal.SIGCONT)
        wait_until(lambda: machine.state("stopped") != "stopped")
        time.sleep(0.1)
        assert machine.row("stopped")["sleeps"] == 0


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


def test_a_call_waits_for_the_memory_of_a_program_that_has_just_ended(frozen_clock):
    """The driver may take it back late. Here a program that is not under vmm holds it that long."""
    with Machine(100, **frozen_clock) as machine:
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
        assert client(CHECK) is True


def start_with_waiting_threads(machine, count):
    """Its threads lack room, and add the results of their calls to `results`."""
    start(machine, "keeper", 4, "--minimum-stay=1h")
    client = machine.start("client")
    client.define(f"""
        import signal
        seen, results, libc = [], [], ctypes.CDLL(None)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: seen.append(number))
        def handler():
            libc.sigaction(signal.SIGINT, None, found := (c_uint64 * 32)())
            return found[0]
        def wait_for(mib):
            use()
            results.append(status("cuMemAlloc_v2", byref(c_uint64()), mib * MIB))
        before = handler()
        for _ in range({count}):
            threading.Thread(target=wait_for, args=[40], daemon=True).start()
    """)
    wait_until(lambda: client("handler() != before"))
    return client


def test_sigint_ends_the_waits_of_other_threads_and_leaves_the_handler_as_it_was():
    with Machine(100) as machine:
        client = start_with_waiting_threads(machine, 3)

        def have_all_ended():
            """A thread that has begun late needs another signal."""
            client.send_signal(signal.SIGINT)
            time.sleep(1)
            return len(client("results")) == 3

        wait_until(have_all_ended)
        assert client("results, set(seen), handler() == before") == ([2] * 3, {signal.SIGINT}, True)


def test_a_sigint_that_is_repeated_without_a_pause_ends_a_wait_too():
    with Machine(100) as machine:
        client = start_with_waiting_threads(machine, 1)
        wait_until(lambda: client.send_signal(signal.SIGINT) or client("results") == [2])


def test_sigterm_does_not_end_the_wait_of_another_thread():
    with Machine(100) as machine:
        client = start_with_waiting_threads(machine, 1)
        client.send_signal(signal.SIGTERM)
        time.sleep(1)
        machine.do("sleep", "keeper")
        wait_until(lambda: client("results"))
        assert client("results, seen") == ([0], [signal.SIGTERM])
