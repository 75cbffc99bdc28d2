#!/usr/bin/env python3
"""Fails if nothing checks a code block of the manual, or a link leads nowhere."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/manual"))
from blocks import NOT_RUN, PAGES, ROOT, blocks_of  # noqa: E402

# For each language, the programs that CI runs, and that the manual may therefore quote.
PROGRAMS = {
    "cpp": ["examples/*.cpp", "tests/packaging/**/*.cpp"],
    "c": ["bindings/c/tests/*.c", "tests/packaging/**/*.c"],
    "cmake": ["tests/packaging/**/CMakeLists.txt"],
    "ini": ["tests/packaging/**/conanfile.txt"],
    "python": ["tests/manual/programs/*.py"],
}


def lines_of(code: str) -> list[str]:
    """Without comments and spaces."""
    return ["".join(re.sub(r"(^|\s)(//|# ).*", "", line).split()) for line in code.splitlines()]


def is_excerpt(code: str, program: Path) -> bool:
    rest = "".join(lines_of(program.read_text()))
    for line in filter(None, lines_of(code)):
        _, found, rest = rest.partition(line)
        if not found:
            return False
    return True


def unchecked_blocks(page: Path) -> Iterator[str]:
    blocks = blocks_of(page)
    commands = "".join(b.code for b in blocks if b.language == "sh" and not b.is_listed)
    for block in blocks:
        if block.is_program or block.is_listed or (block.file_name and block.file_name in commands):
            continue
        programs = [path for glob in PROGRAMS.get(block.language, []) for path in ROOT.glob(glob)]
        if not any(is_excerpt(block.code, program) for program in programs):
            yield f"{block}: this is no program, no excerpt of one, and not in not_run.toml"
    for text in NOT_RUN.get(page.name, {}):
        if not any(text in block.code for block in blocks):
            yield f"tests/manual/not_run.toml: no block of {page.name} contains {text!r}"


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> Iterator[str]:
    for file, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        if not target.exists():
            yield f"{page.relative_to(ROOT)}: there is no {file}"
        elif anchor and anchor not in anchors_of(target):
            yield f"{page.relative_to(ROOT)}: there is no heading for {file}#{anchor}"


if __name__ == "__main__":
    faults = [fault for page in PAGES for fault in (*unchecked_blocks(page), *broken_links(page))]
    sys.exit("\n".join(faults) or None)
