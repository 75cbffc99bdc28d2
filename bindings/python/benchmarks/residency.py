"""Times `vmm.torch.Residency`: a switch between two models in room for one, and a lease.

pip install transformers peft
python residency.py
"""

import argparse
import gc
import statistics
import time
import timeit

import peft
import torch
from llama import make_llama
from timing import GIB, checksums, copy_seconds, print_figure, require, seconds_of

import vmm.torch

SETTINGS: dict[str, vmm.TagOptions] = {
    "at the defaults": {},
    "with no backup retained, unpacked": {"retain": False, "pack": False},
    "with change detection, unpacked": {"pack": False},
    "frozen and packed": {"contents": "frozen"},
}


def time_switches(setting: str, quota: vmm.Quota, layers: int, repeats: int) -> None:
    """Each request generates a token, so that a lease ends as it does when serving."""
    residency, tokens = vmm.torch.Residency(), torch.arange(16, device="cuda")[None]
    models = {f"{name} {setting}": make_llama(4096, layers, torch.bfloat16) for name in "ab"}
    expected = {name: checksums(list(model.parameters())) for name, model in models.items()}
    size = sum(each.nbytes for each in next(iter(models.values())).parameters())
    quota.set_limit(size + GIB // 8)
    for name, model in models.items():
        residency.add(name, model, **SETTINGS[setting])

    times, ends = [], []
    for name, model in [*models.items()] * (repeats + 1):
        time.sleep(0.3)
        lease = residency.acquire(name)
        times.append(seconds_of(lease.__enter__))
        with torch.no_grad():
            model(tokens, use_cache=False)
        require(checksums(list(model.parameters())) == expected[name], f"{name} is as it was")
        ends.append(seconds_of(lease.__exit__))
    later, is_default = statistics.median(times[2:]), not SETTINGS[setting]
    print(f"Two models of {size / GIB:.2f} GiB, {setting}")
    print_figure("  the first switch, s", times[0])
    print_figure("  a later switch, s", later, at_most=0.16 if is_default else None)
    print_figure("  the same, in L", later / copy_seconds(size))
    print_figure("  the end of a lease, ms", 1e3 * statistics.median(ends[2:]))
    print_figure("  host memory, by the models' size", vmm.torch.arena().host_bytes() / size / 2)
    residency.close()


def time_leases(adapters: int) -> None:
    model = make_llama(512, 32, torch.bfloat16)
    for number in range(adapters):
        config = peft.LoraConfig(r=8, target_modules="all-linear")
        if number == 0:
            model = peft.get_peft_model(model, config)
        else:
            model.add_adapter(f"adapter{number}", config)
    residency, name = vmm.torch.Residency(), f"{adapters} adapters"
    residency.add(name, model)

    def empty_lease() -> None:
        with residency.acquire(name):
            pass

    seconds = statistics.median(timeit.repeat(empty_lease, number=1, repeat=1000))
    print_figure(f"An empty lease on 32 layers with {name}, ms", 1e3 * seconds, at_most=0.1)
    residency.close()


def free_all() -> None:
    gc.collect()
    vmm.torch.trim()
    vmm.torch.resume()
    vmm.torch.arena().drop_backups()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=15)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    quota = vmm.Quota()
    vmm.torch.arena(quota=quota)
    for setting in SETTINGS:
        time_switches(setting, quota, arguments.layers, arguments.repeats)
        free_all()
    for adapters in (0, 1, 8):
        time_leases(adapters)
        free_all()


if __name__ == "__main__":
    main()
