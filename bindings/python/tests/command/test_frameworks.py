"""Unchanged programs of PyTorch, JAX, CuPy and cuBLAS."""

import importlib.util
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from programs import COMMAND, MIB, Machine, needs_command

pytestmark = [pytest.mark.gpu, needs_command]

PROGRAM = """
import sys, torch
expected = torch.arange(1 << 23)
source, target = expected.cuda(), torch.zeros_like(expected).cuda()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    target.copy_(source)
for line in sys.stdin:
    graph.replay()
    print((torch.equal(target.cpu(), expected), torch.cuda.mem_get_info()[1]), flush=True)
"""


@pytest.mark.parametrize(
    "allocator",
    [
        "",
        "expandable_segments:True",
        pytest.param("backend:cudaMallocAsync", marks=pytest.mark.kernels),
    ],
)
def test_it_sleeps_within_its_limit_and_its_graph_replays(allocator):
    pytest.importorskip("torch")
    with Machine(PYTORCH_ALLOC_CONF=allocator, PYTORCH_CUDA_ALLOC_CONF=allocator) as machine:
        client = machine.spawn(
            COMMAND, "run", "--name=a", "--limit=1g", sys.executable, "-c", PROGRAM
        )
        for _ in range(3):
            assert client("") == (True, 1024 * MIB)
            machine.do("sleep", "a")
            row = machine.row("a")
            assert row["resident_bytes"] <= 16 * MIB
            assert row["paused_bytes"] >= 128 * MIB
        client.stdin.close()
        assert client.wait() == 0


TORCH_STEP = """
import torch
torch.manual_seed(0)
state = torch.randn(4096, 4096, device="cuda")
def step(x): return torch.tanh(x @ x / 64)
"""
JAX_STEP = """
import jax
state = jax.random.normal(jax.random.key(0), (4096, 4096))
step = jax.jit(lambda x: jax.numpy.tanh(x @ x / 64))
"""
CUPY_STEP = """
import cupy
state = cupy.random.default_rng(0).standard_normal((4096, 4096), dtype="float32")
def step(x): return cupy.tanh(x @ x / 64)
"""
REPEAT_STEPS = """
import select, sys
def run():
    x = state
    for _ in range(3): x = step(x)
    return float(abs(x).sum())
results = {run()}
print(len(results), flush=True)
while not select.select([sys.stdin], [], [], 0)[0]: results.add(run())
print(len(results), flush=True)
input(), input()
"""


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("package", "program", "allocator"),
    [
        ("torch", TORCH_STEP, ""),
        ("torch", TORCH_STEP, "expandable_segments:True"),
        ("torch", TORCH_STEP, "backend:cudaMallocAsync"),
        ("jax", JAX_STEP, ""),
        ("cupy", CUPY_STEP, ""),
    ],
    ids=["torch", "expandable", "async", "jax", "cupy"],
)
def test_results_are_identical_across_100_sleeps(package, program, allocator):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"there is no {package}")
    command = [sys.executable, "-c", program + REPEAT_STEPS]
    check_100_sleeps(command, PYTORCH_ALLOC_CONF=allocator, PYTORCH_CUDA_ALLOC_CONF=allocator)


@pytest.mark.kernels
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="there is no nvcc")
def test_a_program_with_the_static_runtime_is_no_different(tmp_path):
    source, program = Path(__file__).with_name("static_cublas.cu"), tmp_path / "program"
    subprocess.run(
        ["nvcc", "-std=c++20", "-arch=native", source, "-lcublas", "-o", program], check=True
    )
    check_100_sleeps([program])


def check_100_sleeps(command, **variables):
    moments = random.Random(0)
    with Machine(**variables) as machine:
        client = machine.spawn(COMMAND, "run", "--name=a", "--limit=2g", *command)
        assert client.answer() == 1
        for _ in range(100):
            time.sleep(moments.uniform(0, 0.02))
            machine.do("sleep", "a")
        assert client("") == 1
        machine.do("sleep", "a")
        assert machine.row("a")["resident_bytes"] <= 18 * MIB < machine.row("a")["paused_bytes"]
