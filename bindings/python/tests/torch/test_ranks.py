"""Several ranks on one device, with gloo."""

import os
import subprocess
import sys

import pytest
import ranks
from support import torch

pytestmark = pytest.mark.gpu


def torchrun(count, *scenarios):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    command = [*launcher, *options, ranks.__file__, *scenarios]
    return subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}).returncode


def test_a_pause_or_resume_succeeds_on_all_ranks_or_on_none():
    assert torchrun(2, "all_or_none") == 0


def test_ddp_and_fsdp2_pause_whole():
    assert torchrun(2, "ddp", "fsdp2") == 0


def test_the_same_calls_work_in_ray_actors(tmp_path):
    ray = pytest.importorskip("ray")

    @ray.remote(num_gpus=0.5)
    class Worker:
        def run(self, rank):
            store = f"file://{tmp_path}/store"
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            ranks.all_or_none()
            return rank

    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(variables, RAY_USAGE_STATS_ENABLED="0")
    ray.init("local", num_gpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        workers = [Worker.remote() for _ in range(2)]
        assert ray.get([worker.run.remote(rank) for rank, worker in enumerate(workers)]) == [0, 1]
    finally:
        ray.shutdown()
