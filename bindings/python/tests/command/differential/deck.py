"""The kinds of step. The program deals them from a shuffled deck, so that none is missed."""

import fnmatch
import functools
import itertools
import random

STEPS = {}  # The function and the number of cards, by name.


def step(cards):
    def register(function):
        STEPS[function.__name__] = function, cards
        return function

    return register


def step_for_each(cases, cards=1):
    """One kind of step for each entry. The function gets the entry's value too."""

    def register(function):
        for name, case in cases.items():
            run = functools.partial(function, case=case)
            STEPS[f"{function.__name__}:{name}"] = run, cards
        return function

    return register


def matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def deck(patterns):
    kinds = sorted(name for name in STEPS if matches(name, patterns))
    return [name for name in kinds for _ in range(STEPS[name][1])]


def deal(seed, cards):
    """Yields them again and again, each time in a new order."""
    for number in itertools.count():
        yield from random.Random(f"{seed} deck {number}").sample(cards, len(cards))
