"""A user with far more places than a history holds still tells new ones from old."""

from collections import Counter

import numpy as np
import pytest

from roamcast.models.crowd.counts import CrowdCounts, of_history
from roamcast.models.crowd.crowd import Crowd, CrowdTables
from roamcast.models.settings import Settings
from roamcast.models.tracking.tracker import TRACKER
from roamcast.state import codec
from roamcast.stream.engine.core import Engine
from tests.support.helpers import calls, event, fill_up, run

DAY, YEAR = 60, 365 * 60  # These count a courier's visits.


def share_of(move, visits):
    return np.mean([visit["move"] == move for visit in visits])


KINDS = pytest.mark.parametrize("kind", ["check-ins", "stays"])


@KINDS
def test_new_places_stay_new_for_years_and_those_of_the_last_year_are_known(kind):
    engine, n, rng = Engine(Settings(), models=[]), 2 * YEAR, np.random.default_rng(0)
    for first in range(0, n, YEAR // 6):
        visits = run(list(calls(range(first, first + YEAR // 6), kind, first)), engine).visits
        assert share_of("return", visits) < 0.02
        history = engine.users.histories["u"].copy()
        fill_up(history, rng)
        assert len(data := codec.encode_history(history)) < 64_000 - TRACKER.itemsize
        assert codec.encode_history(codec.decode_history(data)) == data
    a_year_ago = range(n - YEAR, n - YEAR + 5 * DAY)
    assert share_of("explore", run(list(calls(a_year_ago, kind, n)), engine).visits) < 0.02


@KINDS
def test_returns_to_1500_regular_addresses_are_returns(kind):
    rng = np.random.default_rng(1)
    addresses = np.concatenate([rng.permutation(1500) for _ in range(3)]).tolist()
    visits = run(list(calls(addresses, kind)), Engine(Settings(), models=[])).visits
    assert share_of("explore", visits[1500:3000]) < 0.02 > share_of("explore", visits[3000:])


def test_the_crowd_is_the_sum_of_what_histories_remember():
    rng, engine = np.random.default_rng(2), Engine(Settings(), Crowd(), models=[])
    events = [
        each | {"user": user}
        for user in "abcdefghijklmn"
        for each in calls((rng.zipf(1.15, 1500) % 900).tolist(), "check-ins")
    ]
    added = run(sorted(events, key=lambda each: each["time"]), engine).output.crowd_counts
    histories = engine.users.histories.values()
    totals = sum(map(Counter, map(of_history, histories)), start=Counter())
    assert all(history.dropped for history in histories)
    assert {count_key: n for count_key, n in added.totals.items() if n} == totals

    (restarted := Crowd()).absorb(CrowdCounts(added.places, dict(totals), added.latest_ms))
    assert restarted.public_spots == engine.crowd.public_spots != set()
    assert listed(restarted) == listed(engine.crowd)


def listed(crowd):
    """The places in each list of each tile that has any."""
    tiles = CrowdTables(*crowd.tables_from(0)).tiles
    lists = [[[crowd.spots[row] for row in each if row >= 0] for each in tile] for tile in tiles]
    return sorted(tile for tile in lists if tile[0])


def test_the_crowd_follows_a_history_that_drops_places_twice_for_one_visit():
    rng, engine = np.random.default_rng(3), Engine(Settings(), Crowd(), models=[])
    names = [
        f"{rng.integers(min(90, 5 + i // 8)):0120}" if rng.random() < 0.93 else str(i)
        for i in range(6000)
    ]
    added = run([event(60 * i, place=name) for i, name in enumerate(names)], engine).output
    totals = {count_key: n for count_key, n in added.crowd_counts.totals.items() if n}
    assert totals == Counter(of_history(engine.users.histories["u"]))
