"""Memory that a program keeps for reuse. test_torch_cache.py has the tests of PyTorch."""

import _ctypes
import shutil

import pytest
from programs import Client, Machine, needs_command
from turn_programs import CHECK, start, train

pytestmark = [pytest.mark.stand_in, needs_command]


def test_a_pool_gives_up_what_it_keeps_although_its_program_may_not_be_put_to_sleep():
    with Machine(128) as machine:
        holder = start(machine, "holder", 1, "--minimum-stay=1h")
        holder("(pool := keep_in_pool(create_pool()))")
        holder("call('cuMemFreeAsync', from_pool(pool, 64 * MIB), 0), synchronize()")
        train(holder)
        assert start(machine, "asker", 3)(CHECK) is True
        assert machine.row("holder")["sleeps"] == 0


@pytest.fixture
def start_with_pool(tmp_path):
    """Starts a program with 20 MiB in use, and 80 MiB in what vmm takes for CuPy's pool."""
    (tmp_path / "cupy").mkdir()
    library = shutil.copy(_ctypes.__file__, tmp_path / "cupy" / "memory.so")

    def start_one(machine: Machine, *options: str) -> Client:
        client = start(machine, "pooling", 1, *options)
        client.define(f"""
            import types
            ctypes.CDLL({str(library)!r})
            cached = [allocate(80 * MIB)]
            def free_all_blocks():
                while cached:
                    call("cuMemFree_v2", cached.pop())
            pool = types.SimpleNamespace(free_all_blocks=free_all_blocks)
            sys.modules["cupy"] = types.SimpleNamespace(get_default_memory_pool=lambda: pool)
        """)
        return client

    return start_one


def test_cupy_empties_its_pool_for_another_program(start_with_pool):
    with Machine(128) as machine:
        holder = start_with_pool(machine, "--minimum-stay=1h")
        assert start(machine, "asker", 3)(CHECK) is True
        assert holder(f"cached, {CHECK}") == ([], True)


def test_cupy_empties_its_own_pool_before_it_waits(start_with_pool):
    with Machine(200) as machine:
        start(machine, "keeper", 3, "--minimum-stay=1h")
        assert start_with_pool(machine)("read(allocate(90 * MIB), MIB), cached") == ([1], [])


def test_an_error_in_cupy_is_not_the_programs_and_the_pool_goes_with_the_rest(
    start_with_pool, new_errors
):
    with Machine(128) as machine:
        holder = start_with_pool(machine)
        holder("setattr(pool, 'free_all_blocks', lambda: 1 / 0)")
        assert start(machine, "asker", 3)(CHECK) is True
        assert holder(f"read(cached[0], MIB), {CHECK}") == ([1], True)
    assert "ZeroDivisionError" not in new_errors()
