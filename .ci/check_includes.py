#!/usr/bin/env python3
"""Fails if a header includes one of a layer that its own may not use, or is in no layer.

It also fails if the command includes a private header that has to do with GPU memory.
"""

import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADERS = ROOT / "include" / "vmm"

# The layers of general helpers, such as descriptors and JSON, which the command shares.
HELPERS = ("base", "os")

# Each layer: the layers that it is built on, and its files. It may use whatever those may use.
LAYERS = {
    "base": ("", "detail/base/* error.hpp eviction_rank.hpp parse_*.hpp size.hpp"),
    "os": ("base", "detail/os/*"),
    "backend": ("os", "backend/* detail/backend/* default_backend.hpp"),
    "driver": (
        "backend",
        "detail/driver/* any_backend.hpp capture_gate.hpp deep_sleep.hpp device.hpp event.hpp "
        "host_registration.hpp mapping.hpp raw_allocation.hpp reservation.hpp stream.hpp",
    ),
    "quota": ("os", "detail/quota/* quota.hpp"),
    "region": ("driver quota", "detail/region/* region.hpp"),
    "tags": ("base", "stats.hpp tags.hpp"),
    "allocator": (
        "region tags",
        "detail/allocator/* allocator_options.hpp buffer.hpp exported_buffer.hpp "
        "growable_buffer.hpp imported_buffer.hpp vmm_allocator.hpp",
    ),
    "options": (
        "quota",
        "arena_hooks.hpp arena_options.hpp file_range.hpp kernels.hpp mark.hpp pause_options.hpp "
        "report.hpp resume_options.hpp tag_options.hpp",
    ),
    "codec": ("options", "detail/codec/* coding/*"),
    "backup": ("codec driver tags", "detail/backup/*"),
    "arena": ("allocator backup", "detail/arena/* pausable_arena.hpp transfer.hpp"),
    "group": ("arena", "detail/group/* arena_group.hpp"),
    "residency": ("arena", "detail/residency/* lease.hpp residency.hpp residency_options.hpp"),
    "streaming": (
        "arena",
        "detail/streaming/* layer_use.hpp streaming_options.hpp weight_streamer.hpp",
    ),
    "top": ("group residency streaming", "implementation.hpp interop/* vmm.hpp"),
}


def layer_of(header: str) -> str | None:
    for layer, (_, patterns) in LAYERS.items():
        if any(fnmatchcase(header, pattern) for pattern in patterns.split()):
            return layer
    return None


def usable_from(layer: str) -> set[str]:
    return {layer}.union(*(usable_from(lower) for lower in LAYERS[layer][0].split()))


def faults(path: Path) -> Iterator[str]:
    header = path.relative_to(HEADERS).as_posix()
    layer = layer_of(header)
    if layer is None:
        yield f"{header} is in no layer"
        return
    for quote, included in re.findall(r'^\s*#\s*include\s*(["<])(.*?)[">]', path.read_text(), re.M):
        if included.startswith("vmm/"):
            used = layer_of(included.removeprefix("vmm/"))
            if used not in usable_from(layer):
                yield f"{header} ({layer}) includes {included} ({used})"
        elif quote == '"':
            yield f"{header} includes {included}, whose path does not start with vmm/"


def faults_of_command(path: Path) -> Iterator[str]:
    for included in re.findall(r'#\s*include\s*["<]vmm/(detail/.*?)[">]', path.read_text()):
        if layer_of(included) not in HELPERS:
            yield f"{path.relative_to(ROOT)} includes vmm/{included}, which is private"


def main() -> int:
    found = [fault for path in sorted(HEADERS.rglob("*.*")) for fault in faults(path)]
    for path in sorted((ROOT / "tools").rglob("*.[ch]pp")):
        found += faults_of_command(path)
    print(*found, sep="\n", end="")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
