"""Headless Chromium, for the tests and the benchmarks."""

import shutil


def chromium(playwright):
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    return playwright.chromium.launch(executable_path=next(filter(None, found), None))
