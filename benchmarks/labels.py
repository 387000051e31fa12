"""This benchmark scores the labels `home` and `work`, and the notifications of approaching home.

    python -m benchmarks.labels

Labels are judged after one week of simulated people, and are right within `NEAR_M` of the truth.
Approaches are those of `--approaching home:15` in the third and fourth week.
"""

from collections import defaultdict
from operator import attrgetter
from statistics import median

import polars as pl

from benchmarks import inputs
from roamcast.models.settings import Settings
from roamcast.models.units import DAY_MS, MINUTE_MS
from roamcast.relay.destinations import Destinations
from roamcast.relay.notifications import Watcher
from roamcast.replay import run_engine
from roamcast.simulation import simulate
from roamcast.simulation.devices import DEVICES, reports_of
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.enroute import enroute_host
from roamcast.stream.messages.encoding import to_epoch_ms
from roamcast.traces import table
from tests.support.helpers import metres

PEOPLE, APPROACHING_PEOPLE, NEAR_M, IN_TIME_MS = 200, 30, 500, 45 * MINUTE_MS


def city(device, people, days):
    lives = list(simulate.lives(people, days, inputs.SEED))
    rows = table.in_time_order(pl.concat(reports_of(life, device) for life in lives))
    return rows, pl.concat(map(simulate.stays_of, lives))


def right_labels(device):
    rows, truth = city(device, PEOPLE, 7)
    list(run_engine(engine := Engine(Settings(), models=[]), rows))
    for label, category in ("home", "home"), ("work", "office"):
        true = (
            truth.filter(category=category)
            .unique("user")
            .rows_by_key("user", named=True, unique=True)
        )
        right = 0
        for user in truth["user"].unique():
            history = engine.history(user)
            if (row := history.row_of(label)) < 0 or user not in true:
                right += row < 0 and user not in true
            else:
                _, lat, lon = history.spots[row]
                right += metres({"lat": lat, "lon": lon}, true[user]) < NEAR_M
        yield right / PEOPLE


def approaches(device):
    rows, truth = city(device, APPROACHING_PEOPLE, 28)
    engine, trips = Engine(Settings(), enroute=enroute_host(Settings())), defaultdict(Watcher)
    start_ms, sent = simulate.START_MS + 14 * DAY_MS, defaultdict(list)
    for output in run_engine(engine, rows):
        records = [*output.corrections, *output.forecasts, *output.enroute]
        for record in sorted(records, key=attrgetter("time")):
            history = engine.users.histories[record.user]
            for each in trips[record.user].follow(record, Destinations.approaching, history):
                if each.type.startswith("approach") and to_epoch_ms(each.data.time) > start_ms:
                    sent[each.type].append((each.user, to_epoch_ms(each.data.time)))
    homecomings = (
        truth.filter(pl.col("time") > start_ms, category="home").select("user", "time").rows()
    )
    warnings_ms = {
        (user, time_ms): home_ms - time_ms
        for user, time_ms in sent["approaching"]
        for other, home_ms in homecomings
        if other == user and 0 <= home_ms - time_ms <= IN_TIME_MS
    }
    cancelled, wrong = (
        set(sent["approach_cancelled"]),
        set(sent["approaching"]) - warnings_ms.keys(),
    )
    warned = {
        (user, time_ms + ms)
        for (user, time_ms), ms in warnings_ms.items()
        if (user, time_ms) not in cancelled
    }
    return (
        len(warned) / len(homecomings),
        median(warnings_ms.values()) / MINUTE_MS,
        len(wrong) / len(sent["approaching"]),
        len(wrong - cancelled) / len(sent["approaching"]),
    )


if __name__ == "__main__":
    print(
        " " * 19,
        *(f"{title:>9}" for title in ("home", "work", "warned", "minutes", "wrong", "left")),
    )
    for device in DEVICES:
        figures = *right_labels(device), *approaches(device)
        print(f"{device:19}", *(f"{figure:9.3f}" for figure in figures), flush=True)
