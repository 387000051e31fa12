"""This module measures the time from publishing a fix to receiving its forecast, under load."""

import asyncio
import gc
import time

import numpy as np
import orjson
import polars as pl
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from benchmarks.workloads import PARTITIONS
from roamcast.replay import as_records
from roamcast.stream.kafka.cluster import FETCH_WAIT_MS
from roamcast.stream.kafka.sending import BATCH_BYTES, partition_of
from roamcast.stream.messages.events import parse_time

# An equal batch of fixes is published this often. The producer has one request under way at a time,
# and a lone broker takes about 15 ms to flush one to each partition's file.
TICK_S = 0.04
WARM_UP = 0.2  # This share of the run, at its start, is not measured.


async def latencies_ms(rows: pl.DataFrame, kafka: str, namespace: str, rate: float) -> np.ndarray:
    """Publish `rate` fixes a second, and return the latency of each forecast that they cause.

    A latency is timed from when its fix was due to be sent, so it includes any time for which the
    load held the publisher up.
    """
    per_tick = round(rate * TICK_S)
    heard = []

    async def listen() -> None:
        while True:
            for records in (await source.getmany(timeout_ms=1000)).values():
                now_s = time.monotonic()
                heard.extend((record.value, now_s) for record in records)

    options = {"fetch_max_wait_ms": FETCH_WAIT_MS, "auto_offset_reset": "earliest"}
    async with (
        AIOKafkaProducer(bootstrap_servers=kafka, max_batch_size=BATCH_BYTES) as sink,
        AIOKafkaConsumer(f"{namespace}.predictions", bootstrap_servers=kafka, **options) as source,
    ):
        ticks = [_batches(sink, tick) for tick in rows.iter_slices(per_tick)]
        gc.collect()
        gc.disable()
        listening = asyncio.create_task(listen())
        started_s = time.monotonic() + 2
        for tick, batches in enumerate(ticks):
            await asyncio.sleep(started_s + tick * TICK_S - time.monotonic())
            for partition, batch in enumerate(batches):
                await sink.send_batch(batch, f"{namespace}.locations", partition=partition)
        while not heard or time.monotonic() < heard[-1][1] + 1:
            await asyncio.sleep(0.2)
        listening.cancel()
        gc.enable()

    messages = [(orjson.loads(value), at_s) for value, at_s in heard]
    answers = pl.DataFrame(
        [(m["user"], parse_time(m["time"])[0], at_s) for m, at_s in messages],
        schema=["user", "time", "at_s"],
        orient="row",
    )
    causes = rows.with_row_index().join(answers, on=["user", "time"])
    scored = causes.filter(pl.col("index") >= WARM_UP * len(rows))
    return 1000 * (scored["at_s"] - started_s - scored["index"] // per_tick * TICK_S).to_numpy()


def _batches(producer: AIOKafkaProducer, rows: pl.DataFrame) -> list:
    batches = [producer.create_batch() for _ in range(PARTITIONS)]
    for record in as_records(rows):
        batch = batches[partition_of(record.key, PARTITIONS)]
        assert batch.append(timestamp=None, key=record.key, value=record.value)
    return batches
