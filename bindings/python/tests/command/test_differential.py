"""A random program must see the same plain, under `vmm run`, and under it with sleeps.

docs/contributing.md says how to choose the seeds and the length, and how to reduce a failure.
"""

import itertools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from differential import allowed, runs, traces
from programs import COMMAND, Machine, needs_command

pytestmark = [needs_command, pytest.mark.gpu]

HERE = Path(__file__).parent
SEEDS = [int(seed) for seed in os.environ.get("VMM_DIFFERENTIAL_SEEDS", "").split(",") if seed]
STEPS = os.environ.get("VMM_DIFFERENTIAL_STEPS")
SECONDS = float(os.environ.get("VMM_DIFFERENTIAL_SECONDS", "0"))
ON_STAND_IN = "VMM_CUDA_STAND_IN" in os.environ

takes_its_time = pytest.mark.time_limit(SECONDS + 3 * runs.SECONDS_FOR_A_RUN * max(1, len(SEEDS)))


def seeds(default):
    """Those that were chosen, and then further ones until the time is over."""
    deadline = time.monotonic() + SECONDS
    yield from (chosen := SEEDS or [default])
    further = itertools.count(max(chosen) + 1)
    yield from itertools.takewhile(lambda _: time.monotonic() < deadline, further)


def check_agreement(default_seed, options=(), **variables):
    for seed in seeds(default_seed):
        arguments = [str(seed), *options, *([f"--steps={STEPS}"] if STEPS else [])]
        with Machine(**variables) as machine:
            results = runs.run_three_ways(arguments, machine.environment, COMMAND)
        if complaints := runs.complaints(results):
            pytest.fail(f"python -m differential {' '.join(arguments)}\n{complaints}", False)
        trace, sleeps = results["plain"].trace, results["with sleeps"].sleeps
        print(f"seed {seed}: {len(traces.parse(trace))} calls agree, with {sleeps} sleeps")
        assert "-> 0 crc=" in trace
        assert sleeps > 0


@takes_its_time
def test_a_random_program_sees_the_driver():
    check_agreement(0, ["--steps=150"] if ON_STAND_IN else [])


@takes_its_time
@pytest.mark.stand_in
def test_a_random_program_sees_two_devices_with_peer_access():
    check_agreement(1, VMM_CUDA_STAND_IN_DEVICES="2")


@takes_its_time
@pytest.mark.stand_in
def test_a_random_program_sees_two_devices_without_peer_access():
    options = ["--steps=150", "--kinds", "*peer*", "*context*", "allocate:*", "free", "copy"]
    check_agreement(2, options, VMM_CUDA_STAND_IN_DEVICES="2", VMM_CUDA_STAND_IN_PEERS="0")


@takes_its_time
def test_a_random_program_sees_the_driver_while_its_memory_overflows():
    """Its steps leave out the memory that has to be on the device, for which there is no room."""
    kinds = ["allocate:p*", "allocate:mapped", "allocate_large:*", "allocate_from_pool", "free"]
    kinds += [
        "fill",
        "copy",
        "write",
        "read",
        "run_kernel",
        "ask_*",
        "capture_work",
        "launch_graph",
    ]
    kinds += ["create_handle", "release_handle", "map_handles", "restrict_access", "trim_pool"]
    options = ["--limit=24m", "--overflow=2g"]
    for seed in seeds(3):
        arguments = [str(seed), "--kinds", *kinds, *([f"--steps={STEPS}"] if STEPS else [])]
        with Machine() as machine:
            plain = runs.run(arguments, machine.environment)
            ours = runs.run_with_sleeps(arguments, machine.environment, COMMAND, options)
        if complaints := runs.complaints({"plain": plain, "with an overflow": ours}):
            pytest.fail(f"python -m differential {' '.join(arguments)}\n{complaints}", False)
        assert STEPS or re.search(rf"cuMemAlloc_v2\(&plain@\d+, {258 << 20}\) -> 0", ours.trace)


def test_the_differences_that_are_allowed_are_those_of_the_manual():
    manual = (HERE.parents[3] / "docs/command.md").read_text()
    section = manual.split("\n## Differences from the driver\n")[1].split("\n## ")[0]
    assert sorted(re.findall(r"^\| `([^`]+)` \|", section, re.MULTILINE)) == sorted(allowed.RULES)


def test_an_allowed_difference_excuses_nothing_else():
    def name_of(buffer, found):
        call = f"main cuPointerGetAttributes(2, {{MAPPED IS_HW_DECOMPRESS_CAPABLE}}, _, {buffer})"
        return allowed.name_of(traces.Disagreement(1, "ask", call, "0 1:4 1:4", found))

    assert name_of("plain@1", "0 1:4 0:4") == "decompression"
    assert name_of("plain@1", "0 0:4 0:4") is None
    assert name_of("plain@1", "1") is None
    assert name_of("mapped@1", "0 1:4 0:4") is None


@pytest.mark.stand_in
def test_a_faulty_shim_is_caught(tmp_path):
    folders = map(Path, os.environ["LD_LIBRARY_PATH"].split(":"))
    driver = next(path for each in folders if (path := each / "libcuda.so.1").exists())
    # A library records the soname of what it links, so this one lends it the driver's path.
    cc = ["cc", "-shared", "-fPIC", "-Wl,--no-as-needed", "-o"]
    subprocess.run([*cc, tmp_path / "path.so", "-xc", os.devnull, f"-Wl,-h,{driver}"], check=True)
    sources = [HERE / "faulty_shim.c", tmp_path / "path.so", f'-DDRIVER="{driver}"', "-ldl"]
    subprocess.run([*cc, tmp_path / "libcuda.so.1", *sources], check=True)

    kinds = ["allocate:plain", "read", "ask_address_range", "misuse:free_twice:*"]
    arguments = ["0", "--steps=60", "--kinds", *kinds]
    plain = runs.run(arguments, os.environ)

    def complaints(fault):
        environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "FAULT": fault}
        return runs.complaints({"plain": plain, "faulty": runs.run(arguments, environment)})

    assert complaints("none") == ""
    assert re.search(r"cuMemcpyAsync.* -> 0 crc=\w+, but 0 crc=", complaints("bytes"))
    assert re.search(r"cuMemGetAddressRange_v2.* -> 0 .*, but 0 ", complaints("answer"))
    assert re.search(r"cuMemFree_v2.* -> 1, but 0", complaints("status"))
    assert re.search(r"status -6 in step \d+ misuse:free_twice", complaints("crash"))


SUITE = """
import ctypes, os, time

def test_passes():
    time.sleep(0.5 if "VMM_RUN_NAME" in os.environ else 0)

def test_fails_anyway():
    assert False

def test_crashes_under_vmm():
    if "VMM_RUN_NAME" in os.environ:
        os.abort()

def test_fails_under_vmm():
    assert "VMM_RUN_NAME" not in os.environ

assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
"""


def test_a_suite_is_compared_test_by_test(tmp_path):
    (tmp_path / "test_theirs.py").write_text(SUITE)
    with Machine(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1") as machine:
        command = [sys.executable, HERE / "compare_suite.py", f"--vmm={COMMAND}", "--", "-q"]
        result = subprocess.run(
            command, cwd=tmp_path, env=machine.environment, capture_output=True, text=True
        )
    assert result.returncode == 1
    assert result.stdout.splitlines()[-3:] == [
        "2 of 3 pass only without vmm, and 0 were not reached",
        "  crashed: test_theirs.py::test_crashes_under_vmm",
        "  failed: test_theirs.py::test_fails_under_vmm",
    ]
    assert re.search(r"^[1-9]\d* sleeps", result.stdout, re.MULTILINE)
