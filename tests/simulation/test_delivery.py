"""The disorders of delivery, and posting a trace in one."""

import orjson
import polars as pl
import pytest

from roamcast.simulation.delivery import DISORDERS, delivered
from roamcast.traces import table
from tests.support.posting import POST_BYTES, POST_EVENTS, posts_of

HOUR_MS, STEP_MS, DAYS = 3_600_000, 600_000, 4
# Both users report every ten minutes from midnight, at a longitude where the sun keeps UTC.
ROWS = pl.DataFrame(
    {"user": user, "time": 24 * HOUR_MS + i * STEP_MS, "lat": 50.0, "lon": 0.0}
    for i in range(DAYS * 144)
    for user in "ab"
)


def backlogs(rows):
    """Return the time of each event of user `a` that late ones follow, and their times."""
    latest = rows.filter(user="a").with_columns(latest=pl.col("time").cum_max())
    late = latest.filter(pl.col("time") < pl.col("latest"))
    return late.group_by("latest", maintain_order=True).agg("time").rows()


@pytest.mark.parametrize("disorder", DISORDERS)
def test_a_disorder_only_reorders(disorder):
    rows = delivered(ROWS, disorder, 1)
    assert not rows.equals(ROWS) and rows.sort("time", "user").equals(ROWS)
    assert rows.equals(delivered(ROWS, disorder, 1))
    assert rows.equals(delivered(ROWS, disorder, 2)) == (disorder == "two-senders")
    assert all(delivered(ROWS[:n], disorder).equals(ROWS[:n]) for n in (0, 1))


@pytest.mark.parametrize(
    ("disorder", "hours", "ascends", "descends"),
    [
        ("offline-2h", 2, True, False),
        ("offline-8h", 8, True, False),
        ("newest-first", 8, False, True),
        ("shuffled", 8, False, False),
    ],
)
def test_each_days_backlog_follows_the_next_live_fix(disorder, hours, ascends, descends):
    found = backlogs(delivered(ROWS, disorder))
    assert len(found) == DAYS
    for live_ms, times_ms in found:
        oldest_first = list(range(live_ms - hours * HOUR_MS, live_ms, STEP_MS))
        assert sorted(times_ms) == oldest_first
        assert (times_ms == oldest_first, times_ms[::-1] == oldest_first) == (ascends, descends)


def test_a_backlog_that_no_live_fix_follows_comes_last():
    until_two = ROWS.filter((pl.col("user") == "b") | (pl.col("time") <= 38 * HOUR_MS))
    assert delivered(until_two, "offline-8h")["user"][-1] == "a"


@pytest.mark.parametrize(("lon", "hour"), [(0.0, 3), (-75.0, 8)])
def test_the_second_sender_uploads_every_other_fix_at_night(lon, hour):
    found = backlogs(delivered(ROWS.with_columns(lon=lon), "two-senders"))
    for live_ms, times_ms in found[1:DAYS]:
        assert live_ms % (24 * HOUR_MS) == hour * HOUR_MS
        assert times_ms == list(range(live_ms - 24 * HOUR_MS + STEP_MS, live_ms, 2 * STEP_MS))
    assert len(found) == DAYS + 1


@pytest.mark.parametrize("disorder", DISORDERS)
def test_sorting_each_post_keeps_every_users_order_of_delivery(disorder):
    rows = delivered(ROWS, disorder)
    posts = ([orjson.loads(line) for line in body.splitlines()] for body in posts_of(rows))
    taken = [event for post in posts for event in sorted(post, key=lambda e: e["time"])]
    sent = map(orjson.loads, table.as_json(rows))
    assert sorted(taken, key=lambda e: e["user"]) == sorted(sent, key=lambda e: e["user"])


def test_posts_keep_within_the_servers_limits():
    rows = pl.select(user=pl.lit("a"), time=pl.int_range(1, 30_001), lat=50.0, lon=0.0)
    bodies = list(posts_of(rows))
    assert b"\n".join(bodies).splitlines() == table.as_json(rows)
    assert all(len(b) <= POST_BYTES and len(b.splitlines()) <= POST_EVENTS for b in bodies)
