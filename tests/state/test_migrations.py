"""What each released format stored still opens whole.

`python -m tests.state.test_migrations redis://…` (or `sqlite`) writes the fixture of a new
format. Old ones never change.
"""

import gzip
import json
import sys
from contextlib import closing
from itertools import count
from operator import itemgetter
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np
import orjson
import pytest

from roamcast import Forecaster
from roamcast.models.adaptive.model import Adaptive
from roamcast.models.errors import RoamcastError
from roamcast.models.history.history import History
from roamcast.models.registry import host_for
from roamcast.models.settings import Settings
from roamcast.state import checksum, codec, migrations, recount
from roamcast.state.checksum import verify_crc
from roamcast.state.formats import FORMAT, v1
from roamcast.state.migrations import MIGRATIONS, Kind
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.redis.partition import PartitionStore
from roamcast.state.sqlite import SqliteStore
from roamcast.state.store import Commit
from roamcast.stream.admin import erasure
from roamcast.stream.admin.export import export
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.embedded import EmbeddedEngine
from roamcast.stream.engine.stateful import StatefulEngine
from roamcast.stream.hgarn.job import HgarnJob
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.stream.worker.locations_job import LocationsJob
from roamcast.training import dataset
from roamcast.training.fit import Fit
from tests.support.deployment import assert_alike, contents
from tests.support.helpers import NOW_MS, batch, calls, errand, event, records, stay, table_of
from tests.support.in_memory import ManualClock
from tests.support.neighbourhood import CAFE, STRANGERS, assert_hidden, neighbourhood, suggested
from tests.support.networks import TINY

FIXTURES = Path(__file__).with_name("formats")
RELEASED = pytest.mark.parametrize(
    "version", sorted(int(path.name) for path in FIXTURES.glob("[0-9]*"))
)
WHERE = itemgetter("id", "visit", "profile", "at")


def check_ins(users, hours):
    return [
        event(60 * hour, spot * 900, user=user, place=f"p{spot}", category=f"c{spot % 2}")
        for hour in hours
        for i, user in enumerate(users)
        for spot in [(hour * hour + i) % 5]
    ]


# It ends in the middle of a stay and of a leap in time, and with a user who is forgotten. Trips
# fill a history's routes, and train the weights for trips and outlooks.
TRIPS = [each for start in (-300, -200, -100) for each in errand(start, 3000, user="d")]
PAST = [*check_ins("abcz", range(20)), *TRIPS, *stay(0, 15, user="d")]
PAST.append(event(99_000, user="c", place="p9"))
# These earlier check-ins make a station public, so that the models have a new place to suggest.
CROWD = [each | {"time": each["time"] - 900_000} for each in neighbourhood("check-ins", days=5)]
FUTURE = [*check_ins("abcz", range(20, 23)), *stay(15, 40, 3000, user="d")]
# These two check-ins come while their user's clock is still ahead, and so get no forecast.
FOUND_LATE = tuple(f"c/{each['time']}000/" for each in check_ins("c", range(20, 22)))


def work(store, model, events):
    """Both jobs, on one partition. Returns their outboxes, which it leaves unsent."""
    sent, main = [], LocationsJob(Settings(), store, clock=ManualClock())
    for job in main, HgarnJob(model, Settings(), store, 256, 0):
        job.check(has_run=False)
        claim = job.claim([0])[0]
        waiting = len(claim.unsent)
        if events:
            job.apply({0: records(events, claim.stored.offset)}, Monitor())
        events = [record.value for record in claim.unsent[waiting:] if record.topic == "visits"]
        sent.append([orjson.loads(r.value) for r in claim.unsent if r.topic == "predictions"])
    return sent


def exports(store):
    return json.loads(json.dumps({user: export(store, user) for user in "abcdz"}))


@pytest.fixture(autouse=True)
def no_old_workers(monkeypatch):
    monkeypatch.setattr("roamcast.state.redis.namespace.NOTICE_S", 0)


def restore(store, version):
    """Put a released format's keys into Redis, and return all else that its fixture holds."""
    fixture = json.loads(gzip.decompress((FIXTURES / str(version) / "state.json.gz").read_bytes()))
    for name, commands in fixture["keys"].items():
        for command, *arguments in commands:
            arguments = [argument.encode("latin-1") for argument in arguments]
            store.client.execute_command(command, f"{store.namespace}:{name}", *arguments)
    return fixture


def sqlite_file(version, folder):
    data = gzip.decompress((FIXTURES / f"sqlite-{version}" / "state.db.gz").read_bytes())
    (path := folder / "state.db").write_bytes(data)
    return path


def format_of(value):
    return verify_crc(value)[0]


def assert_holds(ours, theirs, name=None):
    """Assert that an export says all that an older release's did. It may say more."""
    if name == "trackers":  # The rest of a tracker is working state, whose fields come and go.
        theirs = [
            {field: each[field] for field in ("time_ms", "here", "staying")} for each in theirs[:1]
        ]
    if isinstance(theirs, dict):
        if theirs.get("pending"):  # The visits since a leap in time now wait as late events.
            waiting = [(each["time_ms"], each["place"]) for each in ours["late_events"]]
            assert waiting == [(each["since_ms"], each["place"]) for each in theirs["pending"]]
            theirs = theirs | {"pending": []}
        for field, value in theirs.items():
            assert_holds(ours[field], value, field)
    elif isinstance(theirs, list):
        for one, other in zip(ours, theirs, strict=True):
            assert_holds(one, other)
    else:
        assert ours == theirs, name


def assert_goes_on(ours, theirs):
    """Compare with an older release's forecasts, and their chances until late events teach less."""
    late = (i for i, forecast in enumerate(theirs) if forecast["id"].startswith(FOUND_LATE))
    same = next(late, len(theirs))
    # The probabilities show that the weights were kept, and that the features still fit them.
    assert_alike(ours[:same], theirs[:same])
    theirs = [forecast for forecast in theirs if not forecast["id"].startswith(FOUND_LATE)]
    assert_holds([list(WHERE(f)) for f in ours], [list(WHERE(f)) for f in theirs])


@RELEASED
def test_stored_state_and_models_open_whole_and_work_goes_on(store, version):
    fixture = restore(store, version)
    assert_holds(exports(store), fixture["exports"])
    for ours, theirs in zip(
        work(store, FIXTURES / str(version), FUTURE), fixture["forecasts"], strict=True
    ):
        assert_goes_on(ours, theirs)


@RELEASED
def test_an_sqlite_file_opens_whole_and_work_goes_on(version, tmp_path):
    expected = (FIXTURES / f"sqlite-{version}" / "expected.json.gz").read_bytes()
    their_exports, their_ids = json.loads(gzip.decompress(expected))
    our_exports, ids = what_follows(Forecaster.load(sqlite_file(version, tmp_path)))
    for theirs in filter(None, their_exports):  # A new place that 0.2.0 suggested may be a home.
        if version == 1 and any(p["new"] for p in theirs.get("forecast", {}).get("places", ())):
            del theirs["forecast"]
    assert_holds(our_exports, their_exports)
    assert ids == [each for each in their_ids if not each.startswith(FOUND_LATE)]


def test_the_weights_of_format_1_reach_adaptive_bit_for_bit(store, tmp_path):
    restore(store, 1)
    with closing(SqliteStore.open(sqlite_file(1, tmp_path))) as file:
        in_redis = store.client.get(f"{store.namespace}:{{0}}:weights")
        for stored, value in (store.partition(0), in_redis), (file, file.meta("weights")):
            _, *learned = msgspec.msgpack.decode(value[:-4])
            engine = StatefulEngine(stored, Engine(Settings())).engine
            assert msgspec.msgpack.decode(engine.models[0].model.dump()) == learned
            assert msgspec.msgpack.decode(Adaptive().dump()) != learned


def test_reading_changes_nothing_and_the_first_claim_shuts_older_releases_out(store):
    restore(store, 1)
    before = contents(store)
    store.check(Settings())
    assert exports(store) and contents(store) == before
    store.claim(0)
    assert contents(store)["format"] == [["SET", f"{FORMAT} 200 {Settings().visit_rule}"]]


def test_an_sqlite_file_is_marked_in_the_transaction_that_first_changes_it(tmp_path):
    def marked():
        return int(store.meta("format").split()[0])

    with closing(store := SqliteStore.open(sqlite_file(1, tmp_path))):
        settings = Settings(**store.options())
        assert EmbeddedEngine(store, settings, ()).export("a") and marked() == 1
        with pytest.raises(TypeError):
            store.commit(Commit(histories={"a": object()}), {})
        assert marked() == 1
        EmbeddedEngine(store, settings, [host_for(settings)])
        assert marked() == FORMAT
        assert set(map(format_of, store.histories(["a", "b"]).values())) == {FORMAT}


@pytest.mark.parametrize("commits", range(8))
def test_a_kill_between_any_two_commits_of_an_upgrade_changes_nothing(store, commits, monkeypatch):
    def commit_or_die(stored, commit):
        if next(counter) == commits:
            raise KeyboardInterrupt
        commit_in_place(stored, commit)

    fixture, counter, commit_in_place = restore(store, 1), count(), PartitionStore.commit_in_place
    monkeypatch.setattr(recount, "USERS_PER_COMMIT", 1)
    monkeypatch.setattr(PartitionStore, "commit_in_place", commit_or_die)
    with pytest.raises(KeyboardInterrupt):
        store.claim(0)
    for each in FUTURE:
        main, _ = work(store, FIXTURES / "1", [each])
    assert_goes_on(main, fixture["forecasts"][0])


def test_a_stored_crowd_hides_its_homes_and_a_courier_keeps_their_places(tmp_path):
    """0.2.0 wrote this file, from `neighbourhood("check-ins", noise_m=3)` and `calls`."""
    data = gzip.decompress((FIXTURES / "sqlite-1" / "neighbourhood.db.gz").read_bytes())
    (path := tmp_path / "state.db").write_bytes(data)
    forecaster, events = Forecaster.load(path), neighbourhood("check-ins", noise_m=3)
    forecasts = [forecaster.predict_one(user) for user in STRANGERS]
    assert_hidden(forecasts)
    shown, given = suggested(forecasts, CAFE), {round(each["lat"], 6) for each in events}
    assert shown and given.isdisjoint(place.lat for place in shown)

    moves = [forecaster.learn_one(each)[0].at.move for each in calls(range(9), "check-ins", 600)]
    assert set(moves) == {"return"}
    forecaster.forget("u")
    forecaster.save(path)
    assert b"address" not in path.read_bytes()


def test_a_damaged_history_does_not_stop_an_upgrade(tmp_path):
    with closing(store := SqliteStore.open(path := sqlite_file(1, tmp_path))):
        store._write("histories", {"a": b"damaged"})
    assert Forecaster.load(path).predict_one("b")


def test_a_model_folder_of_format_1_suggests_no_place_since_any_may_be_a_home(caplog):
    forecaster = Forecaster("markov", hgarn=FIXTURES / "1")
    forecasts = [f for each in check_ins("n", range(3)) for f in forecaster.learn_one(each)]
    assert {place.new for f in forecasts if f.model == "hgarn" for place in f.places} == {False}
    assert "train it again" in caplog.text


def test_a_value_of_a_later_format_is_refused_by_name(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checksum, "FORMAT", FORMAT + 1)
        value = codec.encode_history(History())
    with pytest.raises(RoamcastError, match=f"format {FORMAT + 1}.*upgrade roamcast"):
        codec.decode_history(value)


def test_weights_for_other_features_are_refused():
    _, purpose = msgspec.msgpack.decode(Adaptive().dump())
    with pytest.raises(RoamcastError, match="for other features"):
        host_for(Settings()).load(
            {"adaptive": (1, msgspec.msgpack.encode([[bytes(8)] * 5, purpose]))}
        )


def test_each_format_has_a_migration_for_every_kind_of_value():
    assert [set(migration) for migration in MIGRATIONS] == [set(get_args(Kind))] * (FORMAT - 1)


def test_a_new_field_in_a_table_is_zero_in_converted_rows():
    old = np.zeros(1, v1.decode_trackers(b"").dtype)
    old["here"]["lat"], old["events"] = 45.5, 7
    wider = np.dtype([("added", "i8"), ("events", "i8"), ("here", [("new", "f4"), ("lat", "f8")])])
    converted = migrations._packed_as(wider, old)
    assert np.frombuffer(converted, wider).tolist() == [(0, 7, (0.0, 45.5))]


def what_follows(forecaster):
    held = [forecaster.export(user) for user in "abcdz"]
    ids = [forecast.id for each in FUTURE for forecast in forecaster.learn_one(each)]
    return json.loads(json.dumps([held, ids]))


def write_sqlite_fixture(out):
    out.mkdir(parents=True)
    forecaster = Forecaster(zone_m=800)
    for i, each in enumerate(CROWD + PAST, -len(CROWD)):
        forecaster.learn_one(each)
        if i == 60:
            forecaster.forget("z")
    forecaster.name_place("a", "p1", "the café")
    forecaster.save(path := out / "state.db")
    expected = json.dumps(what_follows(forecaster)).encode()
    for name, data in ("state.db", path.read_bytes()), ("expected.json", expected):
        (out / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))
    path.unlink()


def write_fixture(store, out):
    out.mkdir(parents=True)
    rows = table_of(batch(CROWD + check_ins("abc", range(30))))
    data = dataset.number(dataset.training_visits(rows, Settings(), None), TINY, "")
    fit = Fit(data, TINY, 0, out)
    fit.epoch(lambda _: None)
    fit.finish(lambda _: None)
    work(store, out, CROWD + PAST[:40])
    erasure.forget(store, "z", lambda: NOW_MS)
    work(store, out, PAST[40:])
    fixture = {"keys": contents(store), "exports": exports(store)}
    fixture["forecasts"] = work(store, out, FUTURE)
    (out / "state.json.gz").write_bytes(gzip.compress(json.dumps(fixture).encode(), mtime=0))


if __name__ == "__main__":
    if sys.argv[1] == "sqlite":
        write_sqlite_fixture(FIXTURES / f"sqlite-{FORMAT}")
    else:
        write_fixture(RedisNamespace(sys.argv[1], "fixture"), FIXTURES / str(FORMAT))
