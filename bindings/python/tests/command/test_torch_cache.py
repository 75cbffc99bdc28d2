"""PyTorch's cache is emptied so that programs fit together, and so that it needs no copy."""

import json
import sys
import time

import pytest
from programs import COMMAND, MIB, Client, Machine, needs_command, wait_until
from turn_programs import events

pytestmark = [pytest.mark.stand_in, needs_command]

ALLOCATE = "read(allocate(120 * MIB), MIB)"
TORCH = """
import sys, torch
def allocate(mib): return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
for line in sys.stdin: print(repr(eval(line)), flush=True)
"""


def start_torch(machine: Machine, *options: str) -> Client:
    """It has 20 MiB in use, and 80 MiB in its cache."""
    pytest.importorskip("torch")
    client = machine.spawn(COMMAND, "run", "--name=torch", *options, sys.executable, "-c", TORCH)
    assert client("len(kept := allocate(20).copy_(torch.full([20 << 20], 7))), len(allocate(80))")
    return client


def test_pytorch_empties_its_own_cache_before_it_waits():
    with Machine(220) as machine:
        torch = start_torch(machine)
        machine.start("keeper", "--minimum-stay=1h")("allocate(100 * MIB)")
        assert torch("len(allocate(90)) >> 20, kept.cpu().min().item()") == (90, 7)
        assert machine.row("torch")["turns"] == 0


def test_pytorch_empties_its_cache_for_another_program_although_it_may_not_be_put_to_sleep():
    with Machine(160) as machine:
        torch = start_torch(machine, "--minimum-stay=1h")
        assert machine.start("asker")(ALLOCATE) == [1]
        assert torch("torch.cuda.memory_reserved() >> 20, kept.cpu().min().item()") == (20, 7)
        assert machine.row("torch")["sleeps"] == 0


def test_pytorch_can_allocate_while_its_cache_is_wanted_and_its_work_waits_for_it():
    with Machine(160) as machine:
        torch = start_torch(machine)
        torch.define("""
            import ctypes
            libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(None, libc.sem_wait, semaphore)
        """)
        asker = machine.start("asker")
        asker.send(ALLOCATE)
        wait_until(lambda: machine.state("asker") == "waiting")
        time.sleep(0.2)
        assert torch("len(allocate(2)) >> 20, libc.sem_post(semaphore)") == (2, 0)
        assert asker.answer() == [1]


def test_threads_that_lack_room_on_two_devices_do_not_deadlock_in_the_allocator():
    """Each has the allocator's lock for its own device, and `empty_cache` takes both."""
    with Machine(220, VMM_CUDA_STAND_IN_DEVICES="2") as machine:
        torch = start_torch(machine)
        keeper = machine.start("keeper", "--minimum-stay=1h")
        keeper("allocate(100 * MIB), use(1), allocate(100 * MIB)")
        torch.define("""
            import concurrent.futures, ctypes, time
            def allocate_on(device, mib):
                with torch.cuda.device(device):
                    return len(allocate(mib)) >> 20
            allocate_on(1, 2)
            libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(None, libc.sem_wait, semaphore)
            threads, results = concurrent.futures.ThreadPoolExecutor(2), []
            for device, mib in enumerate((90, 130)):
                results.append(threads.submit(allocate_on, device, mib))
                time.sleep(0.3)
            libc.sem_post(semaphore)
        """)
        keeper.kill()
        assert torch("[result.result(20) for result in results]") == [90, 130]


def test_a_busy_trainer_gives_its_cache_without_a_copy_and_gets_room_for_it_back(tmp_path):
    """Its cache fills again after each emptying. The other program lacks 60 MiB."""
    log = tmp_path / "log"
    with Machine(160) as machine:
        other = machine.start("other", "--priority=1")
        address = other("allocate(120 * MIB, 3)")
        machine.do("sleep", "other")
        torch = start_torch(machine, f"--log={log}")
        torch.define("""
            import ctypes, threading, time
            libc, driver = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
            def train():
                while True:
                    allocate(80)
                    driver.cuLaunchHostFunc(None, libc.usleep, 20_000)
                    torch.cuda.synchronize()
            threading.Thread(target=train, daemon=True).start()
        """)

        def has_given_its_cache():
            """On a busy machine it may be idle or allocating when it is asked."""
            assert other(f"read({address}, MIB)") == [3]
            wait_until(lambda: machine.state("torch") == "awake")
            return any(gift["cache_bytes"] == 80 * MIB for gift in events(log, "give"))

        wait_until(has_given_its_cache)
        assert torch("kept.cpu().min().item()") == 7

    # Another thread logs the gift, perhaps after the wait and the wake that follow its sleep.
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    kinds = [line["event"] for line in lines]
    gift = [line.get("cache_bytes") for line in lines].index(80 * MIB)
    sleep = max(i for i in range(gift) if kinds[i] == "sleep")
    wake = lines[kinds.index("wake", sleep)]
    wait = next(line for line in lines[lines.index(wake) :: -1] if line["event"] == "wait")
    assert wake["bytes"] <= 20 * MIB
    assert wait["bytes"] >= wake["bytes"] + 80 * MIB
