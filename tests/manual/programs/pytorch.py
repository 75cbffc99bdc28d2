"""The program around the other excerpts for PyTorch."""

import torch

import vmm.torch


def receive(queue: torch.multiprocessing.Queue, wanted: list[float]) -> None:
    engine = torch.nn.Linear(1024, 1024, device="meta")
    shared = queue.get()
    engine.load_state_dict(shared.open(), assign=True)
    assert engine.bias.tolist() == wanted


if __name__ == "__main__":
    model = torch.nn.Linear(1024, 1024).cuda()
    bias = model.bias.tolist()
    processes = torch.multiprocessing.get_context("spawn")
    queue = processes.Queue()
    receiver = processes.Process(target=receive, args=(queue, bias))
    receiver.start()
    vmm.torch.arena().set_properties("weights", shareable=True)
    vmm.torch.adopt(model, "weights")
    queue.put(vmm.torch.share(model))
    receiver.join()
    assert receiver.exitcode == 0

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    vmm.torch.pause("weights", group=torch.distributed.group.WORLD)

    transfer = vmm.torch.resume_async("weights")
    output = model(torch.ones(1024, device="cuda"))
    transfer.wait()
    assert model.bias.tolist() == bias

    cache = vmm.torch.GrowableTensor((131072, 8, 128), "kv", dtype=torch.bfloat16)
    keys = cache.resize(1024)
    cache.resize(4096)
    assert len(keys) == 4096
