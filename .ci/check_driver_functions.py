#!/usr/bin/env python3
"""Fails unless the shim's table of driver functions agrees with the headers and with the handlers.

Each argument is a folder of CUDA headers, and the first has the newest. With none, only the
handlers are checked.
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

SHIM = Path(__file__).resolve().parent.parent / "tools/vmm/shim"
APIS = ["", "EGL", "GL", "Profiler", "VDPAU"]
ONLY_ON_WINDOWS = {"cuWGLGetDevice"}
HANDLED_IN_DISPATCH = {"cuInit", "cuGetProcAddress", "cuGetProcAddress_v2"}
MOST_WORDS, MOST_FLOATS = 18, 2  # That call.hpp passes on.

GROUP = re.compile(r'(//.*\n)? *\{Need::\w+, Treatment::(\w+), R"\(([^)]*)\)"\}')


def code_of(header: Path) -> str:
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(errors="replace"), flags=re.DOTALL)


def without_version(name: str) -> str:
    return re.sub(r"_v\d+$", "", name)


def declared_in(folder: Path) -> dict[str, str]:
    """The parameters by symbol. A declaration may use a name that a macro gives a version."""
    code = "".join(code_of(folder / f"cuda{api}.h") for api in APIS)
    declarations = re.findall(r"CUresult\s+CUDAAPI\s+(cu\w+)\s*\(([^;]*)\)\s*;", code)
    functions = dict(declarations)
    for name, symbol in re.findall(r"#\s*define\s+(cu\w+)\s+(?:\w+\()?(cu\w+)", code):
        functions.setdefault(symbol, next((p for n, p in declarations if n == name), ""))
    return {
        re.sub(r"_pt(sz|ds)$", "", name): parameters
        for name, parameters in functions.items()
        if name not in ONLY_ON_WINDOWS
    }


def versions_in(folder: Path) -> Counter[str]:
    """How many versions of each function cuGetProcAddress can give."""
    code = "".join(code_of(folder / f"cuda{api}Typedefs.h") for api in APIS)
    legacy, per_thread = (
        Counter(name for name, _ in set(re.findall(rf"\*\s*PFN_(cu\w+?)_v(\d+){suffix}\b", code)))
        for suffix in ("", "_pt..")
    )
    return (legacy | per_thread) - Counter(ONLY_ON_WINDOWS)


def faults_of_headers(folder: Path, table: dict[str, str]) -> Iterator[str]:
    for name, parameters in declared_in(folder).items():
        if name not in table:
            yield f"{name} of {folder} is neither handled nor listed as safe to forward"
        floats = len(re.findall(r"\b(float|double)\s+\w", parameters))
        if floats > MOST_FLOATS or parameters.count(",") + 1 - floats > MOST_WORDS:
            yield f"{name} has more parameters than the shim passes on"
    listed = Counter(map(without_version, table))
    for name in versions_in(folder) - listed:
        yield f"{name} has more versions in {folder} than in the table"


def faults_of_handlers(shim: Path, table: dict[str, str]) -> Iterator[str]:
    code = "".join(code_of(source) for source in sorted(shim.rglob("*.cpp")))
    lists = re.findall(r"^Handlers (\w+\(\)) \{(.*?)^\}", code, re.MULTILINE | re.DOTALL)
    dispatch = code_of(shim / "cuda_dispatch.cpp")
    in_use = "".join(handlers for call, handlers in lists if call in dispatch)
    patterns = {*re.findall(r'"(cu\w+\*?)"', in_use), *HANDLED_IN_DISPATCH}
    for pattern in sorted(patterns):
        if not any(fnmatchcase(name, pattern) for name in table):
            yield f"there is a handler for {pattern}, which is not in the table"
    for name, treatment in table.items():
        has_handler = any(fnmatchcase(name, pattern) for pattern in patterns)
        if has_handler != (treatment == "handled"):
            yield f"{name} is listed as {treatment}, but has {'a' if has_handler else 'no'} handler"


def faults(shim: Path, folders: list[Path]) -> Iterator[str]:
    table: dict[str, str] = {}
    for reason, treatment, names in GROUP.findall((shim / "driver_functions.hpp").read_text()):
        if not reason:
            yield f"the group of {names.split()[0]} gives no reason"
        for name in names.split():
            if name in table:
                yield f"{name} is listed twice"
            table[name] = treatment
    yield from faults_of_handlers(shim, table)
    for folder in folders:
        yield from faults_of_headers(folder, table)
    for name in sorted(table.keys() - declared_in(folders[0])) if folders else []:
        yield f"{name} is in the table, but not in {folders[0]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("headers", nargs="*", type=Path)
    parser.add_argument("--shim", type=Path, default=SHIM, help="the folder of its sources")
    arguments = parser.parse_args()
    found = list(faults(arguments.shim, arguments.headers))
    for fault in found:
        print(f"driver_functions.hpp: {fault}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
