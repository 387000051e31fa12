"""This benchmark measures the forecasts per CPU second of `roamcast replay`.

    python -m benchmarks.replay FILE ...

The whole command is counted: starting Python, reading the file and writing JSON.
"""

import os
import re
import sys
from pathlib import Path

from benchmarks.costs import of_command

if __name__ == "__main__":
    of_command("demo", "--users", 3)  # This run fills Numba's cache, so compiling is not timed.
    for path in sys.argv[1:]:
        for model in ("markov", "stmp-psp", "adaptive"):
            cost = of_command("replay", path, "--model", model, "--out", os.devnull)
            n = int(re.search(r"([\d,]+) forecasts", cost.said)[1].replace(",", ""))
            print(f"{Path(path).name:28}{model:10}{n:>9,}{n / cost.cpu_s:>8,.0f}/CPU s")
