"""What a worker holds stays bounded, however many users and places there are."""

import orjson
import pytest

from roamcast.models.crowd import crowd as crowd_limits
from roamcast.models.crowd.counts import negated_counts
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.settings import Settings
from roamcast.stream.engine import stateful as caches
from roamcast.stream.engine.core import Engine
from roamcast.stream.worker.loop import _runs
from tests.support.helpers import event, records, run
from tests.support.partitions import opened, take


def townspeople(users, days=1):
    """Each goes from a home of their own to one of five shops and back, every day."""
    for user in users:
        home = {"east_m": user % 30 * 900, "north_m": user // 30 * 900, "place": f"home {user}"}
        shop = {"east_m": user % 5 * 300, "north_m": -500, "place": f"shop {user % 5}"}
        for i, at in enumerate([home, shop, home] * days):
            yield event(i // 3 * 1440 + i % 3 * 60, user=user, **at)


@pytest.fixture
def small_crowd(monkeypatch):
    for name in "MAX_PLACES", "MAX_MOVES":
        monkeypatch.setattr(crowd_limits, name, 40)


def test_a_full_crowd_keeps_its_public_places_and_still_names_no_home(small_crowd):
    engine = Engine(Settings(), Crowd())
    forecasts = run(list(townspeople(range(300), days=5)), engine).forecasts
    crowd = engine.crowd
    assert max(len(crowd.spots), crowd._n_moves) <= 44
    named = [{c["place"] for c in f["places"] if c["new"]} for f in forecasts]
    assert set().union(*named) == named[-15] == {f"shop {i}" for i in range(5)}

    for history in engine.users.histories.values():
        crowd.absorb(negated_counts(history))
    (forecast,) = run([event(0, user="last", place="alone")], engine).forecasts
    assert [c["place"] for c in forecast["places"]] == ["alone"]


def test_a_partition_caches_and_does_not_load_everyone(store, monkeypatch):
    monkeypatch.setattr(caches, "CACHED_TRACKERS", 50)
    monkeypatch.setattr(caches, "CACHED_HISTORIES", 20)
    partition = opened(store)
    for first in range(0, 300, 10):
        take(partition, list(townspeople(range(first, first + 10))))
        users = partition.stateful.engine.users
        assert len(users.names) <= 50 and len(users.histories) <= 20
    partition = opened(store)
    assert len(partition.stateful.engine.users.names) <= 50
    (forecast,) = take(partition, [event(999, user=0, place="shop 0")])
    assert orjson.loads(forecast.value)["visit"] == 4


def test_a_poll_is_cut_by_size_and_where_what_was_published_ends():
    fetched = records([b"x" * 99] * 10 + [None, b"x" * 5000, None], offset=100)
    runs = [[r.offset - 100 for r in run] for run in _runs(fetched, 400, published=106)]
    assert runs == [[0, 1, 2, 3], [4, 5], [6, 7, 8, 9, 10], [11, 12]]
