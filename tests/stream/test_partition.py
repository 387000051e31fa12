"""The commit, on a real Redis."""

import copy
import uuid
from typing import get_args

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roamcast.models.errors import RoamcastError
from roamcast.models.settings import ModelName, Settings
from roamcast.state import tracker_cache
from roamcast.state.redis.namespace import RedisNamespace, StateLost
from roamcast.state.redis.partition import Fenced, LogPosition, ResumeRequired
from roamcast.state.store import Commit
from roamcast.stream.engine import stateful as caches
from roamcast.stream.engine.core import Engine
from roamcast.stream.messages.encoding import encode
from tests.support.helpers import NOW_MS, batch, event, records, stay
from tests.support.partitions import opened, take
from tests.support.strategies import STREAMS, cut


def dump(store):
    return {key: store.client.dump(key) for key in store.client.keys(f"{store.namespace}:*")}


@pytest.mark.parametrize("model", get_args(ModelName))
@settings(max_examples=20)
@given(events=STREAMS, data=st.data(), journal_bytes=st.sampled_from([0, 600, 1 << 20]))
def test_restarts_checkpoints_and_evictions_change_nothing(
    state, model, events, data, journal_bytes
):
    store = RedisNamespace(state, uuid.uuid4().hex)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracker_cache, "JOURNAL_BYTES", journal_bytes)
        patch.setattr(caches, "CACHED_TRACKERS", 2)
        patch.setattr(caches, "CACHED_HISTORIES", 2)
        partition, sent = opened(store, model=model), []
        for part in cut(events, data):
            sent += take(partition, part)
            if data.draw(st.booleans()):
                partition = opened(store, model=model)
    undisturbed = Engine(Settings(model)).process(batch(events)).forecasts
    assert [record.value for record in sent] == [encode(message) for message in undisturbed]


def test_what_was_committed_but_not_acknowledged_is_resent_as_it_was(store):
    crashed = opened(store)
    crashed.apply(records([*stay(0, 15), b"junk"]))
    successor = opened(store)
    assert [record.topic for record in crashed.unsent] == ["predictions", "visits", "rejected"]
    assert (successor.unsent, successor.stored.offset) == (crashed.unsent, 16)
    crashed.mark_sent()  # too late: the outbox is no longer its own
    assert opened(store).unsent
    opened(store).mark_sent()
    assert not opened(store).unsent


def test_a_fenced_worker_writes_nothing(store):
    zombie = opened(store)
    take(zombie, stay(0, 5))
    opened(store)
    before = dump(store)
    with pytest.raises(Fenced):
        take(zombie, stay(5, 30))
    assert dump(store) == before


def test_a_commit_is_refused_if_redis_has_lost_the_one_before(store, namespace):
    partition = opened(store)
    take(partition, stay(0, 5))
    store.client.hset(f"{namespace}:{{0}}:meta", "offset", 0)
    with pytest.raises(Fenced):
        take(partition, stay(5, 10))


def test_offsets_may_have_gaps(store):
    partition = opened(store)
    partition.apply(records([None, event(0)], offset=40))
    assert opened(store).stored.offset == 42


def test_a_batch_may_touch_more_users_than_lua_can_unpack(store):
    partition = opened(store)
    sent = take(partition, [event(0, user=f"u{i}", place="a") for i in range(5000)])
    assert len(sent) == len(partition.stored.histories([f"u{i}" for i in range(5000)])) == 5000


def test_a_stray_goes_to_the_partition_that_first_saw_its_user(store):
    home, other = opened(store, 0), opened(store, 1)
    take(home, [event(0, place="a")])
    stray, local = event(1, place="b"), event(1, user="v", place="b")
    other.apply(records([[stray, local]]))
    forward, forecast, _ = other.unsent
    assert (forward.topic, forward.partition, forward.received_ms) == ("locations", 0, NOW_MS)
    assert orjson.loads(forecast.value)["user"] == "v"
    (second,) = take(home, [forward.value, forward.value])  # delivery is at least once
    assert orjson.loads(second.value)["visit"] == 2


def test_a_rejection_has_its_reason_its_source_and_the_original_bytes(store):
    island = b'{"user":"u",  "time":1714543200, "lat":0, "lon":0}'
    rejected = take(opened(store, 3), [b"[" + island + b"]", b"\xff not JSON"], "rejected")
    assert [(r.value, *map(dict(r.headers).get, ("reason", "source"))) for r in rejected] == [
        (island, b"null_island", b"3/0"),
        (b"\xff not JSON", b"not_json", b"3/1"),
    ]


def test_a_share_of_the_crowd_can_be_followed_as_it_grows(store, namespace):
    partition = opened(store)
    take(partition, [event(0, place="a")])
    share, position = partition.stored.share()
    take(partition, [event(1, 5000, place="b")])
    take(partition, [event(2, place="a"), event(3, 5000, place="b")])
    additions, latest = partition.stored.changes_since(position)
    for added in additions:
        share.add(added)
    assert (share, latest) == partition.stored.share()
    store.client.xtrim(f"{namespace}:{{0}}:feed", 1, approximate=False)
    with pytest.raises(ResumeRequired):
        partition.stored.changes_since(LogPosition())


def test_state_of_another_rule_or_format_is_refused_untouched(store, namespace):
    store.check(Settings())
    store.check(Settings("markov", zone_m=4000))
    before = dump(store)
    with pytest.raises(RoamcastError, match="found with --visits stays --radius-m 150"):
        store.check(Settings(visits="cells"))
    assert dump(store) == before
    for mark, why in (
        ("99 200 --visits cells", "format 99"),
        ("1 100 --visits cells", "grid of 100"),
    ):
        store.client.set(f"{namespace}:format", mark)
        with pytest.raises(RoamcastError, match=why):
            store.check(Settings())
        assert store.client.get(f"{namespace}:format").decode() == mark


def test_an_evicted_key_is_never_taken_for_an_empty_one(store, namespace):
    store.check(Settings())
    partition = opened(store, model="adaptive")
    partition.apply(records([event(i, place="ab"[i % 2]) for i in range(3)]))
    whole = dump(store)
    keys = [key for key in whole if b"{0}" in key and not key.endswith(b"feed")]
    assert len(keys) >= 8
    for key in keys:
        store.client.delete(key)
        with pytest.raises(Fenced):
            partition.stored.heartbeat()
        with pytest.raises(StateLost, match="roamcast rebuild"):
            opened(store)
        store.client.restore(key, 0, whole[key])
    partition.stored.heartbeat()
    for key in (key for key in whole if b"{" not in key and b"partitions" not in key):
        store.client.delete(key)
        with pytest.raises(StateLost):
            store.check(Settings())
        store.client.restore(key, 0, whole[key])


def test_a_commit_that_is_sent_twice_counts_once(store):
    stored = store.claim(0)
    twin = copy.copy(stored)
    stored.commit(Commit(0))
    with pytest.raises(Fenced):
        twin.commit(Commit(0))


def test_what_was_published_before_redis_lost_it_is_learned_but_not_sent(store):
    partition = opened(store)
    partition.published_offset = 2
    assert not take(partition, [event(0, place="a"), event(1, place="b")])
    (forecast,) = take(partition, [event(2, place="a")])
    assert orjson.loads(forecast.value)["visit"] == 3


def test_a_record_without_a_timestamp_was_received_now(store):
    (record,) = records([event(0, place="a")])
    record.timestamp = -1
    assert len(opened(store).apply([record]).forecasts) == 1
