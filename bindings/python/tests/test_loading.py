"""However libvmm is asked for, a process has one copy of it."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vmm

FOLDER = Path(vmm.__file__).parent
BINDINGS = Path(__file__).parents[2]

PRELUDE = """
import ctypes, sys, vmm
def copies():
    mappings = [line.split() for line in open("/proc/self/maps") if "/libvmm.so" in line]
    files = [each[-1] for each in mappings if "x" in each[1]]
    return sum(b"vmm_last_error" in open(file, "rb").read() for file in files)
"""
WAYS = {
    "python": "vmm.built_backend()",
    "file": f"ctypes.CDLL({str(FOLDER / 'libvmm.so')!r}).vmm_version()",
    "soname": f"ctypes.CDLL({str(FOLDER / 'libvmm.so.0')!r}).vmm_version()",
    "drop_in": "assert ctypes.CDLL(sys.argv[1]).load()",
}


@pytest.fixture(scope="module")
def finder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The drop-in's code that finds libvmm, on its own, since the whole of it needs a GPU first."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "vmm").symlink_to(FOLDER)
    source = folder / "finder.c"
    header = BINDINGS / "torch_memory_saver/src/libraries.h"
    source.write_text(f'#include "{header}"\nint load(void) {{ return load_libvmm(); }}\n')
    flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", f"-I{BINDINGS}/c/include", "-ldl"]
    subprocess.run(["cc", source, *flags, "-o", folder / "finder.so"], check=True)
    return folder / "finder.so"


def copies_after(finder: Path, *statements: str) -> list[int]:
    script = PRELUDE + "".join(f"{each}\nprint(copies())\n" for each in statements)
    done = subprocess.run(
        [sys.executable, "-c", script, finder], stdout=subprocess.PIPE, check=True
    )
    return [int(line) for line in done.stdout.split()]


def test_importing_the_package_does_not_load_the_library(finder: Path) -> None:
    assert copies_after(finder, "vmm.ProgressBar()", "vmm.gpu_count()") == [0, 1]


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(WAYS, 2)))
def test_two_ways_to_load_the_library_share_one_copy(finder: Path, first: str, second: str) -> None:
    assert copies_after(finder, WAYS[first], WAYS[second]) == [1, 1]


@pytest.mark.parametrize("way", ["python", "drop_in"])
def test_a_library_that_the_program_has_loaded_is_used(
    finder: Path, way: str, tmp_path: Path
) -> None:
    installed = shutil.copy(FOLDER / "libvmm.so", tmp_path / "libvmm.so.0")
    assert copies_after(finder, f"ctypes.CDLL({str(installed)!r})", WAYS[way]) == [1, 1]


def test_two_installations_that_are_loaded_by_path_are_two_copies(
    finder: Path, tmp_path: Path
) -> None:
    other = shutil.copy(FOLDER / "libvmm.so", tmp_path)
    assert copies_after(finder, f"ctypes.CDLL({str(other)!r})", WAYS["file"]) == [1, 2]
