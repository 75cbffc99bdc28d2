"""Draws the README's chart: chart.py pause.json options.json > docs/speed.svg"""

import json
import sys
from html import escape
from pathlib import Path

# The name of each row to draw, and its label.
BARS = {
    "plain method: pause": "pause, plain method",
    "first pause, nothing prepared": "first pause",
    "pause, backup retained": "later pause",
    "packed bf16: later pause": "later pause, packed bf16",
    "1% changed, in 16 runs: later pause": "later pause, 1% changed",
    "frozen: later pause": "later pause, frozen",
    "plain method: resume": "resume, plain method",
    "resume, backup retained": "resume",
    "packed bf16: resume": "resume, packed bf16",
    "swap, plain, in L": "swap of two models",
    "swap, frozen and packed": "swap, frozen and packed",
}
LEFT, TOP, STEP, PER_L, LONGEST = 200, 56, 24, 180, 2.5


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(y: int, label: str, value: float) -> str:
    width = PER_L * min(value, LONGEST)
    colour = "#999" if "plain method" in label else "#2a6fb0"
    figure = f"{value:.2f} L" if value <= LONGEST else f"\N{HORIZONTAL ELLIPSIS} {value:.1f} L"
    return (
        text(LEFT - 8, y + 13, label, "end")
        + f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="17" fill="{colour}"/>'
        + text(LEFT + width + 6, y + 13, figure)
    )


def main(paths: list[str]) -> None:
    runs = [json.loads(Path(path).read_text()) for path in paths]
    medians = {row["name"]: row["median"] for run in runs for row in run["rows"]}
    bottom = TOP + STEP * len(BARS)
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="730" height="{bottom + 8}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(8, 20, f"Time for 8 GiB on an {runs[0]['hardware']}. Shorter is better."),
        f'<path d="M{LEFT + PER_L} {TOP - 8}V{bottom}" stroke="#c33" stroke-dasharray="4"/>',
        text(LEFT + PER_L, TOP - 12, "L: one plain pinned copy", "middle"),
        *(bar(TOP + STEP * i, BARS[name], medians[name]) for i, name in enumerate(BARS)),
        "</svg>",
        sep="\n",
    )


if __name__ == "__main__":
    main(sys.argv[1:])
