"""The names and the version of the installed packages."""

import ctypes
import importlib.metadata
import re
import subprocess
from pathlib import Path

import pytest

import vmm

HERE = Path(__file__).parent


def test_vmm_has_the_names_that_it_lists_and_no_others():
    found = {name for name in vars(vmm) if not name.startswith("_")}
    assert found - {"cupy", "torch", "vllm"} == set(vmm.__all__)


def test_every_version_is_the_one_in_cmake():
    cmake = (HERE.parents[2] / "CMakeLists.txt").read_text()
    version = re.search(r"project\(vmm VERSION ([0-9.]+)", cmake)[1]
    library = ctypes.CDLL(Path(vmm.__file__).with_name("libvmm.so"))
    library.vmm_version.restype = ctypes.c_char_p
    assert library.vmm_version().decode() == version
    assert importlib.metadata.version("gpu-vmm") == version
    assert importlib.metadata.version("vmm-torch-memory-saver") == version


@pytest.mark.parametrize("call", ["vmm_arena_create", "vmm_process_arena"])
def test_a_c_program_of_another_release_is_told_to_rebuild(call: str, tmp_path: Path) -> None:
    folder = Path(vmm.__file__).parent
    header = re.sub(r'(VMM_HEADER_VERSION) ".*"', r'\1 "0.0.1"', (folder / "vmm.h").read_text())
    program = f"""
        #include <stdio.h>
        int main(void) {{
          vmm_arena* arena = NULL;
          if ({call}(0, NULL, &arena) != VMM_UNAVAILABLE || arena != NULL) return 1;
          fputs(vmm_last_error()->message, stdout);
        }}"""
    (tmp_path / "main.c").write_text(header + program)
    flags = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lvmm"]
    subprocess.run(["cc", "main.c", *flags], cwd=tmp_path, check=True)
    message = subprocess.check_output([tmp_path / "a.out"], text=True)
    assert re.search(r"release 0\.0\.1, but has loaded libvmm [0-9.]+: rebuild", message)


def test_no_install_fetches_a_package_by_one_of_our_names():
    assert not importlib.metadata.requires("vmm-torch-memory-saver")
    assert importlib.metadata.requires("gpu-vmm") == [
        'safetensors>=0.6; extra == "torch"',
        'torch>=2.10; extra == "torch"',
    ]
