"""The check of the shim's table of driver functions finds each kind of fault."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[4]
TABLE = "shim/driver_functions.hpp"


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (TABLE, "^", "", None),
        ("cuda.h", "^", "CUresult CUDAAPI cuNew(CUdeviceptr p);", "cuNew of . is neither handled"),
        ("cudaGL.h", "^", "#define cuGLInit __CUDA_API_PTSZ(cuGLInit_v2)", "cuGLInit_v2 of ."),
        ("cudaTypedefs.h", "^", "(*PFN_cuInit_v2000)(*PFN_cuInit_v14000)", "cuInit has more vers"),
        ("cuda.h", r"cuInit\(", "cuInit(float a, float b, float c", "cuInit has more parameters"),
        ("cuda.h", "cuGLInit", "", "cuGLInit is in the table, but not in ."),
        (TABLE, "::forwarded, R", "::handled, R", "is listed as handled, but has no handler"),
        (TABLE, "::handled, R", "::forwarded, R", "is listed as forwarded, but has a handler"),
        ("shim/cuda_dispatch.cpp", r"\w+_handlers\(\)", "", "but has no handler"),
        (TABLE, " cuMemAlloc_v2", "", "a handler for cuMemAlloc_v2, which is not in the table"),
        (TABLE, " cuGLInit", " cuGLInit cuGLInit", "cuGLInit is listed twice"),
        (TABLE, r"\n\n( *//.*\n)+(?= *\{Need)", "\n", "gives no reason"),
    ],
)
def test_a_fault_is_named(tmp_path, file, old, new, message):
    shutil.copytree(ROOT / "tools/vmm/shim", tmp_path / "shim")
    for api in ("", "EGL", "GL", "Profiler", "VDPAU"):
        (tmp_path / f"cuda{api}.h").touch()
        (tmp_path / f"cuda{api}Typedefs.h").touch()
    names = " ".join(re.findall(r'R"\(([^)]*)\)"', (tmp_path / TABLE).read_text())).split()
    (tmp_path / "cuda.h").write_text("".join(f"CUresult CUDAAPI {name}();\n" for name in names))
    (tmp_path / file).write_text(re.sub(old, new, (tmp_path / file).read_text(), count=1))

    command = [sys.executable, ROOT / ".ci/check_driver_functions.py", "--shim=shim", "."]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if message is None:
        assert (result.returncode, result.stdout) == (0, "")
    else:
        assert result.returncode == 1
        assert message in result.stdout
