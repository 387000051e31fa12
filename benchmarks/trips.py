"""This benchmark scores the forecasts on the way, for each simulated device and for some files.

    python -m benchmarks.trips [FILE ...]

Each row holds the figures of `roamcast evaluate`, half way through the trips unless it says "3/4".
"""

import argparse
import tempfile
from pathlib import Path

import orjson

from benchmarks import inputs
from roamcast.simulation.devices import DEVICES
from tests.support.helpers import roamcast

PEOPLE, DAYS = 30, 42
HEADING = (
    "trips", "top-1", "departed", "ahead", "top-1 3/4", "km", "departed", "sure", "right", "ece",
    "eta miss", "by speed", "covered", "home", "warning", "false",
)  # fmt: skip


def show(name, path):
    (line,) = roamcast("evaluate", path, "--model", "adaptive", "--json", timeout=1200).lines
    if not (trips := orjson.loads(line).get("enroute")):
        print(f"{name:20} has no trip that was recorded from end to end")
        return
    half, home = trips["half"], trips["heading_home"]
    figures = [
        *(rule["top1"] for rule in half["places"].values()),
        trips["three_quarters"]["places"]["enroute"]["top1"],
        *(half["places"][rule]["median_km"] for rule in ("enroute", "departed")),
        *(half[key] for key in ("sure", "right_if_sure", "top_place_ece")),
        *half["eta_miss_min"].values(),
        half["eta_coverage"],
        *(home[key] for key in ("foreseen", "median_warning_min", "false_alarms")),
    ]
    cells = (f"{figure['value']:9.3f}" if figure else f"{'-':>9}" for figure in figures)
    print(f"{name:20}{trips['trips']:9,}", *cells, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    print(" " * 19, *(f"{title:>9}" for title in HEADING))
    for path in parser.parse_args().files:
        show(path.stem, path)
    with tempfile.TemporaryDirectory() as folder:
        for device in DEVICES:
            size = "--users", PEOPLE, "--days", DAYS, "--seed", inputs.SEED
            roamcast("simulate", *size, "--device", device, "--out", path := f"{folder}/t.parquet")
            show(device, path)


if __name__ == "__main__":
    main()
