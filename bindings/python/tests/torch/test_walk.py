"""The random walk on each front end, and beside the original torch_memory_saver.

VMM_WALK_SEEDS (such as "4,7") chooses the walks. VMM_WALK_STEPS or VMM_WALK_SECONDS says how long
each is. VMM_WALK_FILL_DEVICE=1 lets a walk take all of a real GPU's memory.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import MIB, on_stand_in, torch
from walk import Walk
from walk_front_ends import FRONT_ENDS, PRELOADED, VARIABLES, VmmTorch
from walk_mistakes import MistakenWalk

pytestmark = pytest.mark.gpu

SEEDS = [int(seed) for seed in os.environ.get("VMM_WALK_SEEDS", "1,2,3,4").split(",")]
STEPS = int(os.environ.get("VMM_WALK_STEPS", "600"))
SECONDS = float(os.environ.get("VMM_WALK_SECONDS", "0"))
MAY_FILL_DEVICE = on_stand_in or os.environ.get("VMM_WALK_FILL_DEVICE") == "1"

time_limit = pytest.mark.time_limit(180 + SECONDS + STEPS // 5)


def front_end_parameter(name):
    marks = [pytest.mark.isolated(**VARIABLES.get(name, {}))]
    return pytest.param(name, marks=marks + [pytest.mark.preload] * (name in PRELOADED))


def seed_parameter(seed):
    """With new addresses a use after free faults, and with old ones stale records show."""
    reuses = pytest.mark.isolated(VMM_CUDA_STAND_IN_REUSE_ADDRESSES=str(seed % 2))
    return pytest.param(seed, marks=reuses)


@time_limit
@pytest.mark.parametrize("seed", [seed_parameter(seed) for seed in SEEDS])
@pytest.mark.parametrize("front_end", [front_end_parameter(name) for name in FRONT_ENDS])
def test_no_step_loses_a_byte_or_leaks_memory(front_end, seed):
    walk = Walk(FRONT_ENDS[front_end](), seed)
    walk.run(steps=STEPS, seconds=SECONDS)
    if on_stand_in:
        # PyTorch may keep one small segment, for the state of its random numbers.
        assert walk.bytes_left_after_freeing_all() <= 2 * MIB


class DiscardsAll(VmmTorch):
    def region(self, tag, kept, **options):
        return super().region(tag, False, **options)

    def graph(self, graph, tag, kept, **options):
        return super().graph(graph, tag, False, **options)


class PausesNothing(VmmTorch):
    def pause(self, tags):
        pass


class PausesAll(VmmTorch):
    def pause(self, tags):
        super().pause(None)


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("front_end", "complaint"),
    [(DiscardsAll, "wrong bytes"), (PausesNothing, "still mapped"), (PausesAll, "not mapped")],
)
def test_the_walk_catches_a_faulty_front_end(front_end, complaint):
    with pytest.raises(AssertionError, match=complaint):
        Walk(front_end(), seed=1).run(steps=600)


@pytest.fixture
def folders(tmp_path):
    """A file on tmpfs gets a lease. One in a container's temporary folder may get none."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as on_tmpfs:
        yield [tmp_path, Path(on_tmpfs)]


@time_limit
@pytest.mark.parametrize("seed", [seed_parameter(seed) for seed in SEEDS])
def test_a_mistake_gives_the_right_bytes_or_a_clean_error(seed, folders):
    walk = MistakenWalk(seed, folders, may_fill_device=MAY_FILL_DEVICE)
    walk.run(steps=STEPS, seconds=SECONDS)
    if on_stand_in:
        assert walk.bytes_left_after_freeing_all() <= 2 * MIB


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("check", "complaint"),
    [
        ("_internals.exports.Users.of", "moved from under"),
        ("_contents._protect_present_data", "wrong bytes"),
        ("_guards.tags._toggle_frozen", "not refused with .* is frozen"),
        ("_guards.tag_guard.TagGuard.before_use", "not refused with .* is paused"),
    ],
)
def test_the_walk_catches_a_product_that_lacks_a_check(check, complaint, folders, monkeypatch):
    monkeypatch.setattr(f"vmm.torch.{check}", lambda *arguments: None)
    with pytest.raises(AssertionError, match=complaint):
        MistakenWalk(1, folders, may_fill_device=True).run(steps=2000)


def portable_walk(front_end, seed, result, folder, library):
    """Walks on the `torch_memory_saver` that is installed in `folder`."""
    environment = os.environ | VARIABLES.get(front_end, {})
    environment["PYTHONPATH"] = os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])
    if front_end in PRELOADED:
        environment["LD_PRELOAD"] = str(library)
    command = [sys.executable, "-m", "portable_walk", front_end, str(seed), str(STEPS), result]
    assert subprocess.run(command, env=environment).returncode == 0, f"it failed on {folder}"
    return json.loads(result.read_text())


@time_limit
@pytest.mark.stand_in
@pytest.mark.parametrize("seed", SEEDS[: (len(SEEDS) + 1) // 2])
@pytest.mark.parametrize("front_end", ["torch_mode", "preload_mode", "whole_process"])
def test_the_drop_in_needs_no_more_memory_than_the_original(front_end, seed, tmp_path):
    from torch_memory_saver import utils

    stem = "torch_memory_saver_hook_mode_preload"
    folder = Path(os.environ["VMM_PUBLISHED_TORCH_MEMORY_SAVER"])
    library = folder / f"{stem}_cu{torch.version.cuda.split('.')[0]}.abi3.so"
    original = portable_walk(front_end, seed, tmp_path / "original", folder, library)
    folder, library = Path(utils.__file__).parents[1], utils.get_binary_path_from_package(stem)
    ours = portable_walk(front_end, seed, tmp_path / "ours", folder, library)

    names = [name for name, _ in ours["steps"]]
    assert names == [name for name, _ in original["steps"]]
    assert {"pause", "resume"} <= set(names)

    # The one documented exception. The original pauses the random generator's state with the whole
    # process, and then faults in a capture. The drop-in keeps it in a segment of its own.
    captures = [number for number, name in enumerate(names) if name.startswith("capture")]
    state_from = captures[0] if captures and front_end == "whole_process" else len(names)
    excess = [
        f"step {number} ({name}): {used / MIB} MiB against {limit / MIB}"
        for number, ((name, used), (_, limit)) in enumerate(
            zip(ours["steps"], original["steps"], strict=True)
        )
        if used > limit + 2 * MIB * (number >= state_from)
    ]
    assert not excess, f"more memory after {len(excess)} steps, from {excess[0]}"
    assert ours["peak"] <= original["peak"]
