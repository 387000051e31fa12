"""These helpers measure the time and memory that a command or a call costs, and print them."""

import os
import subprocess
import sys
import time
from typing import NamedTuple

from tests.support.servers import ROAMCAST

# A child's peak memory starts from its parent's, so this small script starts the command.
_METER = """import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)"""


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float = 0
    said: str = ""


def of_process(*command, **options):
    done = subprocess.run(
        [sys.executable, "-c", _METER, *map(str, command)],
        capture_output=True,
        text=True,
        **options,
    )
    assert not done.returncode, done.stderr
    return Cost(*map(float, done.stdout.split()), done.stderr)


def of_command(*arguments, **options):
    return of_process(*ROAMCAST, *arguments, **options)


def of_call(function, *arguments):
    started = time.perf_counter(), sum(os.times()[:2])
    function(*arguments)
    return Cost(time.perf_counter() - started[0], sum(os.times()[:2]) - started[1])


def show(label, n, cost):
    peak = f"{cost.peak_mb:>7,.0f} MB" if cost.peak_mb else ""
    rates = f"{n / cost.wall_s:>11,.0f}/s{1e6 * cost.cpu_s / n:>12,.2f} CPU µs each"
    print(f"  {label:30}{n:>12,}{cost.wall_s:>8.2f} s{rates}{peak}", flush=True)
