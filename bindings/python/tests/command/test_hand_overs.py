"""One side of a hand-over is killed or stopped at one of its steps.

A step is a call of the driver, at which the stand-in holds the thread that makes it. Each test
takes a few of the steps. With VMM_EVERY_STEP=1 it takes them all.
"""

import itertools
import os
import signal
import time
from collections.abc import Iterator

import pytest
from programs import MIB, Client, Machine, needs_command, wait_until
from turn_programs import keep_busy

pytestmark = [pytest.mark.stand_in, needs_command]

# Two of them do not fit on a device of 20 MiB.
PROGRAM = """
    stand_in = ctypes.CDLL(os.environ["VMM_RUN_DRIVER"])
    buffers = [allocate(4 * MIB), allocate(4 * MIB), allocate_mapped(4 * MIB)]
    expected = [scramble(address, 4 * MIB) for address in buffers]

    def is_intact():
        return [checksum(address, 4 * MIB) for address in buffers] == expected

    def signal_at(step, number, witness):
        def act():
            while not stand_in.cuda_stand_in_is_call_held():
                time.sleep(0.001)
            open(witness, "w").close()
            os.kill(os.getpid(), number)
            stand_in.cuda_stand_in_release_call()
        stand_in.cuda_stand_in_hold_call(step)
        threading.Thread(target=act, daemon=True).start()
"""


def steps(first: int) -> Iterator[int]:
    every = os.environ.get("VMM_EVERY_STEP") == "1"
    return itertools.count(1) if every else (first * 2**n for n in itertools.count())


def start(machine: Machine, name: str) -> Client:
    client = machine.start(name)
    client.define(PROGRAM)
    return client


@pytest.mark.time_limit(900)  # For every step.
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("side", ["giver", "taker"])
def test_the_others_go_on_and_nothing_is_lost(tmp_path, side, blow):
    for count, step in enumerate(steps(first=3 if blow == signal.SIGKILL else 5)):
        witness = tmp_path / str(step)
        with Machine(20) as machine:
            taker = start(machine, "taker")
            machine.do("sleep", "taker")
            giver = start(machine, "giver")
            victim, other = (giver, taker) if side == "giver" else (taker, giver)
            victim(f"signal_at({step}, {blow:d}, {str(witness)!r})")
            taker.send("is_intact()")
            wait_until(
                lambda taker=taker, witness=witness: witness.exists() or taker.has_answered()
            )
            if not witness.exists():
                assert count > 2
                break
            if other is giver:
                giver.send("is_intact()")
            if blow == signal.SIGSTOP:
                wait_until(lambda: machine.state(side) == "stopped")
                victim.send_signal(signal.SIGCONT)
                assert (victim.answer() if victim is taker else victim("is_intact()")) is True, step
            assert other.answer() is True, step


def test_a_taker_that_stays_stopped_holds_up_nobody(tmp_path):
    """It has been granted the memory, and has not taken any yet."""
    with Machine(20) as machine:
        taker = start(machine, "taker")
        machine.do("sleep", "taker")
        giver = start(machine, "giver")
        giver(f"signal_at(1, {signal.SIGSTOP:d}, {str(tmp_path / 'held')!r})")
        taker.send("is_intact()")
        wait_until(lambda: machine.state("giver") == "stopped")
        taker.send_signal(signal.SIGSTOP)
        giver.send_signal(signal.SIGCONT)
        assert giver("is_intact()") is True
        assert machine.start("third")("read(allocate(16 * MIB), MIB)") == [1]
        taker.send_signal(signal.SIGCONT)
        assert taker.answer() is True


def test_a_taker_that_forks_and_then_gives_up_does_not_leave_the_giver_waiting():
    with Machine(20) as machine:
        taker = start(machine, "taker")
        machine.do("sleep", "taker")
        giver = machine.start("giver", "--priority=-1")
        giver.define(PROGRAM)
        keep_busy(giver)
        taker.define("""
            import signal
            signal.signal(signal.SIGINT, lambda number, frame: None)
            wake = lambda: status("cuEventCreate", byref(c_void_p()), 0)
            (waiter := threading.Thread(target=wake)).start()
        """)
        wait_until(lambda: machine.state("taker") == "waiting")
        time.sleep(0.1)
        os.kill(child := taker("fork_and_linger()"), signal.SIGSTOP)
        try:
            wait_until(lambda: taker.send_signal(signal.SIGINT) or not taker("waiter.is_alive()"))
            giver("stand_in.cuda_stand_in_release_streams()")
            assert giver("is_intact()") is True
        finally:
            os.kill(child, signal.SIGKILL)


def overlaps_at(step: int, patience: float) -> bool | None:
    """Whether both have some memory while the giver is held. None after its last step."""
    with Machine(14) as machine:
        taker = start(machine, "taker")
        machine.do("sleep", "taker")
        giver = start(machine, "giver")
        giver(f"stand_in.cuda_stand_in_hold_call({step})")
        taker("(reader := threading.Thread(target=lambda: (use(), is_intact()))).start()")
        while not giver("stand_in.cuda_stand_in_is_call_held()"):
            if not taker("reader.is_alive()"):
                return None
        time.sleep(patience)
        in_use = [each("stand_in.cuda_stand_in_bytes_in_use()") for each in (taker, giver)]
        return min(in_use) >= 4 * MIB


def test_the_taker_loads_while_the_giver_still_saves():
    def overlaps_at_some_step(patience: float) -> bool:
        results = (overlaps_at(step, patience) for step in itertools.count(20, 10))
        return any(itertools.takewhile(lambda result: result is not None, results))

    assert any(map(overlaps_at_some_step, (0.2, 1, 5)))


def test_a_hold_that_comes_while_the_giver_gets_ready_keeps_the_taker_asleep():
    with Machine(20) as machine:
        taker = start(machine, "taker")
        machine.do("sleep", "taker")
        giver = start(machine, "giver")
        giver("stand_in.cuda_stand_in_hold_call(1)")
        taker.send("is_intact()")
        wait_until(lambda: giver("stand_in.cuda_stand_in_is_call_held()"))
        machine.do("sleep", "--hold", "taker")
        giver("stand_in.cuda_stand_in_release_call()")
        wait_until(lambda: machine.state("taker") == "asleep")
        time.sleep(0.5)
        assert not taker.has_answered()
        machine.do("wake", "taker")
        assert taker.answer() is True
