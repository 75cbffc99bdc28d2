"""Compares runs of the benchmarks with the first, row by row. Lower is better in every row.

A run is a JSON file, or a folder of them. A row that is in several files of one folder counts
with the median of its figures. The exit status is 1 if a row is worse by more than the tolerance,
or is missing from a run. Rows that time no code of the library are shown and not judged.
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

Key = tuple[str, str, str]  # The section, the name and the unit.


@dataclass
class Row:
    value: float
    ms: float | None  # The time itself, where the value is in L.
    reference: bool


def load(run: Path) -> tuple[set[str], dict[Key, Row]]:
    """The hardware of a run, and its rows."""
    hardware = set()
    found = defaultdict(list)
    for path in sorted(run.glob("*.json")) if run.is_dir() else [run]:
        results = json.loads(path.read_text())
        hardware.add(results["hardware"])
        for row in results["rows"]:
            found[row["section"], row["name"], row["unit"]].append(row)
    if not found:
        raise ValueError("it has no rows")
    return hardware, {
        key: Row(
            median(row["median"] for row in rows),
            median(row["ms"] for row in rows) if "ms" in rows[0] else None,
            rows[0].get("reference", False),
        )
        for key, rows in found.items()
    }


def percent(old: float, new: float) -> float:
    if old == 0:
        return 0 if new == 0 else math.copysign(math.inf, new)
    return round(100 * (new - old) / abs(old), 6)


def cell(first: Row | None, row: Row | None) -> str:
    if row is None:
        return f"{'-':>10}"
    text = f"{row.value:10.3f}"
    if first is not None and row is not first:
        text += f" {percent(first.value, row.value):+6.1f}%"
        if first.ms is not None and row.ms is not None:
            text += f" (ms {percent(first.ms, row.ms):+.1f}%)"
    return text


def verdict(rows: list[Row | None], tolerance: float) -> str:
    present = [row for row in rows if row is not None]
    if present[0].reference:
        return "reference"
    if len(present) < len(rows):
        return "MISSING"
    worst = max(percent(present[0].value, row.value) for row in present)
    return "WORSE" if worst > tolerance else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=Path)
    parser.add_argument("others", type=Path, nargs="+")
    parser.add_argument("--tolerance", type=float, default=3, help="in percent (default: 3)")
    arguments = parser.parse_args()

    runs = []
    for path in [arguments.first, *arguments.others]:
        try:
            hardware, run = load(path)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"cannot read {path}: {error!r}")
        print(f"{path}: {'; '.join(sorted(hardware))}")
        runs.append(run)

    verdicts = []
    for key in dict.fromkeys(key for run in runs for key in run):
        section, name, unit = key
        rows = [run.get(key) for run in runs]
        verdicts.append(verdict(rows, arguments.tolerance))
        others = "".join(f"{cell(rows[0], row):<32}" for row in rows[1:])
        line = f"{section:<9} {name:<46} {unit:<3} {cell(None, rows[0])}{others}{verdicts[-1]}"
        print(line.rstrip())

    worse, missing = verdicts.count("WORSE"), verdicts.count("MISSING")
    print(
        f"{len(verdicts)} rows: {worse} worse by over {arguments.tolerance:g}%, {missing} missing"
    )
    return 1 if worse or missing else 0


if __name__ == "__main__":
    sys.exit(main())
