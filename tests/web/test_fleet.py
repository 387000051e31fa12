"""The questions with a horizon over HTTP, on `serve` and on workers."""

import orjson

from tests.support.helpers import event, roamcast
from tests.support.servers import serving, wait_until
from tests.support.vans import at_s, depot_file, ending_now, rounds, until

VANS = [f"van-{n}" for n in range(6)]
ARRIVALS = "/places/depot/arrivals"


def homing():
    """Events up to now, when all six vans are on their way back to the depot."""
    return ending_now(until(rounds(days=6), at_s(5, 16.8)))


def pages(http, path, items):
    found, after = [], ""
    while after is not None:
        page = http.get(f"{path}?limit=2&after={after}")
        found, after = found + page[items], page["next"]
    return found


def listed(http, path="/users"):
    """The users in a list, or None while the server is not ready to say."""
    status, body = http.ask("GET", path)
    return sorted(each["user"] for each in body["users"]) if status == 200 else None


def test_the_lists_are_paged_and_follow_posts_and_erasures(tmp_path):
    with serving(tmp_path, "--places", depot_file(tmp_path)) as http:
        assert http.get("/users")["users"] == http.get(ARRIVALS)["users"] == []
        http.post(homing())
        users = pages(http, "/users", "users")
        assert [(u["user"], u["state"], u["next_place"]) for u in users] == [
            (van, "moving", "depot") for van in VANS
        ]
        assert [p["users"] for p in pages(http, "/places", "places")] == [1] * 6 + [6]
        assert sum(a["arrivals"] for a in pages(http, "/areas", "areas") if a["label"]) > 4
        coming = pages(http, ARRIVALS, "users")
        assert sorted(each["user"] for each in coming) == VANS

        # Late events are held for a minute, but count at once.
        now_s = homing()[-1]["time"]
        http.post({**event(0, user="late", place="a"), "time": now_s})
        assert "late" in listed(http)
        http.post({**event(0, user="late", place="b"), "time": now_s - 3600})
        assert http.ask("GET", "/places/b/arrivals")[0] == 200
        http.ask("DELETE", "/users/late")

        http.ask("DELETE", "/users/van-0")
        assert listed(http) == listed(http, ARRIVALS) == VANS[1:]
        assert len(http.get("/places")["places"]) == 6
        assert http.ask("GET", "/users/van-0/outlook")[0] == 404


def test_bad_questions_are_refused_with_a_reason(tmp_path):
    refusals = {
        "/users/van-0/outlook?hours=0": (400, "hours"),
        "/users/van-0/outlook?hours=soon": (400, "whole number"),
        "/users/van-0/eta": (400, "?place="),
        "/users/van-0/eta?place=moon": (404, "no such place"),
        "/users/van-0/eta?place=home&within_min=9999": (400, "2,880"),
        "/places/moon/arrivals": (404, "no place has this id"),
        f"{ARRIVALS}?after=x": (400, "`next`"),
        "/areas?within_min=20": (400, "15, 30, 60"),
        "/users?limit=1001": (400, "limit"),
    }
    with serving(tmp_path, "--places", depot_file(tmp_path), "--token", "secret") as http:
        http.post(homing(), "/?token=secret")
        for path, (status, why) in refusals.items():
            assert http.ask("GET", path)[0] == 401
            got, body = http.ask("GET", path, Authorization="Bearer secret")
            assert got == status and why in body["error"], (path, body)


def test_serve_and_a_worker_agree(live, tmp_path):
    places, events = ("--places", depot_file(tmp_path)), homing()
    worker = live.workers(1, *places, "--partitions", 1)[0].http()
    paths = "/users/van-2/outlook", "/users/van-2/eta?place=home", "/users", ARRIVALS, "/areas"
    with serving(tmp_path, *places) as http:
        http.post(events)
        worker.post(events)
        live.wait_for(len(events))

        def timeless(server, path):
            body = server.get(path)
            for record in body, *body.get("areas", ()):
                record["time"] = record["id"] = None
            return body

        for path in paths:  # A renewal may fall between the two requests.
            wait_until(lambda p=path: timeless(http, p) == timeless(worker, p), path)


def test_any_worker_answers_for_all_through_a_kill_a_retraction_and_an_erasure(live, tmp_path):
    options = "--places", depot_file(tmp_path), "--partitions", 4, "--publish-areas"
    workers = live.workers(2, *options)
    first, second = sorted(workers, key=lambda worker: min(worker.partitions()))
    servers = [first.http(), second.http()]

    def all_say(is_right, what):
        for http in servers:
            wait_until(lambda h=http: is_right(h), what)

    def n_at_the_depot(http):
        return http.ask("GET", ARRIVALS)[1].get("now")

    all_say(lambda http: listed(http) == [], "an empty fleet")
    servers[0].post(events := ending_now(until(rounds(days=3), at_s(2, 18))))
    all_say(lambda http: n_at_the_depot(http) == 6, "all vans at the depot")

    # A new user falls silent, and is presumed to be at the depot until their next fix is far off.
    fix = {**events[-1], "user": "guest", "time": events[-1]["time"] - 780}
    live.produce([fix], timestamp=1000 * fix["time"])
    all_say(lambda http: n_at_the_depot(http) == 7, "the presumed stay")
    servers[1].post({**fix, "time": fix["time"] + 780, "lat": fix["lat"] + 0.15})
    all_say(lambda http: listed(http) == VANS and n_at_the_depot(http) == 6, "the retraction")

    first.process.kill()
    wait_until(lambda: len(second.partitions()) == 4, "the other worker to take over")
    servers[0] = live.worker(*options).http()
    all_say(lambda http: listed(http) == VANS, "the same users after a rebalance")
    roamcast("forget", "van-0", "--state", live.state, "--namespace", live.namespace)
    all_say(lambda http: listed(http) == VANS[1:] and n_at_the_depot(http) == 5, "the erasure")

    wait_until(lambda: live.raw("areas"), "the areas to be published")
    for record in live.raw("areas"):
        area = orjson.loads(record.value)
        assert record.key.decode() == area["area"] and max(area["now"] or 0, area["expected"]) >= 5
