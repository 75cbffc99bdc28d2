"""What each rank does in test_ranks.py, under torchrun or in a Ray actor."""

import os
import sys

import pytest
from support import MIB, filled, holds, torch
from tensors import stack, tag_of, train_step

import vmm.torch

dist = torch.distributed


def all_or_none():
    rank, group, quota = dist.get_rank(), dist.group.WORLD, vmm.Quota()
    arena = vmm.torch.arena(quota=quota)
    with vmm.torch.region("weights"):
        weights = filled(16 * MIB, rank + 1)
    with vmm.torch.region("kv", contents="zero"):
        cache = filled(16 * MIB, 9)

    arena.set_max_host_bytes(0 if rank == 1 else vmm.UNLIMITED)
    with pytest.raises(vmm.torch.OutOfMemory, match="rank 1: ") as raised:
        vmm.torch.pause(group=group)
    assert raised.value.resource == "host"
    assert holds(weights, rank + 1)
    assert holds(cache, 9)
    arena.set_max_host_bytes(vmm.UNLIMITED)

    with pytest.raises(vmm.InvalidArgument, match="rank 1: cpu is not a GPU"):
        vmm.torch.pause(device="cpu" if rank == 1 else None, group=group)
    vmm.torch.pause(group=group)

    quota.set_limit(MIB if rank == 0 else vmm.UNLIMITED)
    with pytest.raises(torch.OutOfMemoryError, match="rank 0: "):
        vmm.torch.resume(group=group)
    assert arena.stats().resident_bytes == 0
    quota.set_limit(vmm.UNLIMITED)

    arena.update("kv", after_remap=lambda: 1 / (1 - rank))
    with pytest.raises(vmm.Error, match="rank 1: ZeroDivisionError"):
        vmm.torch.resume(group=group)
    assert holds(weights, rank + 1)
    arena.update("kv", after_remap=None)
    vmm.torch.resume(group=group)


def trainer_pauses_whole(model):
    optimizer = torch.optim.AdamW(model.parameters())
    vmm.torch.adopt([model, optimizer], "trainer")
    for _ in range(3):
        train_step(model, optimizer)
        vmm.torch.pause(group=dist.group.WORLD)
        with pytest.raises(vmm.InvalidState, match='"trainer"'):
            model(torch.ones(1, 1024, device="cuda"))
        left = sum(row.size for row in vmm.torch.audit().rows if row.kind == "tensors")
        vmm.torch.resume(group=dist.group.WORLD)
    torch.cuda.synchronize()
    assert left < MIB


def ddp():
    for as_view in (False, True):
        model = torch.nn.parallel.DistributedDataParallel(stack(), gradient_as_bucket_view=as_view)
        trainer_pauses_whole(model)
        assert tag_of(model.module[0].weight.grad) == "trainer"


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model, mesh = stack(), dist.init_device_mesh("cuda", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    trainer_pauses_whole(model)
    assert tag_of(model[0].weight.to_local()) == "trainer"


if __name__ == "__main__":
    torch.cuda.set_device(0)
    dist.init_process_group("gloo")
    for name in sys.argv[1:]:
        globals()[name]()
    dist.barrier()
    os._exit(0)  # A thread of gloo aborts if it frees a tensor while the interpreter shuts down.
