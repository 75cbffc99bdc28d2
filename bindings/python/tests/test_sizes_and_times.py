"""The forms that sizes and times can take."""

import math
from datetime import timedelta

import pytest

import vmm
from vmm._durations import seconds_of


def test_a_whole_float_is_a_size_everywhere(tmp_path):
    quota = vmm.Quota(20e9)
    arena = vmm.Arena(backend="host", quota=quota, margin=1e3, max_host_bytes=2e9)
    buffer = arena.allocate(1e3)
    buffer.write(b"ab", 1e2)
    (tmp_path / "file").write_bytes(b"0123456789cd")
    arena.load(buffer.data + 102, 2e0, tmp_path / "file", 1e1)
    assert (quota.limit(), buffer.size, buffer.read(1e2, 4e0)) == (20 * 10**9, 1000, b"abcd")
    assert type(buffer.size) is int


def test_numpy_numbers_are_sizes_and_times():
    numpy = pytest.importorskip("numpy")
    for kind in (numpy.int32, numpy.uint64, numpy.float32, numpy.float64):
        size = vmm.parse_size(kind(4096))
        assert (size, type(size), seconds_of("timeout", kind(3))) == (4096, int, 3)
    with pytest.raises(TypeError, match="not a time"):
        seconds_of("timeout", numpy.timedelta64(5, "ns"))
    with pytest.raises(TypeError, match="not a size"):
        vmm.parse_size(numpy.timedelta64(5, "ns"))


@pytest.mark.parametrize("size", [1.5, -1.0, math.inf, math.nan, 1e20])
def test_a_number_that_is_no_size_is_refused(size):
    with pytest.raises(vmm.InvalidArgument, match="is not a size"):
        vmm.parse_size(size)


@pytest.mark.parametrize("size", [None, True, b"8g", [1], 1j])
def test_another_type_of_size_is_refused_with_an_example(size):
    with pytest.raises(TypeError, match=r"is not a size.*8GiB"):
        vmm.parse_size(size)


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        ("30s", 30),
        ("30", 30),
        (" 1.5 m ", 90),
        ("2min", 120),
        ("250ms", 0.25),
        (".5h", 1800),
        ("1d", 86400),
        (timedelta(days=1, milliseconds=500), 86400.5),
        (math.inf, math.inf),
    ],
)
def test_a_time_can_have_a_unit(duration, seconds):
    assert seconds_of("timeout", duration) == seconds


def test_a_residency_goes_by_times_with_units():
    arena = vmm.Arena(backend="host", quota=vmm.Quota("2MiB"))
    residency = vmm.Residency(arena)
    buffers = []
    for name in "ab":
        residency.add(name, name, idle_timeout="1h", minimum_stay=timedelta(hours=1))
        with residency.acquire(name, timeout="1m"):
            buffers.append(arena.allocate("2MiB", name))
        residency.sleep(name)
    residency.acquire("a", timeout=timedelta(minutes=1)).end()
    with pytest.raises(vmm.TimedOut):
        residency.acquire("b", timeout="10ms")


@pytest.mark.parametrize("option", ["idle_timeout", "minimum_stay"])
def test_a_wrong_time_is_refused_by_name(arena, option):
    residency = vmm.Residency(arena)
    for wrong in (
        "soon",
        "",
        "30 parsecs",
        "-1s",
        "1M",
        "1m30s",
        ".",
        "1.2.3",
        -1,
        timedelta(seconds=-1),
    ):
        with pytest.raises(vmm.InvalidArgument, match=option):
            residency.add("a", "a", **{option: wrong})
    for wrong in (True, [30], b"30s"):
        with pytest.raises(TypeError, match=f"{option}.*is not a time"):
            residency.add("a", "a", **{option: wrong})
    assert residency.models() == []
