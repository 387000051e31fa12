"""This benchmark measures the live map's frame rate while 5,000 users move.

python -m benchmarks.map
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from tests.support import servers
from tests.support.browser import chromium

USERS, SECONDS = 5000, 15
COUNT_FRAMES = """() => {
  window.frameTimes = [];
  const count = (ms) => frameTimes.push(ms) && requestAnimationFrame(count);
  requestAnimationFrame(count);
}"""


def main(folder):
    rng = np.random.default_rng(0)
    starts, steps = rng.normal((45.76, 4.84), 0.04, (USERS, 2)), rng.normal(0, 0.002, (USERS, 2))
    with servers.serving(folder) as http, sync_playwright() as playwright:
        page = chromium(playwright).new_page(viewport={"width": 1360, "height": 820})
        page.goto(http.url)
        for second in range(SECONDS):
            spots, time_s = (starts + second * steps).tolist(), 1_714_543_200 + 60 * second
            http.post(
                [{"user": i, "time": time_s, "lat": y, "lon": x} for i, (y, x) in enumerate(spots)]
            )
            if second == 3:
                page.evaluate(COUNT_FRAMES)
            time.sleep(1)
        assert page.inner_text("#users") == f"{USERS:,}"
        gaps_ms = np.diff(page.evaluate("frameTimes"))
    print(f"{1000 / gaps_ms.mean():.0f} frames a second; p99 {np.percentile(gaps_ms, 99):.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
