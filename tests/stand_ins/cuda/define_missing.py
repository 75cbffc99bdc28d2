"""Defines what a PyTorch wheel links and the stand-in lacks, so that the wheel can be loaded.

Usage: define_missing.py <folder that holds torch> <the stand-in's lib folder> <output folder>

The output is one library of empty functions, with a link to it under each missing library's name.
"""

import re
import subprocess
import sys
from pathlib import Path

NVIDIA_LIBRARY = re.compile(r"lib(cu|nv|nccl)")

# What a function returns, by the first pattern that its name matches. Those of the libraries that
# the stand-in implements say "not supported", so that a gap in it is an error.
RESULTS = {
    r"_*cuda[A-Z]|cu(?!File)[A-Z]": 801,
    r"cublas": 15,
    r"cu(dnn|fft|File|pti|rand|solver|sparse)|p?nccl|_*nv(rtc|shmem|JitLink)": 0,
}

# With these too, vLLM's kernels can be loaded.
LINKED_BY_VLLM = {"cublasHgemm", "cudaHostGetDevicePointer", "cudaOccupancyMaxActiveClusters"}


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def symbols(libraries, which):
    """The pairs of name and version, which may be empty."""
    listing = output_of("nm", "--dynamic", "--just-symbols", which, *libraries)
    return set(re.findall(r"^(\w+)(?:@+(\S+))?$", listing, re.MULTILINE))


def result_of(name):
    return next((result for pattern, result in RESULTS.items() if re.match(pattern, name)), None)


def main(site, stand_in, output):
    wheel = sorted(site.glob("torch/lib/*.so"))
    implemented = sorted(stand_in.glob("*.so.*"))
    defined = {name for name, _ in symbols(wheel + implemented, "--defined-only")}
    missing = {
        (name, version)
        for name, version in symbols(wheel, "--undefined-only") | {(n, "") for n in LINKED_BY_VLLM}
        if name not in defined and result_of(name) is not None
    }

    output.mkdir(parents=True, exist_ok=True)
    source, script, library = output / "missing.c", output / "missing.map", output / "missing.so"
    names = sorted({name for name, _ in missing})
    source.write_text("".join(f"long {n}(void) {{ return {result_of(n)}; }}\n" for n in names))
    # The loader wants each version to exist, and then accepts a symbol that has none.
    versions = sorted({version for _, version in missing if version})
    script.write_text("".join(f"{version} {{}};\n" for version in versions))
    output_of("cc", "-shared", "-fPIC", source, f"-Wl,--version-script={script}", "-o", library)

    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", output_of("readelf", "--dynamic", *wheel))
    for name in filter(NVIDIA_LIBRARY.match, set(needed)):
        (output / name).unlink(missing_ok=True)
        if not (stand_in / name).exists():
            (output / name).symlink_to(library.name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
