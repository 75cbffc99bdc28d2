import argparse
import sys

from . import __doc__ as description
from .results import TARGET_RATIO, Results
from .rows import PEER_ROWS, ROWS, VMM_ROWS, RowProcess
from .settings import Settings


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "larger_than_gpu", description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "rows", nargs="*", help=f"vmm's: {' '.join(VMM_ROWS)}\nthe others': {' '.join(PEER_ROWS)}"
    )
    parser.add_argument("--only-vmm", action="store_true", help="leave out the others' rows")
    parser.add_argument(
        "--ratios",
        type=float,
        nargs="+",
        default=[TARGET_RATIO, 3],
        help="a model's size, relative to its memory. Only streaming runs at more than the first",
    )
    parser.add_argument("--tokens", type=int, default=8192, help="of a long prompt")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--tune-decoding", action="store_true", help="instead of the default plan")
    parser.add_argument("--profile", action="store_true", help="of each stream, after each timing")
    parser.add_argument("--tiny", action="store_true", help="small models, to try the program")
    parser.add_argument("--time-limit", type=float, default=120, help="of each row, in seconds")
    arguments = parser.parse_args()
    if unknown := [row for row in arguments.rows if row not in ROWS]:
        parser.error(f"there is no row '{unknown[0]}'. The rows are: {' '.join(ROWS)}")
    if min(arguments.ratios) <= 1:
        parser.error("--ratios must be above 1")
    if min(arguments.tokens, arguments.repeats) < 1:
        parser.error("--tokens and --repeats must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    settings = Settings(
        ratios=arguments.ratios,
        tokens=arguments.tokens,
        repeats=arguments.repeats,
        tunes_decoding=arguments.tune_decoding,
        is_tiny=arguments.tiny,
        prints_profiles=arguments.profile,
    )
    names = [row for row in arguments.rows or ROWS if row in VMM_ROWS or not arguments.only_vmm]
    processes = [RowProcess(name, settings) for name in names]
    for process in processes:  # So that no import disturbs a timing.
        process.wait_for_imports(arguments.time_limit)

    results = Results()
    for process in processes:
        results = process.run(results, arguments.time_limit)
    results.print_comparison(settings.ratios[0])
    for failure in results.failures:
        print(f"FAILED: {failure}")
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
