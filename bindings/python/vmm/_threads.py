from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def run_on_new_thread(call: Callable[[], T]) -> Future[T]:
    """For long waits, which in a shared pool could hold up the very work that they wait for."""
    executor = ThreadPoolExecutor(1, "vmm")
    try:
        return executor.submit(call)
    finally:
        executor.shutdown(wait=False)
