"""Erasing a user from an SQLite file costs little, and leaves no byte of them."""

import re
from contextlib import closing
from types import SimpleNamespace

import apsw
import numpy as np
import pytest

from roamcast import Forecaster, RoamcastError
from roamcast.models.registry import host_for
from roamcast.models.settings import Settings
from roamcast.state import tracker_cache
from roamcast.state.sqlite import SqliteStore
from roamcast.stream.engine.embedded import EmbeddedEngine
from tests.state.test_migrations import sqlite_file
from tests.support.helpers import NOW_MS, batch, event

SETTINGS = Settings("markov")


def opened(path):
    store = SqliteStore.open(path, SETTINGS.visit_rule)
    return EmbeddedEngine(store, SETTINGS, [host_for(SETTINGS)])


def populate(engine, n_users, rounds):
    """Rows that grow at different rates make SQLite move them from page to page."""
    rng = np.random.default_rng(0)
    for turn in range(rounds):
        events = [
            event(60 * turn, user=f"user<{n}>", place=f"place<{n}>{rng.integers(9)}")
            for n in rng.choice(n_users, n_users // 4, replace=False)
        ]
        engine.process(batch(events))
        engine.commit()


def named_in(folder):
    data = b"".join(file.read_bytes() for file in folder.iterdir())
    return set(map(int, re.findall(rb"(?:user|place)<(\d+)>", data)))


@pytest.mark.parametrize(
    "journal_bytes", [pytest.param(1_000_000, marks=pytest.mark.exhaustive), 200_000]
)
def test_no_byte_of_an_erased_user_is_left(tmp_path, monkeypatch, journal_bytes):
    monkeypatch.setattr(tracker_cache, "JOURNAL_BYTES", journal_bytes)
    with closing((engine := opened(tmp_path / "state.db")).store):
        populate(engine, 1200, 40)
        assert all(engine.forget(f"user<{n}>", NOW_MS) for n in range(600))
        assert named_in(tmp_path) == set(range(600, 1200))
        engine.process(batch([event(9000, user=f"user<{n}>", place="a") for n in range(600, 1200)]))
        engine.commit()
        assert named_in(tmp_path) == set(range(600, 1200))


def test_a_saved_forecaster_holds_no_byte_of_an_erased_user(tmp_path):
    populate((forecaster := Forecaster("markov"))._embedded, 1200, 40)
    for n in range(600):
        forecaster.forget(f"user<{n}>")
    forecaster.save(tmp_path / "state.db")
    assert named_in(tmp_path) == set(range(600, 1200))


def test_an_erasure_rewrites_little_of_the_file_and_reloads_nothing(tmp_path, monkeypatch):
    with closing((engine := opened(path := tmp_path / "state.db")).store):
        populate(engine, 4000, 8)
        engine.store.scrub()
        monkeypatch.setattr(engine.store, "share", None)
        before = np.frombuffer(path.read_bytes(), "V4096")
        assert engine.forget("user<7>", NOW_MS)
        after = np.frombuffer(path.read_bytes(), "V4096")
    assert len(after) < 1.05 * len(before) and (after[: len(before)] != before).mean() < 0.15


def test_a_file_of_format_1_is_left_as_it_is_if_there_is_no_room_to_upgrade(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    with closing(store := SqliteStore.open(sqlite_file(1, tmp_path))):
        with pytest.raises(RoamcastError, match=r"to upgrade .* free \d+ MB"):
            store.upgrade()
        assert store.meta("format").startswith("1 ")


def test_a_file_with_pages_that_would_be_taken_for_others_is_refused(tmp_path):
    with closing(apsw.Connection(str(path := sqlite_file(1, tmp_path)))) as db:
        db.execute("PRAGMA auto_vacuum = FULL; VACUUM")
    with pytest.raises(RoamcastError, match="auto_vacuum"):
        SqliteStore.open(path)
