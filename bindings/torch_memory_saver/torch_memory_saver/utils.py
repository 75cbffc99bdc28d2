import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

PRELOAD_STEM = "torch_memory_saver_hook_mode_preload"


def get_binary_path_from_package(stem: str) -> Path:
    path = Path(__file__).parent.with_name(f"{stem}.abi3.so")
    if not path.is_file():
        raise RuntimeError(f"torch_memory_saver has no library {path}")
    return path


@contextlib.contextmanager
def change_env(key: str, value: str) -> Iterator[None]:
    before = os.environ.get(key)
    os.environ[key] = value
    try:
        yield
    finally:
        os.environ.pop(key, None)
        if before is not None:
            os.environ[key] = before


@contextlib.contextmanager
def configure_subprocess() -> Iterator[None]:
    """Processes that are started inside have the library preloaded."""
    libraries = str(get_binary_path_from_package(PRELOAD_STEM)), os.environ.get("LD_PRELOAD")
    with change_env("LD_PRELOAD", ":".join(filter(None, libraries))):
        yield
