"""The map's access, search, naming and layout, in headless Chromium, wide and at a phone's size."""

import subprocess
import time
from datetime import UTC, datetime
from itertools import combinations

import pytest
from playwright.sync_api import expect

from roamcast.web.live_map import FRESH_S
from tests.support.browser import MARKUP
from tests.support.helpers import drive, event
from tests.support.servers import free_port, serving, wait_until

SIZES = pytest.mark.parametrize("size", [(1280, 720), (390, 664)], ids=["wide", "phone"])
DEPOTS = [f"Northern Distribution Centre, gate {n}" for n in (1, 2)]
# The number of pixels that are drawn on each canvas: the grid with the trails, and the dots.
INKED = """[...document.querySelectorAll('#map canvas')].map((c) => c.getContext('2d')
    .getImageData(0, 0, c.width, c.height).data.filter((v, i) => i % 4 == 3 && v > 40).length)"""


def opened(page, url, size):
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    page.goto(url)
    return page


def inked(page, layer, is_drawn=True):
    wait_until(lambda: bool(page.evaluate(INKED)[layer]) == is_drawn, "the canvas", 30)


def find(page, text):
    page.fill("#search", text)
    page.press("#search", "Enter")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tiles = f"http://127.0.0.1:{free_port()}/{{z}}/{{x}}/{{y}}.png"
    with serving(tmp_path_factory.mktemp("map"), "--tiles-url", tiles) as http:
        yield http


@pytest.fixture
def http(server):
    yield server
    time.sleep(FRESH_S)
    for user in server.get("/map/everyone")["users"]:
        server.ask("DELETE", f"/users/{user}")
    time.sleep(FRESH_S)


@SIZES
def test_the_view_follows_a_phone_and_an_erasure_leaves_no_trace(page, http, size):
    user = f"anna/pixel-{size[0]}"
    http.post(event(0, user=user))
    opened(page, http.url, size)
    expect(page.locator(".figures").last).to_contain_text("1user shown")
    for fix in drive(1, 4, 1500, 6000, user=user):
        http.post(fix)
        page.wait_for_timeout(1100)
    inked(page, 0), inked(page, 1)  # The phone has left the first view, and is still on the map.
    find(page, "anna")
    expect(page.locator("#name")).to_have_text(user)
    page.reload()
    expect(page.locator("#now")).to_contain_text("No visit yet")
    for fix in drive(4, 6, 6000, 6400, user=user):
        http.post(fix)
        page.wait_for_timeout(1100)
    page.fill("#search", "ann")
    expect(page.locator("#matches")).to_contain_text(user)
    inked(page, 0)
    http.ask("DELETE", f"/users/{user}")
    expect(page.locator("#now")).to_have_text("There is no such user.")
    expect(page.locator("#matches li")).to_have_count(0)
    inked(page, 0, False), inked(page, 1, False)
    page.check("#streets")
    expect(page.locator("#tile-trouble")).to_be_visible()


@SIZES
def test_parked_vans_long_names_and_naming(page, http, size):
    vans = [f"van-{size[0]}-{n}" for n in range(3)]
    spots = [(DEPOTS[0], 5000), ("yard", 0), (DEPOTS[1], 5100), ("yard", 0)] * 4
    http.post(
        [
            event(90 * n, m, user=van, place=place)
            for van in vans
            for n, (place, m) in enumerate(spots)
        ]
    )
    opened(page, http.url, size)
    expect(page.locator("#users")).to_have_text("3")
    page.click("#map")
    page.locator(".leaflet-popup").get_by_text(vans[2]).click()
    expect(page.locator("#decision")).to_have_text("expected to return")
    labels = page.locator(".leaflet-tooltip:visible")
    for depot in DEPOTS:
        expect(labels.filter(has_text=depot)).to_have_count(1)
        expect(page.locator("#places").get_by_text(depot)).to_be_in_viewport(ratio=1)
    boxes = [each.bounding_box() for each in (*labels.all(), page.locator("#legend"))]
    for a, b in combinations(boxes, 2):
        assert any(
            a[k] + a[n] <= b[k] or b[k] + b[n] <= a[k] for k, n in (("x", "width"), ("y", "height"))
        )

    page.locator("#places li").first.get_by_label("Name this place").click()
    page.keyboard.type(MARKUP + "\n")
    expect(page.locator("#places li").first).to_contain_text(MARKUP)
    expect(labels.filter(has_text=MARKUP)).to_have_count(1)
    page.fill("#new-name", "yard")
    page.press("#new-name", "Enter")
    expect(page.locator("#naming-result")).to_contain_text("id of another")
    assert not page.locator("img[src=x]").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= size[0]

    http.post(event(0, 900_000, user=f"far-{size[0]}"))
    expect(page.locator("#users")).to_have_text("4")
    page.click("#all")
    expect(page.locator("#user")).to_be_hidden()
    expect(page.locator(".leaflet-control-scale")).to_contain_text("00 km")


def test_local_time_follows_a_clock_change_and_a_place_keeps_its_name(page, http):
    # Summer time ends in Lyon at 01:00 UTC on 27 October 2024.
    start_s = datetime(2024, 10, 26, 20, tzinfo=UTC).timestamp()
    stays = [
        (0, 12, 0),
        (13, 14, 3000),
        (15, 16, 6000),
        (17, 18, 3000),
        (19, 20, 6000),
        (21, 22, 6000),
    ]
    times = ({"time": start_s + 3600 * a, "until": start_s + 3600 * b} for a, b, _ in stays)
    first, *rest = (
        event(0, m, user="night") | each for (_, _, m), each in zip(stays, times, strict=True)
    )
    http.post(first)
    page.goto(http.url)
    expect(page.locator("#users")).to_have_text("1")
    find(page, "night")
    expect(page.locator("#leave")).to_have_text("Sun 09:00")
    http.post(rest[:4])
    options = page.locator("#named option")
    expect(options).to_have_count(3)
    names = {
        each.get_attribute("value"): each.inner_text().split(" (")[0] for each in options.all()
    }
    http.post(rest[4:])
    expect(options.first).to_contain_text("3 visits")
    assert {
        each.get_attribute("value"): each.inner_text().split(" (")[0] for each in options.all()
    } == names


def test_tokens_and_a_restart(page, tmp_path):
    def log_in(token):
        page.fill("#token", token)
        page.press("#token", "Enter")

    options = "--port", free_port(), "--model", "markov"
    with serving(tmp_path, *options, "--token", "old") as http:
        opened(page, http.url, (390, 664))
        log_in("\u201cold\u201d")
        expect(page.locator("#login-why")).to_contain_text("it is wrong")
        log_in("old")
        expect(page.locator("#example")).to_contain_text("Bearer old")
        subprocess.run(
            page.inner_text("#example").replace("curl", "curl -sf"), shell=True, check=True
        )
        http.post([event(60 * n, user="anna", place="ab"[n % 2]) for n in range(5)], "/?token=old")
        expect(page.locator("#users")).to_have_text("2")
        find(page, "anna")
        expect(page.locator("#verdicts i")).to_have_count(8)
    with serving(tmp_path, *options, "--token", "new"):
        expect(page.locator("#login")).to_be_visible()
        expect(page.locator("#login-why")).to_contain_text("it is wrong")
        assert "anna" not in page.content() and not page.evaluate(INKED)[1]
        log_in("new")
        expect(page.locator("#verdicts i")).to_have_count(8)
        page.click("#sign-out")
        expect(page.locator("#login-why")).to_contain_text("Enter the server's")
        assert page.evaluate("sessionStorage.length") == 0
