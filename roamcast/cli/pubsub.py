"""The `publish` and `subscribe` commands, which connect standard input and output to Kafka."""

import codecs
import logging
import os
import sys
from collections import Counter
from collections.abc import Coroutine, Iterator
from contextlib import aclosing, suppress
from typing import Annotated, Any, Literal

import typer

from roamcast.cli import options as o
from roamcast.cli.terminal import progress, say
from roamcast.models.errors import RoamcastError

SHOWN_FAULTS = 3  # How many malformed lines `publish` describes one by one.


def publish(
    kafka: o.Kafka, namespace: o.Namespace = o.NAMESPACE, partitions: o.Partitions = o.PARTITIONS
) -> None:
    """Send location events from standard input to Kafka, for workers to process.

    Give one JSON event per line, with user, time, lat and lon. If some lines are
    malformed, the rest are still sent and the command fails at the end.
    """
    from roamcast.stream.kafka import clients
    from roamcast.stream.kafka.cluster import Cluster
    from roamcast.stream.kafka.sending import sender
    from roamcast.stream.messages.decoding import decode

    cluster = Cluster(kafka, namespace, partitions)
    faults: Counter[str] = Counter()

    async def send_all() -> int:
        sent = read = 0
        async with sender(cluster) as sending:
            with progress("sending", None, shown=not sys.stdin.isatty()) as advance:
                for lines in _lines_as_they_come():
                    await clients.publish(sending, decoded := decode(lines))
                    n = len(decoded.events)
                    for line, _, reason, detail in decoded.unusable:
                        if faults.total() < SHOWN_FAULTS:
                            say(f"line {read + line + 1}: {detail}")
                        faults[reason.name.lower()] += 1
                    sent, read = sent + n, read + len(lines)
                    advance(n)
        return sent

    say(f"{run(send_all()):,} events sent to {cluster.topic('locations')}")
    if faults:
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in faults.most_common())
        where = f"--kafka {kafka} --namespace {namespace} --topic rejected --from-start"
        raise RoamcastError(f"{reasons}: see them with `roamcast subscribe {where}`")


def subscribe(
    kafka: o.Kafka,
    from_start: Annotated[
        bool,
        typer.Option(
            "--from-start",
            help="Begin with the oldest message that Kafka still holds, instead of only new ones.",
        ),
    ] = False,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Resume where the last subscriber with this name left off. --from-start then "
            "counts only the first time.",
        ),
    ] = None,
    user: Annotated[
        str | None, typer.Option(help="Print only the messages about the user with this id.")
    ] = None,
    topic: Annotated[
        Literal["predictions", "enroute", "visits", "corrections", "areas", "rejected"],
        typer.Option(
            help="The topic to read: forecasts at arrivals and departures (`predictions`), those "
            "on the way (`enroute`), the visits that were found, corrections to them, the loads "
            "of `areas`, or rejected events."
        ),
    ] = "predictions",
    idle_s: Annotated[
        float | None,
        typer.Option(
            help="Stop once the topic has had no new message for this many seconds. By default, "
            "run until Ctrl-C.",
            min=0,
        ),
    ] = None,
    namespace: o.Namespace = o.NAMESPACE,
    partitions: o.Partitions = o.PARTITIONS,
) -> None:
    """Print the workers' forecasts from Kafka as they arrive, as JSON lines.

    A message that Kafka delivers twice is printed once. With --group, a restart
    misses nothing, though it may repeat the last few messages.
    """
    from roamcast.stream.kafka import clients
    from roamcast.stream.kafka.cluster import Cluster

    cluster = Cluster(kafka, namespace, partitions)
    written = 0

    async def write_all() -> None:
        nonlocal written
        batches = clients.subscribe(
            cluster, topic, from_start=from_start, group=group, user=user, idle_s=idle_s
        )
        async with aclosing(batches):
            async for messages in batches:
                for message in messages:
                    sys.stdout.buffer.write(message + b"\n")
                    if group:  # Taking the next message moves the group past this one.
                        sys.stdout.buffer.flush()
                    written += 1
                sys.stdout.buffer.flush()

    with suppress(KeyboardInterrupt):
        run(write_all())
    say(f"{written:,} messages from {cluster.topic(topic)}")


def run[Result](work: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine that uses Kafka, and raise `RoamcastError` if Kafka fails."""
    import uvloop
    from aiokafka.errors import KafkaError

    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # It would log every retry.
    try:
        return uvloop.run(work)
    except KafkaError as error:
        raise RoamcastError(f"Kafka failed ({error}): check the broker, and run again") from None


def _lines_as_they_come() -> Iterator[list[bytes | None]]:
    """Yield the whole lines that standard input has ready: many from a file, one if typed.

    A blank line is yielded as None, so that line numbers stay right.
    """
    rest = b""
    while True:
        # Blocking is harmless here: all that was read before has been sent and acknowledged.
        chunk = os.read(sys.stdin.fileno(), 4 << 20)
        *lines, rest = (rest + (chunk or b"\n")).split(b"\n")
        yield [line.removeprefix(codecs.BOM_UTF8).strip() or None for line in lines]
        if not chunk:
            return
