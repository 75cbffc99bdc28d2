"""One use of every call and every callback, for the sweeps that disturb each in turn."""

import itertools
import mmap
from collections.abc import Callable, Iterator

import vmm

SIZE = 1 << 16
TAGS = ("first", "second")


class Scenario:
    """Each callback calls `disturb(name)` halfway through."""

    def __init__(self, disturb: Callable[[str], object] = lambda name: None) -> None:
        self.disturb: Callable[[str], object] = lambda name: None
        self.quota = vmm.Quota()
        self.hooks: dict[str, list[str]] = {tag: [] for tag in TAGS}
        self.open_ranges = 0
        self.host = mmap.mmap(-1, SIZE)
        self.arena = vmm.Arena(
            backend="host",
            quota=self.quota,
            threads=1,
            on_progress=lambda done, total: self.disturb("on_progress"),
            tracer=(lambda name: self.trace("begin", 1), lambda: self.trace("end", -1)),
        )
        self.buffers = [self.arena.allocate(SIZE, tag) for tag in TAGS]
        for value, buffer in enumerate(self.buffers, 1):
            buffer.fill(value)
            self.configure(buffer.tag)
        self.needed_bytes = self.quota.used()
        self.disturb = disturb

    def configure(self, tag: str) -> None:
        self.arena.configure(
            tag,
            before_unmap=lambda: self.hook(tag, "before_unmap"),
            after_remap=lambda: self.hook(tag, "after_remap"),
        )

    def hook(self, tag: str, name: str) -> None:
        self.disturb(name)
        self.hooks[tag].append(name)

    def trace(self, name: str, change: int) -> None:
        self.disturb(name)
        self.open_ranges += change

    def find_unused(self) -> list[tuple[int, int]]:
        self.disturb("find_unused")
        return []

    def wait_until_backup_is_gone(self) -> None:
        """A pause that takes back a backup on its way out pins nothing, so it traces less."""
        self.arena.drop_backups("first")

    def run_blocking_calls(self) -> None:
        self.arena.prepare(find_unused=self.find_unused)
        self.arena.pause(find_unused=self.find_unused)
        self.arena.resume("first")
        self.wait_until_backup_is_gone()
        self.arena.swap("first", "second", find_unused=self.find_unused)
        self.arena.resume()

    def run_transfers(self) -> None:
        self.arena.pause_async().wait()
        transfer = self.arena.resume_async("first", order=self.buffers[:1])
        transfer.block(0, self.buffers[0])
        transfer.wait()
        self.wait_until_backup_is_gone()
        self.arena.swap_async("first", "second").wait()

    def run_offloading(self) -> None:
        self.arena.offload("first")
        self.arena.offload_range(self.buffers[1])
        self.arena.resume_range(self.buffers[0])
        self.arena.resume()

    def run_other_calls(self) -> None:
        self.configure("first")
        buffer = self.arena.allocate(SIZE, "scratch")
        buffer.write(buffer.read(0, 8))
        buffer.fill(0)
        buffer.__dlpack__()
        self.arena.freeze("scratch")
        self.arena.unfreeze("scratch")
        self.arena.load(buffer, 8, lambda offset, size: bytes(size))
        self.arena.save_ahead("scratch")
        self.arena.release("scratch", 1)
        self.arena.move_backups("scratch", "host")
        self.arena.read_backup(buffer, 16)
        self.arena.resume("scratch")
        buffer.free()
        self.arena.allocate(SIZE, "scratch", stream=0).free(stream=0)
        with self.arena.device.register_host(self.host):
            self.arena.device.synchronize()
        self.arena.drop_backups()
        self.arena.trim()
        self.arena.to_json()
        vmm.Arena(backend="host", quota=vmm.Quota(parent=self.quota)).allocate(1)

    def check(self) -> None:
        """No byte and no hook was lost, and no memory is held beyond the two buffers."""
        self.disturb = lambda name: None
        self.arena.resume()
        for value, buffer in enumerate(self.buffers, 1):
            assert buffer.read() == bytes([value]) * SIZE
        for calls in self.hooks.values():
            assert calls == ["before_unmap", "after_remap"] * (len(calls) // 2)
        assert self.open_ranges == 0
        self.arena.device.synchronize()
        self.arena.trim()
        assert self.arena.stats().live_buffers == len(self.buffers)
        assert self.arena.stats().offloaded_bytes == 0
        assert self.quota.used() == self.needed_bytes
        self.host.close()  # It refuses while it is registered.


def callbacks_of(run: Callable[[Scenario], None]) -> list[str]:
    names: list[str] = []
    run(Scenario(names.append))
    return names


class AtCall:
    """A function that runs `action` at one of its calls, counted from 0."""

    def __init__(self, number: int, action: Callable[[], object]) -> None:
        self.calls_left = number + 1
        self.action = action

    def __call__(self, *_: object) -> None:
        self.calls_left -= 1
        if self.calls_left == 0:
            self.action()

    def has_run(self) -> bool:
        return self.calls_left <= 0


def at_each_call(action: Callable[[], object]) -> Iterator[AtCall]:
    """An `AtCall` for each call in turn, up to the first that its run does not reach.

    The calls cannot be counted beforehand, since a transfer traces a wait only if it has to wait.
    """
    for number in itertools.count():
        step = AtCall(number, action)
        yield step
        if not step.has_run():
            break
    assert number > 10
