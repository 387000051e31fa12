"""The scores by which stays are compared, on cases small enough to count by eye."""

import polars as pl

from tests.support.helpers import event
from tests.support.stay_scores import device_scores, disorder_scores, thinning_scores


def stays(*rows):
    """Each is its start and end in minutes, its metres east, and perhaps its wait and place."""

    def stay(since, until, east_m, wait=10, place="p"):
        times = {"since": since, "until": until, "announced": wait and since + wait}
        in_ms = {name: minute and minute * 60_000 for name, minute in times.items()}
        return event(0, east_m, place=place) | in_ms

    dates = pl.col("since", "until", "announced").cast(pl.Int64).cast(pl.Datetime("ms", "UTC"))
    return pl.DataFrame([stay(*row) for row in rows]).drop("time").with_columns(dates)


def test_a_device_is_scored_on_long_and_separate_stays_that_it_could_have_shown():
    true = stays(
        (0, 100, 0, 10, "home"),  # It ends before the first event.
        (110, 200, 5000),
        (210, 300, 0, 10, "home"),
        (310, 330, 5000),  # It is too short.
        (340, 400, 0, 10, "home"),
        (410, 500, 5000),  # It and the next are too close together.
        (510, 600, 5500),
        (610, 700, 9000),
        (710, 800, 0, 10, "home"),  # The last event comes ten minutes into it.
    ).select("user", "lat", "lon", "until", "place", time="since", category="place")
    reported = stays(
        (110, 130, 5000),  # The first piece is on time, but false.
        (140, 200, 5000),
        (210, 300, 800, 26, "one"),
        (310, 330, 5000),
        (340, 400, 0, None, "other"),
        (610, 700, 10_000),  # It is too far off.
        (710, None, 0),
    )
    events = pl.DataFrame({"user": "u", "time": [102 * 60_000, 720 * 60_000]})
    assert device_scores(true, events, reported, retracted=2) == {
        "stays": 4,
        "found": 3 / 4,
        "false": 2 / 4,
        "on_time": 1 / 4,
        "home": 1 / 2,
        "retracted": 2 / 8,
    }


def test_one_stay_of_a_thinned_trace_cannot_stand_for_two():
    whole = stays((0, 60, 0), (70, 200, 1200, 30), (210, 240, 9000), (250, None, 0))
    scores = thinning_scores(whole, stays((0, 200, 600)))
    assert scores == {"stays": 2, "on_time": 1 / 2, "apart": 2, "found": 1 / 2}


def test_a_disorder_is_excused_only_for_what_a_full_history_forgot():
    rows = [(60 * i, 60 * i + 50, 1000 * (i % 2)) for i in range(600)]
    full = disorder_scores(stays(*rows[50:]), stays(*rows[88:]))
    assert full == {"stays": 512, "matched": 1, "extra": 0}
    short = disorder_scores(stays(*rows[:4]), stays(rows[2], (180, 230, 1250)))
    assert short == {"stays": 4, "matched": 1 / 4, "extra": 1 / 4}
    assert disorder_scores(stays(*rows[:4]), stays(rows[0]).clear())["matched"] == 0
