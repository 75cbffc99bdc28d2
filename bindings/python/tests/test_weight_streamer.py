"""Layers that share device memory, and have their bytes only during a use."""

import ctypes
import gc
import itertools
import os
import random
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FrameType

import pytest
from scenario import AtCall

import vmm

SIZE = 1 << 16
WEIGHTS = [random.Random(seed).randbytes(SIZE) for seed in range(4)]
SPEEDS = vmm.StreamingSpeeds(link=1e9, unpack=1e10, file=1e8)


def layer_of(data: object = None, **source: object) -> vmm.StreamedLayer:
    return vmm.StreamedLayer(SIZE, [vmm.LayerPart(0, SIZE, data, **source)])


def stream(arena: vmm.Arena, layers: object = None, **options: object) -> vmm.WeightStreamer:
    """With the least budget, so that the layers share one slot."""
    layers = map(layer_of, WEIGHTS) if layers is None else layers
    options = {"device_bytes": 0, "speeds": SPEEDS} | options
    return vmm.WeightStreamer(arena, "weights", layers, **options)


def bytes_in_use(streamer: vmm.WeightStreamer, layer: int) -> bytes:
    with streamer.use(0, layer):
        streamer.arena.device.synchronize()
        return ctypes.string_at(streamer.data(layer), SIZE)


def check_a_pass(streamer: vmm.WeightStreamer) -> None:
    assert [bytes_in_use(streamer, layer) for layer in range(streamer.layer_count())] == WEIGHTS


def places(streamer: vmm.WeightStreamer) -> set[str]:
    return {streamer.place(layer) for layer in range(streamer.layer_count())}


def test_layers_have_their_bytes_in_any_order_and_under_any_budget(arena: vmm.Arena) -> None:
    streamer = stream(arena)
    stats, address = streamer.stats(), streamer.data(2)
    assert stats.device_bytes == stats.least_device_bytes == arena.stats().resident_bytes
    assert (stats.speeds, places(streamer)) == (SPEEDS, {"host"})
    for layer in (0, 1, 1, 3, 2, 0):
        assert bytes_in_use(streamer, layer) == WEIGHTS[layer]
    streamer.set_layer_seconds([0.001, "1ms", "2ms", 0])
    streamer.set_budget("1GiB")
    assert (places(streamer), streamer.data(2)) == ({"resident"}, address)
    check_a_pass(streamer)


@pytest.mark.gpu
def test_layers_have_their_bytes_on_a_gpu_before_and_after_a_pause() -> None:
    arena, other_arena = vmm.Arena(backend="gpu"), vmm.Arena(backend="gpu")
    streamer = stream(arena, speeds=None)
    for layer in (0, 1, 3, 2):
        with streamer.use(0, layer):
            copy = stream(other_arena, [layer_of(streamer.data(layer))])
        assert copy.read(0) == WEIGHTS[layer]
        arena.pause()
        arena.resume()


def test_parts_come_from_memory_and_from_files(arena: vmm.Arena, tmp_path: Path) -> None:
    buffer, path = arena.allocate(8), tmp_path / "weights"
    buffer.write(b"deviceXY")
    path.write_bytes(b"..file")
    parts = [
        vmm.LayerPart(0, 6, buffer),
        vmm.LayerPart(6, 2, buffer.data + 6),
        vmm.LayerPart(9, 4, bytearray(b"host")),
        vmm.LayerPart(13, 4, file=path, file_offset=2),
        vmm.LayerPart(17, 4, file=lambda offset, size: b".read"[offset:][:size], file_offset=1),
    ]
    streamer = stream(arena, [vmm.StreamedLayer(22, parts)])
    assert streamer.read(0) == b"deviceXY\0hostfileread\0"
    assert streamer.read(0, 9, 4) == b"host"


def test_slots_and_resident_layers_can_be_used_together(arena: vmm.Arena) -> None:
    kinds = [{}, {}, {}, {"slot": 1}, {"slot": 1}, {"slot": 1}, {"always_resident": True}]
    streamer = stream(
        arena, [vmm.StreamedLayer(SIZE, layer_of(WEIGHTS[0]).parts, **k) for k in kinds]
    )
    assert streamer.place(6) == "resident"
    with streamer.use(0, 0), streamer.use(0, 3), streamer.use(0, 6):
        with pytest.raises(vmm.InvalidState, match="in use"):
            streamer.use(0, 1)
        assert streamer.read(1) == WEIGHTS[0]


def test_a_streamed_tag_pauses_between_uses(arena: vmm.Arena) -> None:
    streamer = stream(arena)
    with streamer.use_in_replay(0), pytest.raises(vmm.InvalidState, match="weights"):
        arena.pause()
    streamer.forget_graphs()
    arena.pause()
    with pytest.raises(vmm.InvalidState, match="paused"):
        streamer.use(0, 0)
    arena.resume()
    check_a_pass(streamer)


def test_tune_runs_a_pass_and_raises_what_that_raises(arena: vmm.Arena) -> None:
    streamer, passes = stream(arena), []
    with pytest.raises(ZeroDivisionError):
        streamer.tune(lambda: 1 / 0)
    streamer.tune(lambda: passes.append(check_a_pass(streamer)))
    assert len(passes) == 1
    check_a_pass(streamer)


def test_a_budget_that_is_too_small_changes_nothing(arena: vmm.Arena) -> None:
    with pytest.raises(vmm.OutOfMemory):
        stream(arena, device_bytes=1)
    assert arena.stats().live_buffers == 0
    streamer = stream(arena)
    with pytest.raises(vmm.OutOfMemory):
        streamer.set_budget(streamer.stats().least_device_bytes, host_bytes=0)
    check_a_pass(streamer)


def test_mistakes_are_named(arena: vmm.Arena) -> None:
    streamer, small = stream(vmm.Arena(backend="host")), arena.allocate(8)
    for mistake, words in [
        (lambda: stream(arena, [layer_of()]), "either data or a file"),
        (lambda: stream(arena, [layer_of(WEIGHTS[0], file="weights")]), "either data or a file"),
        (lambda: stream(arena, [layer_of(b"short")]), "only 5 bytes"),
        (lambda: stream(arena, [layer_of(small)]), "only 8 bytes"),
        (lambda: stream(arena, [vmm.StreamedLayer(1, layer_of(WEIGHTS[0]).parts)]), "outside"),
        (lambda: stream(arena, layer_seconds=[1]), "1 times for 4 layers"),
        (lambda: streamer.set_layer_seconds([1]), "layer"),
        (lambda: streamer.use(0, 4), "layer"),
        (lambda: streamer.use(1, 0), "null stream"),
        (lambda: streamer.data(-1), "between"),
        (lambda: streamer.read(-1), "no layer"),
        (lambda: streamer.read(0, 1, "1TiB"), "not within"),
    ]:
        with pytest.raises(vmm.InvalidArgument, match=words):
            mistake()
    assert arena.stats().live_buffers == 1
    check_a_pass(streamer)


def test_a_failure_of_each_read_in_turn_is_raised_and_leaves_nothing(arena: vmm.Arena) -> None:
    for number in itertools.count():
        step = AtCall(number, lambda: 1 / 0)

        def read(offset: int, size: int, step: Callable[[], None] = step) -> bytes:
            step()
            return b"".join(WEIGHTS)[offset : offset + size]

        layers = [layer_of(file=read, file_offset=layer * SIZE) for layer in range(4)]
        try:
            streamer = stream(arena, layers)
            break
        except ZeroDivisionError:
            assert arena.stats().live_buffers == 0
    assert number >= 4
    assert [streamer.read(layer) for layer in range(4)] == WEIGHTS


@pytest.mark.isolated
def test_a_function_that_stands_in_for_a_file_is_let_go(arena: vmm.Arena) -> None:
    layers = [layer_of(file=lambda offset, size: bytes(size))] * 2
    function = weakref.ref(layers[0].parts[0].file)
    stream(arena, layers).close()
    del layers
    while function() is not None:  # The time limit of an isolated test ends this.
        time.sleep(0.001)


def test_a_closed_streamer_refuses_calls_and_its_use_lives_on(arena: vmm.Arena) -> None:
    streamer = stream(arena)
    address, use = streamer.data(1), streamer.use(0, 1)
    streamer.close()
    streamer.close()
    for call in (streamer.stats, lambda: streamer.use(0, 1), lambda: streamer.read(1)):
        with pytest.raises(vmm.InvalidState, match="closed"):
            call()
    arena.device.synchronize()
    assert ctypes.string_at(address, SIZE) == WEIGHTS[1]
    use.end()
    use.end()
    assert arena.stats().live_buffers == 0


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_owners_go_in_any_order_and_on_any_thread(order: tuple[int, ...]) -> None:
    quota = vmm.Quota()
    owners = {0: vmm.Arena(backend="host", quota=quota)}
    owners[1] = stream(owners[0])
    owners[2] = owners[1].use(0, 0)
    with ThreadPoolExecutor(1) as pool:
        for index in order:
            pool.submit(owners.__delitem__, index).result()
    assert quota.used() == 0


def test_a_hook_that_refers_to_the_streamer_does_not_keep_it() -> None:
    quota = vmm.Quota()
    streamer = stream(vmm.Arena(backend="host", quota=quota))
    streamer.arena.configure("weights", after_remap=streamer.stats)
    del streamer
    gc.collect()
    assert quota.used() == 0


@pytest.mark.isolated
def test_threads_get_the_right_bytes_or_an_error(arena: vmm.Arena) -> None:
    streamer = stream(arena)

    def use(layer: int) -> None:
        assert bytes_in_use(streamer, layer) == WEIGHTS[layer]

    def read(layer: int) -> None:
        assert streamer.read(layer) == WEIGHTS[layer]

    def change(layer: int) -> None:
        streamer.set_budget(layer * (4 << 20))

    def sleep(layer: int) -> None:
        arena.pause()
        arena.resume()

    def repeat(call: Callable[[int], None]) -> None:
        for layer in [0, 1, 2, 3] * 3:
            while True:
                try:
                    call(layer)
                    break
                except vmm.InvalidState:
                    time.sleep(0.001)

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(repeat, [use, use, read, change, sleep]))
    check_a_pass(streamer)


@pytest.mark.isolated
def test_ctrl_c_around_each_call_in_turn_leaves_no_use_open(arena: vmm.Arena) -> None:
    streamer, package = stream(arena), os.path.dirname(vmm.__file__)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in itertools.count():
        step = AtCall(number, lambda: signal.raise_signal(signal.SIGINT))

        def profile(
            frame: FrameType, event: str, _: object, step: Callable[[], None] = step
        ) -> None:
            if event in ("c_call", "c_return") and frame.f_code.co_filename.startswith(package):
                step()

        try:
            sys.setprofile(profile)
            bytes_in_use(streamer, 0)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert bytes_in_use(streamer, 1) == WEIGHTS[1]
    assert number > 4


@pytest.mark.isolated
def test_a_forked_child_leaves_the_layers_alone(arena: vmm.Arena) -> None:
    streamer = stream(arena)
    use = streamer.use(0, 0)
    if (child := os.fork()) == 0:
        status = 1
        try:
            with pytest.raises(vmm.Error, match="fork"):
                streamer.use(0, 0)
            del use
            streamer.close()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    use.end()
    check_a_pass(streamer)


def test_the_interpreter_exits_quietly_during_a_use() -> None:
    script = """
import sys, vmm
layers = [vmm.StreamedLayer(8, [vmm.LayerPart(0, 8, file=lambda offset, size: bytes(size))])] * 3
streamer = vmm.WeightStreamer(vmm.Arena(backend="host"), "weights", layers, device_bytes=0)
sys.use = streamer.use(0, 1)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
