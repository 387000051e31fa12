"""This module simulates a city in steady state, for the benchmarks of the worker.

A city has a month of history to be stored in Redis, with the weights that were learned from it, and
workloads of the events that follow it.
"""

import asyncio
import time
from dataclasses import dataclass

import polars as pl

from roamcast.models.crowd.crowd import Crowd
from roamcast.models.settings import Settings
from roamcast.replay import SEND_ROWS, as_records, run_engine
from roamcast.simulation import simulate
from roamcast.simulation.roads import DAY_S, HOUR_S
from roamcast.state import codec
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.store import Commit
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.enroute import enroute_host
from roamcast.stream.fleet.personal import outlook_host
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.sending import partition_of, sender
from roamcast.traces import table

PARTITIONS = Cluster("localhost:1").partitions
NOW_S = 30 * DAY_S + 8 * HOUR_S  # Workloads start on a Wednesday, as people leave for work.


@dataclass
class City:
    commits: list[Commit]  # The state to be stored, with one commit for each partition.
    workloads: dict[str, pl.DataFrame]

    def install(self, state: str, namespace: str) -> None:
        store = RedisNamespace(state, namespace)
        store.check(Settings())
        for partition, commit in enumerate(self.commits):
            store.claim(partition).commit(commit)


def city(users: int, seed: int = 1) -> City:
    started = time.monotonic()
    now_ms = simulate.START_MS + NOW_S * 1000
    pasts = [[] for _ in range(PARTITIONS)]
    workloads = {"dense": [], "sparse": [], "check-ins": []}
    for life in simulate.lives(users, 34, seed):
        stays = simulate.stays_of(life)
        # The last hour of history is given as fixes, so that trackers hold the stays under way.
        past = stays.filter(pl.col("until") < now_ms - HOUR_S * 1000)
        lead_in = simulate.fixes_of(life, 300, NOW_S - HOUR_S, NOW_S)
        pasts[partition_of(life[0].encode(), PARTITIONS)] += [past, lead_in]
        workloads["dense"].append(simulate.fixes_of(life, 10, NOW_S, NOW_S + 40 * 60))
        workloads["sparse"].append(simulate.fixes_of(life, 1200, NOW_S, NOW_S + 14 * HOUR_S))
        workloads["check-ins"].append(stays.filter(pl.col("time") > now_ms).drop("until"))
    commits = [_learned(table.in_time_order(pl.concat(past, how="diagonal"))) for past in pasts]
    joined = {name: table.in_time_order(pl.concat(rows)) for name, rows in workloads.items()}
    for name in ("dense", "sparse"):
        joined[name] = joined[name].drop("category", "utc_offset_min")
    print(f"{users:,} users with 30 days of history, made in {time.monotonic() - started:.0f} s")
    return City(commits, joined)


def publish(rows: pl.DataFrame, kafka: str, namespace: str) -> None:
    """Send the rows in their order, as devices would, and so with no ticks."""

    async def send() -> None:
        async with sender(Cluster(kafka, namespace)) as sending:
            for part in rows.iter_slices(SEND_ROWS):
                await sending.send(as_records(part))

    asyncio.run(send())


def _learned(rows: pl.DataFrame) -> Commit:
    enroute, outlook = enroute_host(Settings()), outlook_host(Settings())
    engine = Engine(Settings(), Crowd(), enroute=enroute, outlook=outlook, plan=lambda *_: ())
    commit = Commit(next_offset=0)
    for output in run_engine(engine, rows):
        commit.crowd_counts.add(output.crowd_counts)
    users, commit.model_states = engine.users, engine.models[0].dump() | outlook.dump()
    commit.checkpoint = codec.encode_each_tracker(users, users.find(users.names))
    commit.histories = {user: codec.encode_history(h) for user, h in users.histories.items()}
    return commit
