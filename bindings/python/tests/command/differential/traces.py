"""Compares two traces, and sorts their disagreements into kinds.

python -m differential.traces EXPECTED FOUND
"""

import collections
import re
import sys
from pathlib import Path
from typing import NamedTuple

from .program import SKIPPED

NO_LINE = "no line"


class Disagreement(NamedTuple):
    number: int
    step: str
    call: str
    expected: str
    found: str

    @property
    def function(self):
        return re.search(r"(\w+)\(", self.call)[1]

    @property
    def is_consequence(self):
        return SKIPPED in (self.expected, self.found)

    @property
    def kind(self):
        """The same for all that differ only in objects, sizes, streams and threads."""
        words = re.findall(r"[A-Za-z_]\w*", re.sub(r"@[\w.]+", "", self.call.partition("(")[2]))
        words = [word for word in words if not re.match(r"_$|stream|STREAM_", word)]
        outcomes = (re.sub(r"@[\w.]+|\+\d+|=\w+|\d{4,}", "", each) for each in self[3:])
        step = self.step if ":" in self.step and not self.step.startswith("ask") else ""
        return step, self.function, *words, *outcomes

    def __str__(self):
        return f"step {self.number} {self.step}: {self.call} -> {self.expected}, but {self.found}"


def parse(trace):
    """The outcome of each call, by its step, its text, and how often the step has made it."""
    outcomes, counts, step = {}, collections.Counter(), None
    for line in trace.splitlines():
        if line.startswith("  "):
            call, _, outcome = line.strip().partition(" -> ")
            counts[step, call] += 1
            outcomes[(*step, call, counts[step, call])] = re.sub(r"\[.*?\]", "", outcome)
        elif line[:1].isdigit():
            number, name = line.split()
            step = int(number), name
    return outcomes


def compare(expected, found):
    """As far as both go. That one has ended early is for the caller to see by its status."""
    expected, found = parse(expected), parse(found)
    last = min(max((key[0] for key in each), default=0) for each in (expected, found))
    keys = sorted((key for key in expected | found if key[0] <= last), key=lambda key: key[0])
    pairs = ((key, expected.get(key, NO_LINE), found.get(key, NO_LINE)) for key in keys)
    return [Disagreement(*key[:3], one, other) for key, one, other in pairs if one != other]


def summarize(disagreements):
    """A line for the first of each kind."""
    kinds = collections.defaultdict(list)
    for each in disagreements:
        if not each.is_consequence:
            kinds[each.kind].append(each)
    lines = [f"{len(same):4} x {same[0]}" for same in kinds.values()]
    if skipped := [each for each in disagreements if each.is_consequence]:
        lines.append(f"{len(skipped):4} x a call that only one has skipped, first {skipped[0]}")
    return "\n".join(lines)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    summary = summarize(compare(*(Path(name).read_text() for name in sys.argv[1:])))
    sys.exit(summary or None)
