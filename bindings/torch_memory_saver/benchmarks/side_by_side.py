"""Times the drop-in and vmm.torch beside the published torch-memory-saver, on the same tensors.

pip install --no-deps --target /tmp/published torch-memory-saver
python side_by_side.py /tmp/published --json results.json
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from torch_memory_saver.utils import PRELOAD_STEM, get_binary_path_from_package

Results = dict[str, Any]

CONFIGURATIONS = {
    "published": ["saver"],
    "published, retaining": ["saver", "--retain"],
    "published, mmap": ["saver", "--backend=mmap"],
    "drop-in": ["saver"],
    "drop-in, mmap": ["saver", "--backend=mmap"],
    "drop-in, retaining": ["saver", "--retain"],
    "vmm.torch, detect and pack": ["vmm"],
    "vmm.torch, detect and pack, all rewritten": ["vmm", "--rewrite"],
    "generation": ["generation"],
    "allocation": ["allocation"],
}


def environment_for(name: str, published: Path) -> dict[str, str]:
    environment = dict(os.environ)

    def prepend(variable: str, path: Path) -> None:
        environment[variable] = ":".join(filter(None, [str(path), environment.get(variable)]))

    if name.startswith("drop-in"):
        prepend("LD_PRELOAD", get_binary_path_from_package(PRELOAD_STEM))
    elif name.startswith("published"):
        major = torch.version.cuda.split(".")[0]
        prepend("LD_PRELOAD", published / f"{PRELOAD_STEM}_cu{major}.abi3.so")
        prepend("PYTHONPATH", published)
        # It links the runtime, and must get the one that PyTorch uses.
        mapped = Path("/proc/self/maps").read_text().split()
        prepend("LD_LIBRARY_PATH", Path(next(f for f in mapped if "/libcudart.so" in f)).parent)
    return environment


def measure(published: Path, sizes: list[str]) -> Results:
    """The processes import their modules together, and then use the GPU one at a time."""
    workers = {
        name: subprocess.Popen(
            [sys.executable, Path(__file__).with_name("worker.py"), *arguments, *sizes],
            env=environment_for(name, published),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for name, arguments in CONFIGURATIONS.items()
    }
    modules = {name: worker.stdout.readline().strip() for name, worker in workers.items()}
    results = {}
    for name, worker in workers.items():
        output, _ = worker.communicate("go\n")
        if worker.returncode != 0:
            print(f"{name}: failed with exit code {worker.returncode}", flush=True)
        elif name.startswith("published") != Path(modules[name]).is_relative_to(published):
            print(f"{name}: imported the wrong module, {modules[name]}", flush=True)
        else:
            results[name] = json.loads(output.splitlines()[-1])
            print(row(name, results[name]), flush=True)
    return results


def first(result: Results, phases: tuple[str, ...] = ("pause", "resume")) -> float:
    return sum(result["cycles"][0][phase] for phase in phases)


def later(result: Results, phases: tuple[str, ...] = ("pause", "resume")) -> float:
    return statistics.median(
        sum(cycle[phase] for phase in phases) for cycle in result["cycles"][1:]
    )


def host(result: Results) -> float:
    return result["cycles"][-1]["host_bytes"]


def row(name: str, result: Results) -> str:
    if name == "generation":
        outside, inside = (statistics.median(result[side]) * 1e3 for side in ("outside", "inside"))
        return f"generation: {outside:.1f} ms outside a region, {inside:.1f} ms inside (medians)"
    if name == "allocation":
        return "one tensor: " + ", ".join(f"{t * 1e6:.2f} us {side}" for side, t in result.items())
    times = (when(result, (phase,)) for when in (first, later) for phase in ("pause", "resume"))
    return (
        f"{name:42}" + "".join(f"{t * 1e3:13.0f}" for t in times) + f"{host(result) / 2**30:10.2f}"
    )


def compare(results: Results) -> dict[str, float]:
    ratios = {}
    for ours, theirs, figures in (
        ("drop-in", "published", (first, later)),
        ("drop-in, mmap", "published", (first, later)),
        ("drop-in, mmap", "published, mmap", (first, later)),
        ("drop-in, retaining", "published, retaining", (first, later)),
        ("vmm.torch, detect and pack", "published, retaining", (later, host)),
        ("vmm.torch, detect and pack, all rewritten", "published, retaining", (later,)),
    ):
        for figure in figures if ours in results and theirs in results else ():
            ratio = figure(results[theirs]) / figure(results[ours])
            if figure is host:
                ratios[f"host memory of [{ours}] over [{theirs}]"] = 1 / ratio
            else:
                ratios[f"speed of [{ours}] over [{theirs}], {figure.__name__}"] = ratio
    if runs := results.get("generation"):
        pairs = zip(runs["outside"], runs["inside"], strict=True)
        ratio = statistics.median(outside / inside for outside, inside in pairs)
        ratios["speed of generation inside a region over outside"] = ratio
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("published", type=Path, help="where the published wheel is installed")
    parser.add_argument("--layers", type=int, default=20, help="of 416 MiB each")
    parser.add_argument("--cycles", type=int, default=3)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    if arguments.cycles < 2:
        parser.error("--cycles must be at least 2")
    headings = ("first pause", "first resume", "later pause", "later resume")
    print(f"{'ms':42}" + "".join(f"{heading:>13}" for heading in headings) + "  host GiB")
    sizes = [f"--layers={arguments.layers}", f"--cycles={arguments.cycles}"]
    results = measure(arguments.published.resolve(), sizes)
    ratios = compare(results)
    for label, ratio in ratios.items():
        print(f"{ratio:7.3f}  {label}")
    if arguments.json:
        report = {"device": torch.cuda.get_device_name(), "results": results, "ratios": ratios}
        arguments.json.write_text(json.dumps(report, indent=1))
    sys.exit(len(results) != len(CONFIGURATIONS))


if __name__ == "__main__":
    main()
