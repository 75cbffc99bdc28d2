"""Runs the random program of one seed, and prints its trace. It knows nothing of vmm."""

import argparse
import itertools
import random
import subprocess
import sys

from .callers import BINDINGS
from .deck import STEPS, deal, deck, matches
from .program import Program
from .steps import finish


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m differential", description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--steps", type=int, help="by default, one deck")
    parser.add_argument("--kinds", nargs="+", default=["*"], help="patterns of the steps to deal")
    parser.add_argument("--only", type=int, nargs="*", help="leave out the steps of other numbers")
    parser.add_argument("--without", nargs="*", default=[], help="patterns of steps to leave out")
    parser.add_argument("--by", nargs=argparse.REMAINDER, help="a command to run between calls")
    options = parser.parse_args()
    if not (cards := deck(options.kinds)):
        parser.error("no step is of those kinds")
    return options, itertools.islice(deal(options.seed, cards), options.steps or len(cards))


def main():
    options, names = parse_arguments()
    moments = random.Random(options.seed)

    def interrupt(chance):
        if options.by and program.primaries and moments.random() < chance:
            subprocess.run(options.by, check=True)
            print("# interrupted")

    def is_wanted(number, name):
        is_chosen = options.only is None or number in options.only
        return is_chosen and not matches(name, options.without)

    sys.stdout.reconfigure(line_buffering=True)  # A crash must leave the trace up to its call.
    binding = BINDINGS[options.seed % len(BINDINGS)]
    program = Program(binding, lambda line: print(f"  {line}"), interrupt)
    print(f"# seed {options.seed}, functions by {binding}\n0 start")
    program.start()
    for number, name in enumerate([*names, "finish"], 1):
        print(number, name)
        program.begin_step(options.seed, number)
        with program.only_if(is_wanted(number, name)):
            (finish if name == "finish" else STEPS[name][0])(program)
    if program.second and (status := program.second.close()):
        sys.exit(f"the second process ended with status {status}")


main()
