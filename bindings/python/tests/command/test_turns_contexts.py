"""Turns in which a context needs room, or has to give it."""

import pytest
from programs import MIB, OUT_OF_MEMORY, Machine, needs_command, wait_until
from turn_programs import CHECK, HOLD, start

pytestmark = [pytest.mark.stand_in, needs_command]


def start_deep_sleeper(machine, *options):
    """Its context takes 100 MiB."""
    client = start(machine, "sleeper", 2, *options)
    machine.insist("sleep", "--deep", "sleeper")
    return client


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
        sleeper = start(machine, "sleeper", 5)
        machine.do("sleep", "--deep", "sleeper")
        assert sleeper(CHECK) is True


def test_a_deep_sleeper_that_gets_no_room_can_wake_later_and_can_exit():
    with Machine(400, VMM_CUDA_STAND_IN_CONTEXT_MIB="100") as machine:
        sleeper = start_deep_sleeper(machine, "--timeout=100ms")
        stays = start(machine, "stays", 14, "--minimum-stay=1h")
        assert sleeper(CHECK) == OUT_OF_MEMORY
        assert machine.state("sleeper") == "deep"
        machine.do("sleep", "stays")
        wait_until(lambda: sleeper(CHECK) is True)
        machine.insist("sleep", "--deep", "sleeper")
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


def test_a_wake_that_no_turn_can_serve_says_what_would_help(new_errors):
    with Machine(200, VMM_CUDA_STAND_IN_CONTEXT_MIB="40") as machine:
        large = start(machine, "large", 7)
        machine.do("sleep", "large")
        start(machine, "small", 1)
        large.send(CHECK)
        wait_until(lambda: "vmm sleep --deep" in new_errors())
        machine.do("sleep", "--deep", "small")
        assert large.answer() is True


def start_two_that_block_each_other(machine):
    """Each has 80 MiB, which fit beside its own context but not beside both."""
    clients = [start(machine, name, 0, f"--priority={i}") for i, name in enumerate("ab")]
    for client, name, other in zip(clients, "ab", "ba", strict=True):
        machine.do("sleep", "--deep", other)
        assert client(HOLD.format(4)) == 4
        machine.do("sleep", name)
    assert clients[0]("memory_info()[1]") == 150 * MIB  # It brings the context back.
    for client in clients:
        client.send(CHECK)
    return clients


def test_of_two_that_each_lack_the_room_of_the_others_context_the_one_further_back_gives_it():
    with Machine(150, VMM_CUDA_STAND_IN_CONTEXT_MIB="40") as machine:
        last, first = start_two_that_block_each_other(machine)
        assert first.answer() is True
        first.kill()
        assert last.answer() is True
