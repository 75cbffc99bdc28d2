"""Uses the installed wheels under glibc 2.28 and GCC 7's C++ runtime. .ci/bindings.sh starts it."""

import ctypes
import os
import re
import tempfile
from pathlib import Path

import vmm

package = Path(vmm.__file__).parent
libraries = [*package.rglob("*.abi3.so"), *package.parent.glob("*.abi3.so")]
assert len(libraries) >= 4
for library in libraries:
    ctypes.CDLL(str(library), os.RTLD_NOW)

assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
maps = Path("/proc/self/maps").read_text()
assert set(re.findall(r"libstdc\+\+\S*", maps)) == {"libstdc++.so.6.0.24"}

# Threads, files and exceptions use both the system's C++ runtime and the parts that are linked in.
with tempfile.TemporaryDirectory() as directory:
    arena = vmm.Arena(backend="host", quota=vmm.Quota("8MiB"))
    arena.configure("weights", storage="disk", directory=directory)
    weights = arena.allocate("8MiB", "weights")
    weights.write(b"kept")
    arena.pause()
    arena.resume_async().wait()
    assert bytes(weights.read(size=4)) == b"kept"
    try:
        arena.allocate("8MiB", "weights")
    except vmm.OutOfMemory:
        pass
    else:
        raise AssertionError("the quota was exceeded")
