"""This benchmark measures the forecasts per CPU second of `roamcast replay`.

    python -m benchmarks.replay FILE ... [--beside CHECKOUT] [--model NAME]

The whole command is counted: starting Python, reading the file and writing JSON. With `--beside`,
another checkout of the project replays each file at the same time, and so at the same speed of the
machine.
"""

import argparse
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.costs import of_command

HERE = Path(__file__).parent.parent


def rate(path, model, checkout):
    """Return how many forecasts a checkout makes from a file, and how many in a CPU second."""
    cost = of_command("replay", path, "--model", model, "--out", os.devnull, cwd=checkout)
    n = int(re.search(r"([\d,]+) forecasts", cost.said)[1].replace(",", ""))
    return n, n / cost.cpu_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--beside", type=Path, action="append", default=[], metavar="CHECKOUT")
    parser.add_argument("--model", action="append")
    given = parser.parse_args()
    checkouts = HERE, *given.beside
    for model in given.model or ("markov", "stmp-psp", "adaptive"):
        for checkout in checkouts:  # This fills Numba's cache, so that compiling is not timed.
            of_command("demo", "--users", 3, "--model", model, cwd=checkout)
        for path in given.files:
            with ThreadPoolExecutor(len(checkouts)) as pool:
                (n, ours), *others = pool.map(partial(rate, path.resolve(), model), checkouts)
            ratios = "".join(f", {ours / theirs:.2f}× {theirs:,.0f}" for _, theirs in others)
            print(f"{path.name:28}{model:10}{n:>9,}{ours:>8,.0f}/CPU s{ratios}", flush=True)


if __name__ == "__main__":
    main()
