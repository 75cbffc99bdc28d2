#!/usr/bin/env python3
"""Measures the processor time of compiling one file, beside that of the usual standard headers.

Further arguments go to the compiler, which is $CXX or g++:
    compile_time.py -O2 -DVMM_BACKEND_CUDA -I/usr/local/cuda/include
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

INCLUDE = Path(__file__).resolve().parent.parent / "include"
ROUNDS = 5

STANDARD_HEADERS = (
    "algorithm array chrono functional iostream map memory mutex optional string thread vector"
)
BASELINE = "".join(f"#include <{name}>\n" for name in STANDARD_HEADERS.split())
USES_AN_ARENA = """#include <vmm/vmm.hpp>
void use() {
  vmm::PausableArena arena{vmm::Device<vmm::DefaultBackend>{0}};
  arena.configure("kv", {.contents = vmm::Contents::discard});
  const vmm::Buffer buffer = arena.allocate(1, "kv");
  arena.pause();
  arena.resume();
}"""
MAPS_MEMORY = """#include <vmm/default_backend.hpp>
#include <vmm/raw_allocation.hpp>
#include <vmm/reservation.hpp>
void use() {
  const vmm::Device<vmm::DefaultBackend> gpu{0};
  const auto mapping = vmm::Reservation{gpu, 1}.map(0, vmm::RawAllocation{gpu, 1});
}"""
COMPILED = "#define VMM_COMPILED\n"


def seconds_to_compile(source: str) -> float:
    """User and system time, which a busy machine changes less than it does the elapsed time."""
    command = [os.environ.get("CXX", "g++"), "-std=c++20", f"-I{INCLUDE}", *sys.argv[1:]]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryDirectory() as folder:
        output = f"{folder}/file.o"
        subprocess.run(
            [*command, "-xc++", "-c", "-", "-o", output], input=source.encode(), check=True
        )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    # In turns, since the speed of a shared machine drifts.
    rounds = [
        (seconds_to_compile(BASELINE), seconds_to_compile(COMPILED + USES_AN_ARENA))
        for _ in range(ROUNDS)
    ]
    standard, arena = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratio = statistics.median(arena / standard for standard, arena in rounds)
    print(f"{standard:5.2f} s  the standard headers: {STANDARD_HEADERS}")
    print(
        f"{arena:5.2f} s  uses an arena, with VMM_COMPILED: {ratio:.2f} times that (target: 2)",
        flush=True,
    )
    for name, source in {
        "<vmm/implementation.hpp>": COMPILED + "#include <vmm/implementation.hpp>",
        "uses an arena, header-only": USES_AN_ARENA,
        "uses RawAllocation and Reservation, header-only": MAPS_MEMORY,
    }.items():
        print(f"{seconds_to_compile(source):5.2f} s  {name} (one sample)", flush=True)


if __name__ == "__main__":
    main()
