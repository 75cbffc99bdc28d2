"""The real CuPy and JAX beside another program, on a GPU that nothing else uses."""

import importlib.util
import sys

import pytest
from programs import COMMAND, Client, Machine, needs_command

pytestmark = [pytest.mark.kernels, pytest.mark.fills_device, needs_command]


def start_with(machine: Machine, package: str, *options: str) -> Client:
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"there is no {package}")
    program = f"import sys, {package}\nfor line in sys.stdin: print(repr(eval(line)), flush=True)"
    return machine.spawn(COMMAND, "run", *options, "--", sys.executable, "-c", program)


def test_cupy_empties_its_pool_for_another_program_and_for_itself():
    """Neither may be put to sleep."""
    with Machine() as machine:
        cupy = start_with(machine, "cupy", "--minimum-stay=1h")
        other = machine.start("other", "--minimum-stay=1h")
        tenth = cupy("cupy.cuda.runtime.memGetInfo()[0] // 10")
        pool = "cupy.get_default_memory_pool().total_bytes()"
        assert cupy(f"cupy.empty({7 * tenth}, 'uint8').size and {pool}") >= 7 * tenth
        assert other(f"get('cuMemAlloc_v2', {5 * tenth}) > 0") is True
        assert cupy(pool) == 0
        assert cupy(f"cupy.empty({3 * tenth}, 'uint8').size") == 3 * tenth
        assert cupy(f"cupy.empty({4 * tenth}, 'uint8').size") == 4 * tenth


def test_jax_starts_beside_a_busy_program_that_has_part_of_what_it_reserves():
    with Machine() as machine:
        jax = start_with(machine, "jax")
        busy = machine.start("busy")
        busy.define("""
            address = get("cuMemAlloc_v2", memory_info()[1] * 3 // 10)
            def work():
                use()
                while True:
                    fill(address, MIB, 7), synchronize()
            threading.Thread(target=work, daemon=True).start()
        """)
        assert jax("jax.numpy.ones(8).sum().item()") == 8
        assert busy("read(address, MIB)") == [7]
