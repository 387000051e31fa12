"""These are the programs that the worker is measured against. Each runs in a process of its own.

python -m benchmarks.peers NAME KAFKA NAMESPACE STATE RECORDS
"""

import asyncio
import gc
import os
import sys
import tempfile
import time
from datetime import datetime

ECHO_EVERY = 500  # `echo` sends on one record in this many.


class Meter:
    """A meter counts records. At the last, it prints the rate per CPU second and ends the process.

    The first tenth of the records is not timed.
    """

    def __init__(self, records: int) -> None:
        self.first, self.last, self.seen = records // 10, records, 0

    def count(self, _: object = None) -> None:
        self.seen += 1
        if self.seen == self.first:
            self.started_s = time.process_time()
        elif self.seen == self.last:
            rate = (self.last - self.first) / (time.process_time() - self.started_s)
            os.write(1, f"{rate}\n".encode())
            os._exit(0)


def quix(kafka: str, namespace: str, state: str, records: int) -> None:
    """Run Quix Streams, which parses each record's JSON and does nothing with it."""
    from quixstreams import Application

    app = Application(
        kafka,
        consumer_group=f"{namespace}-quix",
        auto_offset_reset="earliest",
        state_dir=tempfile.gettempdir(),
    )
    topic = app.topic(f"{namespace}.locations", value_deserializer="json")
    app.dataframe(topic).update(Meter(records).count)
    app.run()


def textbook(kafka: str, namespace: str, state: str, records: int) -> None:
    """Do the worker's job as Faust's guide would: with typed records, and state I/O for each."""
    import faust
    import numpy as np
    import redis.asyncio

    from roamcast.models.settings import Settings
    from roamcast.models.tracking.loop import Columns
    from roamcast.state import codec
    from roamcast.stream.engine.core import Engine
    from roamcast.stream.messages.encoding import encode
    from roamcast.stream.messages.events import Events

    class Fix(faust.Record):
        user: str
        time: str
        lat: float
        lon: float
        accuracy_m: float

    def alone(fix: Fix) -> Events:
        time_ms = int(datetime.fromisoformat(fix.time).timestamp() * 1000)
        numbers = (0, time_ms, fix.lat, fix.lon, fix.accuracy_m, time_ms, 0, 0, np.nan)
        columns = Columns(*(np.array([number]) for number in numbers))
        return Events([fix.user], columns, np.array([None]), np.array([None]))

    async def main() -> None:
        options = {"topic_disable_leader": True, "topic_allow_declare": False, "web_enabled": False}
        app = faust.App(
            f"{namespace}-textbook", broker=f"kafka://{kafka}", broker_session_timeout=6, **options
        )
        predictions = app.topic(f"{namespace}.predictions", value_serializer="raw")
        client, engine, meter = redis.asyncio.from_url(state), Engine(Settings()), Meter(records)

        @app.agent(app.topic(f"{namespace}.locations", value_type=Fix))
        async def follow(fixes):
            users = engine.users
            async for event in fixes.events():
                fix, prefix = event.value, f"{namespace}:{{{event.message.partition}}}"
                if tracker := await client.hget(f"{prefix}:trackers", fix.user):
                    codec.decode_each_tracker(users, {fix.user: tracker})
                if history := await client.hget(f"{prefix}:histories", fix.user):
                    users.histories[fix.user] = codec.decode_history(history)
                output = engine.process(alone(fix))
                tracker = codec.encode_each_tracker(users, users.find([fix.user]))
                await client.hset(f"{prefix}:trackers", mapping=tracker)
                if history := users.histories.pop(fix.user, None):
                    await client.hset(
                        f"{prefix}:histories", fix.user, codec.encode_history(history)
                    )
                for forecast in output.forecasts:
                    await predictions.send(key=forecast.user.encode(), value=encode(forecast))
                meter.count()

        await app.start()
        await app.wait_until_stopped()

    asyncio.run(main())


def echo(kafka: str, namespace: str, state: str, records: int) -> None:
    """Read every record with bare aiokafka, and send on as many as the worker sends forecasts."""
    import uvloop
    from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

    from roamcast.stream.kafka.cluster import FETCH_WAIT_MS

    async def main() -> None:
        options = {"fetch_max_wait_ms": FETCH_WAIT_MS, "auto_offset_reset": "earliest"}
        async with (
            AIOKafkaConsumer(
                f"{namespace}.locations", bootstrap_servers=kafka, **options
            ) as source,
            AIOKafkaProducer(bootstrap_servers=kafka, acks="all") as sink,
        ):
            print("ready", flush=True)
            while True:
                for batch in (await source.getmany(timeout_ms=1000)).values():
                    for record in batch[-batch[0].offset % ECHO_EVERY :: ECHO_EVERY]:
                        await sink.send(f"{namespace}.predictions", record.value, record.key)

    gc.freeze()
    gc.set_threshold(300_000)  # The worker tunes the garbage collector in the same way.
    uvloop.run(main())


if __name__ == "__main__":
    name, kafka, namespace, state, records = sys.argv[1:]
    {"quix": quix, "textbook": textbook, "echo": echo}[name](kafka, namespace, state, int(records))
