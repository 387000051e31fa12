import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.browser import chromium

expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        page = chromium(playwright).new_page()
        page.errors, page.asked = [], []
        page.on("console", lambda said: said.type == "error" and page.errors.append(said.text))
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda request: page.asked.append(request.url))
        yield page
