"""A library's constructor calls the driver, while `dlopen` holds the dynamic loader's lock."""

import subprocess

import pytest
from programs import COMMAND, Machine, needs_command, wait_until

pytestmark = [pytest.mark.gpu, needs_command]

SOURCE = """
#include <stdlib.h>
__attribute__((constructor)) static void start(void) {
  ((void (*)(void))strtoull(getenv("CONSTRUCTOR"), NULL, 10))();
}
"""

PROGRAM = """
    def in_constructor(library, function):
        results = []
        constructor = ctypes.CFUNCTYPE(None)(lambda: results.append(function()))
        os.environ["CONSTRUCTOR"] = str(ctypes.cast(constructor, c_void_p).value)
        ctypes.CDLL(library)
        return results[0]
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "constructor.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return str(path)


@pytest.mark.parametrize("flags", [[], ["--deep"]], ids=["sleep", "deep sleep"])
def test_a_constructor_can_wake_the_program(library, flags):
    with Machine() as machine:
        client = machine.start("a")
        client.define(PROGRAM)
        address = client("allocate(4 * MIB, 3)")
        machine.do("sleep", *flags, "a")
        assert client(f"in_constructor({library!r}, lambda: read({address}, MIB))") == [3]


def test_a_sleep_waits_until_a_library_has_been_loaded(library):
    with Machine() as machine:
        client = machine.start("a", "--timeout=100ms")
        client.define(PROGRAM)
        address = client("allocate(4 * MIB, 3)")
        body = f"print(0, flush=True) or input() and read({address}, MIB)"
        assert client(f"in_constructor({library!r}, lambda: {body})") == 0
        assert "loading of a library has not ended in time" in machine.vmm("sleep", "a").stderr
        assert client("go on") == [3]
        machine.insist("sleep", "a")


@pytest.mark.stand_in
def test_a_constructor_can_call_the_driver_once_a_sleep_has_begun(library):
    with Machine() as machine:
        client = machine.start("a")
        client.define(PROGRAM)
        address = client("allocate(4 * MIB, 3)")
        client.define("stand_in = ctypes.CDLL(os.environ['VMM_RUN_DRIVER'])")
        client("stand_in.cuda_stand_in_hold_call(1)")
        sleep = machine.spawn(COMMAND, "sleep", "a")
        wait_until(lambda: client("stand_in.cuda_stand_in_is_call_held()"))
        body = f"(stand_in.cuda_stand_in_release_call(), read({address}, MIB))[1]"
        assert client(f"in_constructor({library!r}, lambda: {body})") == [3]
        assert sleep.wait() == 0
