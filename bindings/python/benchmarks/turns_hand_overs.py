"""Prints the hand-overs in a log of `vmm run`, for turns.py."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from timing import print_figure

GIB = 1 << 30
Event = dict[str, Any]

PHASES = ("drain", "cache", "first_piece", "later_pieces")


def wakes_with_gifts(events: Sequence[Event]) -> Iterator[tuple[Event, list[Event]]]:
    """Each wake that has loaded something, with what others gave during its wait."""
    gifts: dict[str, list[Event]] = {}
    for event in events:
        if event["event"] == "wait":
            gifts[event["name"]] = []
        elif event["event"] == "give":
            gifts.setdefault(event["for"], []).append(event)
        elif event["event"] == "wake" and event["bytes"] != 0:
            yield event, gifts.get(event["name"], [])


def print_hand_overs(events: Sequence[Event]) -> None:
    """A wake lasts as long as its hand-over, since it loads each piece when another has left."""
    hand_overs = list(wakes_with_gifts(events))
    print(f"  {'to':8}{'GiB':>6}{'ms':>6}   the giver's ms: {', '.join(PHASES)}")
    for wake, gifts in hand_overs:
        line = f"  {wake['name']:8}{wake['bytes'] / GIB:6.2f}{wake['seconds'] * 1e3:6.0f}"
        for gift in gifts:
            line += " |" + "".join(f"{gift[f'{phase}_seconds'] * 1e3:5.0f}" for phase in PHASES)
            line += f"; {gift['pieces']} pieces, {gift['cache_bytes'] / GIB:.2f} GiB cache"
            line += f", {gift['new_host_bytes'] / GIB:.2f} pinned"
        print(line)
    wakes = [wake for wake, gifts in hand_overs if gifts]
    print_figure("  hand-overs", len(wakes))
    if len(wakes) > 2:
        first, *later = (wake["seconds"] / wake["bytes"] for wake in wakes)
        usual = statistics.median(later)
        print_figure("  median GiB", statistics.median(wake["bytes"] for wake in wakes) / GIB)
        print_figure("  median ms for each GiB", usual * GIB * 1e3)
        print_figure("  the first, relative to that", first / usual, at_most=2)
        print_figure("  the slowest later one, relative to that", max(later) / usual)
