"""Stays and corrections over HTTP, and files from real devices' bug reports."""

from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import orjson
import polars as pl
import pytest

from roamcast import Forecaster
from roamcast.models.registry import host_for
from roamcast.models.settings import Settings
from roamcast.state.sqlite import SqliteStore
from roamcast.stream import clock
from roamcast.stream.engine.embedded import EmbeddedEngine
from roamcast.web.embedded_service import EmbeddedService
from tests.support.helpers import batch, drive, event, metres, roamcast, stay
from tests.support.posting import stays_from
from tests.support.servers import serving, wait_until

CASES = Path(__file__).parent.parent / "cases"
ROUTINE = {"H": (45.75, 4.85), "W": (45.78, 4.88), "G": (45.765, 4.82)}
THROUGH_A_TUNNEL = [*stay(0, 30), *drive(30, 40, 0, 5000), *drive(60, 70, 15_000, 20_000)]


def letters(stays):
    """Spell stays with the routine's home, work and gym, and `?` for anywhere else."""

    def letter(each):
        near = (
            k for k, (lat, lon) in ROUTINE.items() if metres(each, {"lat": lat, "lon": lon}) < 900
        )
        return next(near, "?")

    return "".join(map(letter, stays.iter_rows(named=True)))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("serve"), "--model", "markov") as http:
        yield http


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("00-reference.csv", "HWGHWGH"),
        ("01-significant-mode.jsonl", "HWGHWGHWG"),
        ("02-ignition-only.csv", "WGHWGHWG"),
        ("08-sign-flip.csv", "HWGHWGH"),
        ("11-noise-no-accuracy.csv", "H"),
        ("12-two-devices.csv", "HWGH"),
        ("15-rollover.jsonl", "HWGHWGH"),
        ("16-pings.jsonl", "HWGH"),
        ("17-edge-of-named-place/fixes.csv", "HWG" * 5 + "H"),
    ],
)
def test_a_file_gives_its_right_stays(name, right, tmp_path):
    visits, stays, places = tmp_path / "v.csv", tmp_path / "s.parquet", CASES / name / ".."
    options = ("--places", places.resolve() / "places.geojson") if "/" in name else ()
    outputs = "--visits-out", visits, "--stays-out", stays
    said = roamcast("replay", CASES / name, "--model", "markov", *options, *outputs).said
    found = pl.read_parquet(stays)
    assert letters(pl.read_csv(visits)) == letters(found) == right
    assert found["place"].n_unique() == len(set(right))
    assert set(found["since"].dt.year()) == {2024}
    assert "/" in name or (found["announced"] - found["since"]).dt.total_minutes().max() <= 15
    assert "1 user" in said and ("two devices" in said) == ("two-devices" in name)


@pytest.mark.parametrize(
    ("name", "right"), [("14-queue-after-live-fix", "HWGH"), ("15-rollover", "HWGHWGH")]
)
def test_lines_that_are_posted_one_by_one_give_the_right_stays(server, name, right):
    for line in (CASES / f"{name}.jsonl").read_bytes().splitlines():
        message = orjson.loads(line)
        server.post(message if "_type" in message else message | {"user": name}, f"/?user={name}")
    assert not server.get(f"/rejections?user={name}")
    stays = stays_from(server, [name])
    assert letters(stays) == right and set(stays["since"].dt.year()) == {2024}


def test_a_trace_that_is_too_sparse_is_called_so():
    for every, is_sparse in (180, True), (20, False):
        forecaster = Forecaster("markov")
        forecaster.learn_many(pl.DataFrame(drive(0, 1800, 0, 50_000, every=every)))
        assert ("too sparse" in str(forecaster.summary)) == is_sparse


def test_stays_come_in_pages_that_never_part_the_check_ins_of_one_instant(server):
    server.post([event(i // 2, user="a/stays", place=f"p{i}") for i in range(7)])
    path, pages, after = f"/users/{quote('a/stays', safe='')}/stays?limit=3", [], "&"
    while after:
        page = server.get(path + after)
        pages.append([each["place"] for each in page["stays"]])
        after = page["next"] and f"&after={page['next']}"
    assert pages == [["p0", "p1", "p2", "p3"], ["p4", "p5", "p6"]]
    assert server.get("/users/nobody/stays") == {"stays": [], "next": None}
    for query in "limit=0", "limit=1001", "limit=x", "after=soon":
        status, body = server.ask("GET", f"/users/u/stays?{query}")
        assert status == 400 and query.split("=")[0] in body["error"]


def assert_a_retraction_is_streamed(http):
    with http.open("GET", "/corrections?user=u") as stream:
        http.post(THROUGH_A_TUNNEL)
        data = next(line for line in stream if line.startswith(b"data: "))
    assert orjson.loads(data[6:])["kind"] == "retracted"
    assert [each["until"] for each in http.get("/users/u/stays")["stays"]] == [
        "2024-05-01T06:30:00Z"
    ]


def test_serve_streams_a_retraction(server):
    assert_a_retraction_is_streamed(server)


def test_a_worker_streams_a_retraction_and_puts_it_on_the_topic(live):
    assert_a_retraction_is_streamed(live.worker("--model", "markov", "--partitions", 1).http())
    assert [orjson.loads(line)["kind"] for line in live.read("--topic", "corrections")] == [
        "retracted"
    ]


def test_serve_fires_a_timer_that_it_was_restarted_with(tmp_path):
    settings, events = Settings("markov"), batch([event(0)])
    events.columns.received_ms[:] = clock.now_ms() - 12 * 60_000
    store = SqliteStore.open(tmp_path / "roamcast.db", settings.visit_rule)
    with closing(store):
        service = EmbeddedService(EmbeddedEngine(store, settings, [host_for(settings)]))
        service.take(events)
        service.tick(clock.now_ms() - 60_000)
        assert not service.monitor.summary.visits
    with serving(tmp_path) as http:
        wait_until(lambda: http.ask("GET", "/users/u/forecast")[0] == 200, "the timer")
        assert http.get("/users/u/forecast")["at"]["presumed"]
