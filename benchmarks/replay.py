"""Forecasts per CPU second through `roamcast replay`: python -m benchmarks.replay FILE ...

The whole command is counted: starting Python, reading the file and writing JSON.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.servers import ROAMCAST


def measure(path, model):
    before = os.times()
    command = [*ROAMCAST, "replay", path, "--model", model, "--out", os.devnull]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    after = os.times()
    cpu_s = sum(after[2:4]) - sum(before[2:4])
    forecasts = int(re.search(r"([\d,]+) forecasts", said)[1].replace(",", ""))
    print(f"{Path(path).name:28}{model:10}{forecasts:>9,}{forecasts / cpu_s:>8,.0f}/CPU s")


if __name__ == "__main__":
    subprocess.run([*ROAMCAST, "demo", "--users", "3"], check=True, capture_output=True)  # compile
    for path in sys.argv[1:]:
        for model in ("markov", "stmp-psp", "adaptive"):
            measure(path, model)
