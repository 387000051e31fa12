"""The upkeep of a fleet, on a store that is slow or fails."""

import asyncio

import pytest

from roamcast.models.settings import Settings
from roamcast.stream.engine.core import Engine
from roamcast.stream.fleet.personal import outlook_host
from roamcast.web import fleet_keeper
from roamcast.web.errors import Unavailable
from roamcast.web.fleet_keeper import FleetKeeper
from tests.support.helpers import START_S, batch, event


class Store:
    def __init__(self):
        self.settings, self.reads, self.is_down = Settings(), 0, False
        self.engine = Engine(self.settings, models=[], outlook=outlook_host(self.settings))
        self.engine.process(batch([event(0, user=f"u{n:03}", place="a") for n in range(200)]))
        self.histories = self.engine.users.histories

    def now_ms(self):
        return START_S * 1000

    async def subjects(self, users):
        found = self.engine.subjects({u: self.histories[u] for u in users if u in self.histories})
        self.reads += len(users)
        await asyncio.sleep(0.02)
        return found

    async def everyone(self):
        return list(self.histories)

    async def revisions(self):
        if self.is_down:
            raise Unavailable("down")
        return 0, 0.0

    async def report_changes(self, changed, started):
        self.changed = changed
        started.set()
        await asyncio.Future()


async def listed(keeper):
    return [each.user for each in (await keeper.fleet()).users(0, "", 1000).users]


def test_a_read_from_before_an_erasure_does_not_bring_the_user_back():
    async def erase_during_a_read():
        keeper = FleetKeeper(store := Store())
        await keeper.fleet()
        store.changed(list(store.histories))
        reading = asyncio.create_task(keeper.fleet())
        await asyncio.sleep(0.005)
        del store.histories["u000"]
        await keeper.forget("u000")
        await reading
        return await listed(keeper)

    assert asyncio.run(erase_during_a_read())[0] == "u001"


def test_an_outage_is_refused_and_then_needs_no_new_count(monkeypatch):
    monkeypatch.setattr(fleet_keeper, "BEHIND_S", 1.0)

    async def outage():
        keeper = FleetKeeper(store := Store())
        await keeper.fleet()
        store.is_down = True
        await asyncio.sleep(1.6)
        with pytest.raises(Unavailable, match="out of date"):
            await keeper.fleet()
        store.is_down = False
        await asyncio.sleep(0.7)
        return len(await listed(keeper)), store.reads

    assert asyncio.run(outage()) == (200, 200)
