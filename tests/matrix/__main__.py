"""Runs the random matrix: `python -m tests.matrix 0-99`. It prints a line for each draw, and a tally."""

import argparse
import os
import sys
import time
import traceback
from collections import Counter
from contextlib import contextmanager

import tests.conftest  # noqa: F401  (the tests' environment, set before torch is imported)
from tests.matrix.draws import draw
from tests.matrix.verdict import check


def seed_range(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


@contextmanager
def output_to(file):
    """By descriptor, so that it holds for the ranks too."""
    saved = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    for stream in saved:
        os.dup2(file.fileno(), stream.fileno())
    try:
        yield
    finally:
        for stream, descriptor in saved.items():
            stream.flush()
            os.dup2(descriptor, stream.fileno())
            os.close(descriptor)


def outcome_of(drawn):
    try:
        refusal = check(drawn)
    except Exception:
        return "FAILED", f"\n{traceback.format_exc()}"
    return ("matches", "") if refusal is None else ("refused", f" | {' '.join(refusal.split())}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seed_range, help="such as 7 or 0-99")
    parser.add_argument("--log", default=os.devnull, help="a file for what the ranks print")
    args = parser.parse_args()
    tally = Counter(matches=0, refused=0, FAILED=0)
    with open(args.log, "a") as log:
        for seed in (seed for seeds in args.seeds for seed in seeds):
            drawn = draw(seed)
            start = time.monotonic()
            with output_to(log):
                outcome, detail = outcome_of(drawn)
            tally[outcome] += 1
            print(f"{seed:4} {outcome:7} {time.monotonic() - start:4.0f} s | {drawn}{detail}", flush=True)
    print(", ".join(f"{outcome}: {count}" for outcome, count in tally.items()))
    return 1 if tally["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
