"""This benchmark times the whole HGARN worker on one core, with its Redis and Kafka traffic.

    python -m benchmarks.hgarn_worker

The worker drains a topic of random visits by 10,000 users. Its model has random weights, and as
many users, locations and activities as Foursquare NYC.
"""

import asyncio
import os
import tempfile
from pathlib import Path

import numpy as np
import psutil

from benchmarks.hgarn import ACTIVITIES, LOCATIONS, SIZES, USERS, nyc
from benchmarks.worker import PERSISTENCE, draining
from roamcast.models.hgarn import folder
from roamcast.models.history.arrival import place_key
from roamcast.models.units import HOUR_MS
from roamcast.simulation.simulate import START_MS
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.records import OutgoingRecord
from roamcast.stream.kafka.sending import sender
from roamcast.stream.messages.encoding import encode, to_datetime
from roamcast.stream.messages.schema import Visit
from tests.support import brokers, servers

LIVE_USERS, VISITS_EACH = 10_000, 10
SPOTS = [(f"place-{i}", 40.7 + i / 1e5, -74.0) for i in range(LOCATIONS)]


def vocabulary():
    names, lats, lons = map(list, zip(*SPOTS, strict=True))
    return folder.Vocabulary(
        users=list(map(str, range(USERS + 1))),
        trained_until_ms=[0] * (USERS + 1),
        activities=list(map(str, range(ACTIVITIES))),
        locations=names,
        keys=[place_key(*spot) for spot in SPOTS],
        lats=lats,
        lons=lons,
        activity_of=[i % ACTIVITIES for i in range(LOCATIONS)],
        visitors=[10] * LOCATIONS,
        visit_rule="",
    )


def visits():
    drawn = np.random.default_rng(0).integers(1, LOCATIONS, (VISITS_EACH, LIVE_USERS))
    for (turn, user), place in np.ndenumerate(drawn):
        spot, time = SPOTS[place], to_datetime(START_MS + turn * HOUR_MS)
        who = f"{user}/{turn}", str(user), turn + 1
        visit = Visit(*who, time, "scouter", *spot, time, "explore", 0, None)
        yield OutgoingRecord("visits", visit.user.encode(), encode(visit))


async def publish(cluster):
    async with sender(cluster, ("visits",)) as sending:
        await sending.send(visits())


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    with (
        brokers.broker(brokers.SERVER_JVM) as kafka,
        servers.redis_server(*PERSISTENCE) as (state, redis_process),
        tempfile.TemporaryDirectory() as scratch,
    ):
        model = Path(scratch)
        for name, config in SIZES.items():
            namespace = f"bench-{config.hidden}"
            folder.save(model, folder.Trained(nyc(config)[0], vocabulary()))
            asyncio.run(publish(Cluster(kafka, namespace)))
            with servers.Worker(kafka, state, namespace, log=model / "log", hgarn=model) as worker:
                processes = psutil.Process(worker.process.pid), psutil.Process(redis_process.pid)
                n, wall_s, cpu_s, redis_s = draining(
                    state, f"{namespace}:hgarn", LIVE_USERS * VISITS_EACH, processes
                )
            print(
                f"{name:18}{n / cpu_s:8,.0f} forecasts/CPU s{n / wall_s:8,.0f}/s"
                f"{1e6 * redis_s / n:6.0f} µs of Redis each"
            )


if __name__ == "__main__":
    main()
