"""Kafka clients for Python programs. They block, and work in a notebook too."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, aclosing
from typing import Self

from roamcast.background import Background
from roamcast.stream.kafka import clients
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.sending import sender
from roamcast.stream.messages.decoding import EventLike, decode_objects
from roamcast.stream.messages.encoding import decode_forecast
from roamcast.stream.messages.schema import Forecast


class Publisher:
    """Sends events to the workers. Use it in a `with` block, or `close` it."""

    def __init__(self, brokers: str, namespace: str = "roamcast", partitions: int = 8) -> None:
        cluster = Cluster(brokers, namespace, partitions)
        with ExitStack() as stack:
            self._background = stack.enter_context(Background())
            self._sender = stack.enter_context(self._background.entered(sender(cluster)))
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def publish_one(self, event: EventLike) -> None:
        self.publish_many([event])

    def publish_many(self, events: Iterable[EventLike]) -> None:
        """Returns once the broker has them. If one is malformed, it raises and sends none."""
        self._background.wait_for(clients.publish(self._sender, decode_objects(events)))

    def close(self) -> None:
        self._stack.close()


def subscribe(
    brokers: str,
    namespace: str = "roamcast",
    *,
    from_start: bool = False,
    user: str | None = None,
    idle_s: float | None = None,
) -> Iterator[Forecast]:
    """Forecasts as they come, each once, until there has been none for `idle_s`."""
    cluster = Cluster(brokers, namespace)
    batches = clients.subscribe(cluster, from_start=from_start, user=user, idle_s=idle_s)
    with Background() as background, background.entered(aclosing(batches)):
        while (batch := background.wait_for(anext(batches, None))) is not None:
            yield from map(decode_forecast, batch)
