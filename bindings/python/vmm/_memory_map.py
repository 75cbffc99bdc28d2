import json
from collections.abc import Iterator
from html import escape
from typing import Any

from ._sizes import format_size

_COLOURS = {
    "live": "#2a6fbb",
    "frozen": "#5b4b9e",
    "offloaded": "#c77db5",
    "paused": "#b9bec6",
    "cached": "#7cc4a4",
    "pending": "#e3b341",
    "held": "#d1604f",
}
_WIDTH, _MARGIN, _ROW, _BAR = 800, 10, 48, 20


class MemoryMap:
    """A picture of `Arena.to_json()`, or of the same dump from C or C++. Notebooks show it.

    Each tag is a bar of its memory in address order, with unmapped addresses left out.
    """

    def __init__(self, dump: str) -> None:
        self._tags: list[dict[str, Any]] = json.loads(dump)["tags"]

    def to_svg(self) -> str:
        height = _ROW * len(self._tags) + 40
        largest = max((sum(size for _, size in _runs(tag)) for tag in self._tags), default=0)
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
        ]
        for row, tag in enumerate(self._tags):
            parts += _bar(tag, row * _ROW, (_WIDTH - 2 * _MARGIN) / max(largest, 1))
        for column, (state, colour) in enumerate(_COLOURS.items()):
            x, y = _MARGIN + 100 * column, height - 22
            parts.append(f'<rect x="{x}" y="{y}" width="12" height="12" fill="{colour}"/>')
            parts.append(_label(x + 17, y + 11, state))
        return "\n".join([*parts, "</svg>"])

    def _repr_svg_(self) -> str:
        return self.to_svg()


def _runs(tag: dict[str, Any]) -> list[tuple[str, int]]:
    runs: list[tuple[str, int]] = []
    for region in tag["regions"]:
        for run in region["runs"]:
            overridden = tag["state"] == "paused" or run["state"] == "live"
            on_device = tag["state"] if overridden and tag["state"] != "resident" else run["state"]
            for is_offloaded, size in _pieces(run, region.get("offloaded", [])):
                state = "offloaded" if is_offloaded else on_device
                before = runs.pop()[1] if runs and runs[-1][0] == state else 0
                runs.append((state, before + size))
    return runs


def _pieces(run: dict[str, Any], offloaded: list[dict[str, int]]) -> Iterator[tuple[bool, int]]:
    """Cuts a run where it enters and leaves the `offloaded` ranges, which are in address order."""
    position, end = run["offset"], run["offset"] + run["size"]
    for one in offloaded:
        for is_offloaded, edge in ((False, one["offset"]), (True, one["offset"] + one["size"])):
            if (cut := min(edge, end)) > position:
                yield is_offloaded, cut - position
                position = cut
    if end > position:
        yield False, end - position


def _bar(tag: dict[str, Any], top: int, scale: float) -> Iterator[str]:
    counters = ("live", "resident", "backup", "disk")
    sizes = ", ".join(f"{format_size(tag['stats'][name + '_bytes'])} {name}" for name in counters)
    yield _label(_MARGIN, top + 18, f"{tag['name']} ({tag['state']}): {sizes}")
    x: float = _MARGIN
    for state, size in _runs(tag):
        yield (
            f'<rect x="{x:.2f}" y="{top + 24}" width="{max(size * scale, 0.5):.2f}" '
            f'height="{_BAR}" fill="{_COLOURS[state]}">'
            f"<title>{format_size(size)} {state}</title></rect>"
        )
        x += size * scale


def _label(x: int, y: int, words: str) -> str:
    # XML has no way to write most control characters.
    printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words)
    return f'<text x="{x}" y="{y}">{escape(printable)}</text>'
