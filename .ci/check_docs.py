#!/usr/bin/env python3
"""Fails if a C++ block in the docs is not quoted from an example, or a link leads nowhere."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def squeezed(code: str) -> str:
    return " ".join(code.split())


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def faults(page: Path, sources: list[str]) -> Iterator[str]:
    text = page.read_text()
    for block in re.findall(r"^```cpp\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        # tests/readme compiles the README's block itself.
        if page != ROOT / "README.md" and not any(squeezed(block) in source for source in sources):
            yield f"this is in no example:\n{block}"
    for file, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", text):
        target = page.parent / file if file else page
        if not target.exists():
            yield f"there is no {file}"
        elif anchor and anchor not in anchors_of(target):
            yield f"there is no heading for {file}#{anchor}"


def main() -> int:
    sources = [
        squeezed(path.read_text())
        for folder in ("examples", "tests")
        for path in (ROOT / folder).rglob("*.c[pu]*")
    ]
    found = [
        f"{page.relative_to(ROOT)}: {fault}"
        for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
        for fault in faults(page, sources)
    ]
    print(*found, sep="\n", end="")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
