"""Draws the README's chart from the table of real engines: chart.py > docs/speed.svg"""

import itertools
from html import escape
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).resolve().parent.parent / "docs/benchmarks.md"
HEADING = "## Real engines"
LEFT, TOP, STEP, BAR_STEP, LONGEST, WIDTH = 190, 52, 68, 20, 440, 730


class Row(NamedTuple):
    title: str
    peer: str
    peer_ms: float
    vmm_ms: float


def read_rows() -> list[Row]:
    """Of the first table under the heading."""
    lines = PAGE.read_text().split(HEADING)[1].replace("`", "").splitlines()
    from_table = itertools.dropwhile(lambda line: not line.startswith("|"), lines)
    table = [line.strip("| ").split(" | ") for line in itertools.takewhile(bool, from_table)]
    return [Row(cells[0], cells[1], float(cells[2]), float(cells[3])) for cells in table[2:]]


def text(x: float, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}"{attributes}>{escape(words)}</text>'


def bar(y: int, label: str, ms: float, longest_ms: float, colour: str) -> str:
    width = LONGEST * ms / longest_ms
    return (
        text(LEFT - 8, y + 13, label, ' text-anchor="end"')
        + f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="17" fill="{colour}"/>'
        + text(LEFT + width + 6, y + 13, f"{ms:,.0f} ms")
    )


def pair_of_bars(y: int, row: Row) -> str:
    longest_ms = max(row.peer_ms, row.vmm_ms)
    return (
        text(8, y, row.title, ' font-weight="bold"')
        + bar(y + 6, row.peer, row.peer_ms, longest_ms, "#999")
        + bar(y + 6 + BAR_STEP, "vmm", row.vmm_ms, longest_ms, "#2a6fb0")
    )


def main() -> None:
    rows = read_rows()
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}"'
        f' height="{TOP + STEP * len(rows) - 12}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(8, 20, "On an H100. Shorter is better, and each pair has its own scale."),
        *(pair_of_bars(TOP + STEP * i, row) for i, row in enumerate(rows)),
        "</svg>",
        sep="\n",
    )


if __name__ == "__main__":
    main()
