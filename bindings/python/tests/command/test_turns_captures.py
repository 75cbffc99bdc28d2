"""Programs that lack memory during a graph capture, in which they cannot give any."""

import time

import pytest
from programs import OUT_OF_MEMORY, Machine, needs_command, wait_until
from turn_programs import CHECK, start

pytestmark = [pytest.mark.stand_in, needs_command]


def begin_capture(client):
    """In the relaxed mode, in which it may allocate, as PyTorch does."""
    assert (
        client("call('cuStreamBeginCapture_v2', captured := get('cuStreamCreate', 1), 2)") is None
    )


END_CAPTURE = "call('cuStreamEndCapture', captured, byref(c_void_p()))"
GROW = "get('cuMemAlloc_v2', 40 * MIB) > 0"


def test_of_two_captures_that_need_each_others_memory_the_one_further_back_fails(new_errors):
    with Machine(100) as machine:
        first, second = start(machine, "first", 2, "--priority=1"), start(machine, "second", 2)
        begin_capture(first)
        begin_capture(second)
        first.send(GROW)
        wait_until(lambda: machine.state("first") == "waiting")
        assert second(GROW) == OUT_OF_MEMORY
        assert second(END_CAPTURE) is None
        assert (first.answer(), first(END_CAPTURE)) == (True, None)
        assert (first(CHECK), second(CHECK)) == (True, True)
    assert new_errors().count("second gets no room: it and another program") == 1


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
