"""The map, in headless Chromium."""

from playwright.sync_api import expect

from tests.support.browser import MARKUP
from tests.support.helpers import errand, event
from tests.support.servers import serving
from tests.support.vans import at_s, depot_file, ending_now, rounds, until


def test_from_no_data_to_a_picked_user_whose_forecast_changes(page, tmp_path):
    def check_in(hour):
        place = [MARKUP, "office"][hour % 2]
        http.post(event(60 * hour, 2000 * (hour % 2), user=MARKUP, place=place), "/?token=secret")

    with serving(tmp_path, "--token", "secret") as http:
        page.goto(f"{http.url}/#token=secret")
        expect(page.get_by_text("No locations yet")).to_be_visible()
        for hour in range(6):
            check_in(hour)
        expect(page.locator("#users")).to_have_text("1")
        page.locator("#map").click()  # it is centred on the only user
        expect(page.locator("#name")).to_have_text(MARKUP)
        expect(page.locator("#places li").first).to_contain_text(MARKUP)
        check_in(6)
        expect(page.locator("#places li").first).to_contain_text("office")
        expect(page.locator("#verdicts div").first.locator("i")).to_have_count(6)
        expect(page.locator("#models")).to_contain_text("adaptive")

        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert not page.errors and not page.locator("img[src=x]").count()
        assert all(url.startswith(http.url) and "secret" not in url for url in page.asked)

        page.evaluate("sessionStorage.clear()")
        expect(page.get_by_text("This map needs a token")).to_be_visible()
        page.fill("#token", "secret")
        page.press("#token", "Enter")
        expect(page.locator("#status")).to_contain_text("latest fix")


def test_a_moving_users_distances_and_arrival_times_change_as_they_go(page, tmp_path):
    trips = [*errand(0, 8000), *errand(100, 8000)]
    with serving(tmp_path) as http:
        http.post(trips[:136])
        page.goto(http.url)
        expect(page.locator("#users")).to_have_text("1")
        page.click("#anyone")
        expect(page.locator("#now")).to_contain_text("on the way from")
        expect(page.locator("#places li").first).to_contain_text("6.0 km E · 10:")
        http.post(trips[136:146])
        expect(page.locator("#places li").first).to_contain_text("2.0 km E · 10:")
        http.post(trips[146:170])
        expect(page.locator("#leave-range")).to_contain_text("expected to leave")
        assert not page.errors


def test_the_list_a_users_day_a_places_arrivals_and_the_load(page, tmp_path):
    events = ending_now(until(rounds(vans=11, days=4), at_s(3, 16.8)))
    with serving(tmp_path, "--places", depot_file(tmp_path)) as http:
        http.post([{**e, "user": e["user"].replace("van-9", "z" + MARKUP)} for e in events])
        page.goto(http.url)
        expect(page.locator("#everyone li")).to_have_count(10)
        page.click("#later")
        page.locator("#everyone").get_by_text("z" + MARKUP).click()
        expect(page.locator("#strip .slot")).to_have_count(36)
        expect(page.locator("#strip-key")).to_contain_text("depot")

        page.select_option("#place", "depot")
        expect(page.locator("#coming li")).to_have_count(10)
        expect(page.locator("#expected")).to_contain_text("0 there now")
        page.check("#load")
        expect(page.locator("path.load")).not_to_have_count(0)
        page.fill("#horizon", "0")  # All are on the road now.
        expect(page.locator("path.load")).to_have_count(0)
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert not page.errors and not page.locator("img[src=x]").count()


def test_the_demo_goes_on_live(page, tmp_path):
    with serving(tmp_path, "--users", 5, "--days", 3, "--map", command=["demo"]) as http:
        page.goto(http.url)
        expect(page.locator("#status")).to_contain_text("4 Jan")
        page.click("#anyone")
        expect(page.locator("#chance")).to_contain_text("%")
        assert not page.errors
