"""Gives back all of the process's device memory, with its CUDA contexts.

Any call of vmm that needs the driver ends the sleep first. Until then the program must make no
other call of CUDA: most wait until the sleep has ended.
"""

import atexit
import contextlib
import gc
import io

from ._errors import Error
from ._library import native

# The packages whose objects call the driver when they are destroyed.
_GPU_PACKAGES = frozenset(("cuda", "cupy", "cupy_backends", "torch", "vmm"))


def begin(afterwards: int = 0) -> None:
    """Does nothing in a deep sleep. After a failure the process goes on with its contexts.

    `afterwards` is the address of a C function, which runs before the GIL is taken again.
    """
    # Each time, so that it runs before the handlers of all that has been imported by now.
    atexit.unregister(_end_at_exit)
    atexit.register(_end_at_exit)
    native.begin_deep_sleep(afterwards)


def end() -> None:
    """Does nothing outside a deep sleep. After `OutOfMemory` it can be tried again."""
    native.end_deep_sleep()


def is_asleep() -> bool:
    return native.is_in_deep_sleep()


def _end_at_exit() -> None:
    """Without room for the contexts, the destructors that would wait for them must not run."""
    try:
        end()
    except Error:
        tracked = gc.get_objects()
        everything = (*tracked, *gc.get_referents(*tracked))
        kinds = {kind for kind in set(map(type, everything)) if _is_from_gpu_package(kind)}
        native.keep_for_good([each for each in everything if type(each) in kinds])
        # What is kept may refer to open files, which then are never closed.
        for file in [each for each in tracked if issubclass(type(each), io.IOBase)]:
            with contextlib.suppress(OSError, ValueError):
                file.flush()


def _is_from_gpu_package(kind: type) -> bool:
    modules = (str(getattr(base, "__module__", "")) for base in kind.__mro__)
    return any(module.partition(".")[0] in _GPU_PACKAGES for module in modules)
