"""Headless Chromium, for the tests and the benchmarks."""

import shutil

MARKUP = '<img src=x onerror="console.error(1)">/é'


def chromium(playwright):
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    return playwright.chromium.launch(executable_path=next(filter(None, found), None))
