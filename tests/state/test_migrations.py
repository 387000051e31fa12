"""What each released format stored still opens whole.

`python -m tests.state.test_migrations redis://…` (or `sqlite`) writes the fixture of a new
format. Old ones never change.
"""

import gzip
import json
import sys
from operator import itemgetter
from pathlib import Path

import orjson
import pytest

from roamcast import Forecaster
from roamcast.models.settings import Settings
from roamcast.state import codec
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.sqlite import TABLES
from roamcast.stream.admin import erasure
from roamcast.stream.admin.export import export
from roamcast.stream.hgarn.job import HgarnJob
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.stream.worker.locations_job import LocationsJob
from roamcast.training import dataset
from roamcast.training.fit import Fit
from tests.support.deployment import assert_alike, contents
from tests.support.helpers import NOW_MS, batch, event, records, stay, table_of
from tests.support.networks import TINY

FIXTURES = Path(__file__).with_name("formats")
WHERE = itemgetter("id", "visit", "profile", "at")


def check_ins(users, hours):
    return [
        event(60 * hour, spot * 900, user=user, place=f"p{spot}", category=f"c{spot % 2}")
        for hour in hours
        for i, user in enumerate(users)
        for spot in [(hour * hour + i) % 5]
    ]


# It ends in the middle of a stay and of a leap in time, and with a user who is forgotten.
PAST = [*check_ins("abcz", range(20)), *stay(0, 15, user="d"), event(99_000, user="c", place="p9")]
FUTURE = [*check_ins("abcz", range(20, 23)), *stay(15, 40, 3000, user="d")]


def work(store, model, events):
    """Both jobs, on one partition. Returns their outboxes, which it leaves unsent."""
    sent = []
    for job in LocationsJob(Settings(), store), HgarnJob(model, Settings(), store, 256, 0):
        job.check(has_run=False)
        claim = job.claim([0])[0]
        waiting = len(claim.unsent)
        job.apply({0: records(events, claim.stored.offset)}, Monitor())
        events = [record.value for record in claim.unsent[waiting:] if record.topic == "visits"]
        sent.append([orjson.loads(r.value) for r in claim.unsent if r.topic == "predictions"])
    return sent


def exports(store):
    return json.loads(json.dumps({user: export(store, user) for user in "abcdz"}))


@pytest.mark.parametrize("version", range(1, codec.FORMAT + 1))
def test_stored_state_and_models_open_whole_and_work_goes_on(store, version):
    old = FIXTURES / str(version)
    fixture = json.loads(gzip.decompress((old / "state.json.gz").read_bytes()))
    for name, commands in fixture["keys"].items():
        for command, *arguments in commands:
            arguments = [argument.encode("latin-1") for argument in arguments]
            store.client.execute_command(command, f"{store.namespace}:{name}", *arguments)
    assert exports(store) == fixture["exports"]
    (main, hgarn), (main_then, hgarn_then) = work(store, old, FUTURE), fixture["forecasts"]
    assert_alike(hgarn, hgarn_then)
    # `adaptive` may have become better since.
    assert list(map(WHERE, main)) == list(map(WHERE, main_then))


@pytest.mark.parametrize("version", range(1, TABLES + 1))
def test_an_sqlite_file_opens_whole_and_work_goes_on(version, tmp_path):
    old = FIXTURES / f"sqlite-{version}"
    (path := tmp_path / "state.db").write_bytes(gzip.decompress((old / "state.db.gz").read_bytes()))
    assert what_follows(Forecaster.load(path)) == json.loads(
        gzip.decompress((old / "expected.json.gz").read_bytes())
    )


def what_follows(forecaster):
    held = [forecaster.export(user) for user in "abcdz"]
    ids = [forecast.id for each in FUTURE for forecast in forecaster.learn_one(each)]
    return json.loads(json.dumps([held, ids]))


def write_sqlite_fixture(out):
    out.mkdir(parents=True)
    forecaster = Forecaster(zone_m=800)
    for i, each in enumerate(PAST):
        forecaster.learn_one(each)
        if i == 60:
            forecaster.forget("z")
    forecaster.save(path := out / "state.db")
    expected = json.dumps(what_follows(forecaster)).encode()
    for name, data in ("state.db", path.read_bytes()), ("expected.json", expected):
        (out / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))
    path.unlink()


def write_fixture(store, out):
    out.mkdir(parents=True)
    rows = table_of(batch(check_ins("abc", range(30))))
    data = dataset.number(dataset.training_visits(rows, Settings(), None), TINY, "")
    fit = Fit(data, TINY, 0, out)
    fit.epoch(lambda _: None)
    fit.finish(lambda _: None)
    work(store, out, PAST[:40])
    erasure.forget(store, "z", lambda: NOW_MS)
    work(store, out, PAST[40:])
    fixture = {"keys": contents(store), "exports": exports(store)}
    fixture["forecasts"] = work(store, out, FUTURE)
    (out / "state.json.gz").write_bytes(gzip.compress(json.dumps(fixture).encode(), mtime=0))


if __name__ == "__main__":
    if sys.argv[1] == "sqlite":
        write_sqlite_fixture(FIXTURES / f"sqlite-{TABLES}")
    else:
        write_fixture(RedisNamespace(sys.argv[1], "fixture"), FIXTURES / str(codec.FORMAT))
