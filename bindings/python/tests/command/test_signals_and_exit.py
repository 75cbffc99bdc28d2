"""Signals, exit and fork at the steps of a sleep, a wake and a wait for room.

A step is a call of the driver, at which the stand-in holds the thread that makes it. Each test
takes a few of the steps. With VMM_EVERY_STEP=1 it takes them all.
"""

import itertools
import os
import signal
import time

import pytest
from programs import COMMAND, OUT_OF_MEMORY, Machine, needs_command, wait_until

pytestmark = [pytest.mark.stand_in, needs_command]

CHANGES = ("sleep", "deep sleep", "wake", "deep wake")

# The handler of SIGUSR1 is C's `exit`. An exit handler uses the GPU, as those of libraries do.
PROGRAM = """
    import signal
    libc, stand_in = ctypes.CDLL(None), ctypes.CDLL(os.environ["VMM_RUN_DRIVER"])
    address, mapped = allocate(2 * MIB, 3), allocate_mapped(2 * MIB, 4)
    libc.signal(signal.SIGUSR1, libc.exit)
    libc.__cxa_atexit(driver.cuCtxSynchronize, None, None)

    def check():
        return read(address, 2 * MIB) + read(mapped, 2 * MIB)

    def signal_main_thread(number):
        signal.pthread_kill(threading.main_thread().ident, number)

    def fork_and_exit():
        if (child := os.fork()) == 0:
            libc.exit(driver.cuCtxSynchronize())
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def act_at(step, action, witness):
        global is_over, actor, outcome
        def act():
            global outcome
            while not stand_in.cuda_stand_in_is_call_held() and not is_over:
                time.sleep(0.001)
            if not is_over:
                open(witness, "w").close()
                outcome = action()
                time.sleep(0.005)
            stand_in.cuda_stand_in_release_call()
        is_over, outcome, actor = False, None, threading.Thread(target=act, daemon=True)
        stand_in.cuda_stand_in_hold_call(step)
        actor.start()

    def finish_acting():
        global is_over
        is_over = True
        actor.join()
        return outcome
"""

# Each with its exit status. The first two wait for the change, so they let it go on.
ENDINGS = {
    "exit in a handler": ("signal_main_thread(signal.SIGUSR1)", signal.SIGUSR1),
    "exit on a thread": ("threading.Thread(target=libc.exit, args=[7]).start()", 7),
    "SIGTERM": ("signal_main_thread(signal.SIGTERM) or time.sleep(99)", -signal.SIGTERM),
    "SIGKILL": ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
}


def steps(first):
    every = os.environ.get("VMM_EVERY_STEP") == "1"
    return itertools.count(1) if every else (first * 8**n for n in itertools.count())


def start(machine, *options):
    client = machine.start("a", "--minimum-stay=0", *options)
    client.define(PROGRAM)
    return client


class Change:
    """It begins at once, and the program does `action` at the step, if there are that many."""

    def __init__(self, machine, client, change, step, action):
        self._client, self._command = client, None
        self._witness = machine.registry.with_name(f"held-{client.pid}-{step}")
        sleep = ["sleep", *(["--deep"] if "deep" in change else []), str(client.pid)]
        if "wake" in change:
            machine.do(*sleep)
        client(f"act_at({step}, lambda: {action}, {str(self._witness)!r})")
        if "wake" in change:
            client.send("check()")
        else:
            self._command = machine.spawn(COMMAND, *sleep)

    def reaches_step(self):
        wait_until(lambda: self._witness.exists() or self._has_ended())
        return self._witness.exists()

    def wait(self):
        wait_until(self._has_ended)

    def has_worked(self):
        return self._command.wait() == 0 if self._command else self._client.answer() == [3, 4]

    def _has_ended(self):
        return self._command.poll() is not None if self._command else self._client.has_answered()


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_program_can_end_at_any_step(change, ending):
    action, status = ENDINGS[ending]
    with Machine() as machine:
        for count, step in enumerate(steps(first=4 + list(ENDINGS).index(ending))):
            client = start(machine)
            running = Change(machine, client, change, step, action)
            if not running.reaches_step():
                assert count > 0
                break
            assert client.wait(20) == status, step
            running.wait()
            assert machine.rows() == []


@pytest.mark.parametrize("change", CHANGES)
def test_a_program_can_fork_and_be_stopped_at_any_step(change):
    not_initialized = 3
    action = "(fork_and_exit(), os.kill(os.getpid(), signal.SIGSTOP))[0]"
    with Machine() as machine:
        client = start(machine)
        for count, step in enumerate(steps(first=3)):
            running = Change(machine, client, change, step, action)
            if not running.reaches_step():
                assert count > 0
                break
            wait_until(lambda: machine.state("a") == "stopped")
            if "sleep" in change:
                assert not running.has_worked()  # The command does not wait for a stopped program.
            client.send_signal(signal.SIGCONT)
            assert "sleep" in change or running.has_worked()
            assert client("finish_acting(), check()") == (not_initialized, [3, 4]), step


def test_the_command_ends_with_a_killed_program_whose_forked_child_lives():
    with Machine() as machine:
        client = start(machine)
        action = "(print(fork_and_linger(), flush=True), os.kill(os.getpid(), signal.SIGKILL))"
        running = Change(machine, client, "sleep", 3, action)
        child = client.answer()
        try:
            assert not running.has_worked()
        finally:
            os.kill(child, signal.SIGKILL)


def start_waiting(machine, waits_for, *options, before="0"):
    """A program whose main thread waits for room, and the stopped one that has it."""
    client = start(machine, *options)
    client.define(before)
    if waits_for == "wake":
        client("allocate(40 * MIB)")
        machine.do("sleep", "a")
    other = machine.start("other", "--minimum-stay=0")
    other("allocate(80 * MIB)")
    other.send_signal(signal.SIGSTOP)
    wait_until(lambda: machine.state("other") == "stopped")
    client.send("check()" if waits_for == "wake" else "allocate(40 * MIB) and check()")
    wait_until(lambda: machine.state("a") == "waiting")
    return client, other


@pytest.mark.parametrize("waits_for", ["allocation", "wake"])
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_program_that_waits_for_room(waits_for, number):
    """In turn: `exit` in a handler, the default action, and Python's KeyboardInterrupt."""
    with Machine(100) as machine:
        client, _ = start_waiting(
            machine, waits_for, before="signal.signal(signal.SIGINT, signal.default_int_handler)"
        )
        client.send_signal(number)
        assert client.wait(20) == (number if number == signal.SIGUSR1 else -number)


def test_an_interrupted_wait_fails_loses_nothing_and_leaves_the_handler_as_it_was():
    handler = """
        seen = []
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, frame: seen.append(number))
        def action():
            libc.sigaction(signal.SIGTERM, None, found := (c_uint64 * 32)())
            return found[0]
        before = action()
    """
    with Machine(100) as machine:
        client, other = start_waiting(machine, "wake", before=handler)
        client.send_signal(signal.SIGHUP)
        time.sleep(0.7)
        assert not client.has_answered()
        client.send_signal(signal.SIGTERM)
        assert client.answer() == OUT_OF_MEMORY
        other.kill()
        other.wait()
        assert client("seen, action() == before") == ([signal.SIGHUP, signal.SIGTERM], True)
        assert client("check()") == [3, 4]


def test_the_time_for_which_a_program_is_stopped_does_not_end_its_wait():
    with Machine(100) as machine:
        client, other = start_waiting(machine, "allocation", "--timeout=3s")
        client.send_signal(signal.SIGSTOP)
        other.send_signal(signal.SIGCONT)
        time.sleep(3)
        client.send_signal(signal.SIGCONT)
        assert client.answer() == [3, 4]
