"""This module lets Python programs publish events and receive forecasts over Kafka.

The calls block, and also work where an event loop is already running, as in a notebook. TLS and
SASL are configured by the same environment variables as for the command line.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, aclosing
from typing import Literal, Self, TypedDict, Unpack, overload

from roamcast.background import Background
from roamcast.models.errors import RoamcastError
from roamcast.stream.kafka import clients
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.sending import sender
from roamcast.stream.messages.decoding import EventLike, decode_objects
from roamcast.stream.messages.encoding import decode_enroute, decode_forecast
from roamcast.stream.messages.schema import Enroute, Forecast

_DECODERS: dict[str, Callable[[bytes], Forecast | Enroute]] = {
    "predictions": decode_forecast,
    "enroute": decode_enroute,
}


class Publisher:
    """Sends location events to the workers through Kafka.

    Use it in a `with` block, or call `close` when done. Creating one contacts the brokers, and
    creates the namespace's topics if the locations topic is missing.

    Args:
        brokers: A Kafka broker as `HOST:PORT`, or several separated by commas.
        namespace: The prefix of the topics' names. It must be the one that the workers use.
        partitions: How many partitions to give any topics that have to be created.

    Raises:
        RoamcastError: If `brokers` or `namespace` is invalid, no broker answers, or the topic
            cannot be created.
    """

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
        """Send one event, and return once the broker has it.

        Each call waits for the broker, so `publish_many` is faster for several events.

        Args:
            event: An `Event`, or a mapping with the same fields.

        Raises:
            RoamcastError: If the event is malformed, or the broker is unreachable or refuses it.
        """
        self.publish_many([event])

    def publish_many(self, events: Iterable[EventLike]) -> None:
        """Send events, and return once the broker has them all.

        Args:
            events: `Event` objects, or mappings with the same fields. Each user's events are sent
                in the order given.

        Raises:
            RoamcastError: If an event is malformed, in which case none is sent. Also if the broker
                is unreachable or refuses the events, in which case some may have been sent.
        """
        self._background.wait_for(clients.publish(self._sender, decode_objects(events)))

    def close(self) -> None:
        """Disconnect from Kafka and stop the background thread. Closing twice is harmless."""
        self._stack.close()


class _Reading(TypedDict, total=False):
    """The options of `subscribe` that have no bearing on what it returns."""

    from_start: bool
    group: str | None
    user: str | None
    idle_s: float | None


@overload
def subscribe(
    brokers: str,
    namespace: str = ...,
    *,
    topic: Literal["predictions"] = ...,
    **options: Unpack[_Reading],
) -> Iterator[Forecast]: ...
@overload
def subscribe(
    brokers: str, namespace: str = ..., *, topic: Literal["enroute"], **options: Unpack[_Reading]
) -> Iterator[Enroute]: ...
def subscribe(
    brokers: str,
    namespace: str = "roamcast",
    *,
    topic: Literal["predictions", "enroute"] = "predictions",
    from_start: bool = False,
    group: str | None = None,
    user: str | None = None,
    idle_s: float | None = None,
) -> Iterator[Forecast | Enroute]:
    """Yield forecasts as the workers publish them, dropping any that is delivered twice.

    Nothing connects until iteration begins. The namespace's topics are then created if this one
    is missing. Duplicates are recognised by id, among the last million forecasts.

    Args:
        brokers: A Kafka broker as `HOST:PORT`, or several separated by commas.
        namespace: The prefix of the topics' names. It must be the one that the workers use.
        topic: `"predictions"` for the forecasts at arrivals and departures, or `"enroute"` for
            those on the way.
        from_start: Whether to begin with the oldest forecast that Kafka still holds. By default,
            only those published after iteration begins are yielded.
        group: A name under which Kafka keeps this subscriber's position, so that the next one with
            that name resumes there, whatever `from_start` says. A forecast counts as read once the
            loop comes back for the next, so none is lost, but the last few may come again.
        user: The only user whose forecasts to yield, or None for all users.
        idle_s: Stop once no forecast has arrived for this many seconds, or never if None. Other
            users' forecasts count as arrivals, even if `user` is given.

    Raises:
        RoamcastError: If `brokers`, `namespace`, `topic` or `group` is invalid, no broker answers,
            or access to the topic or the group is denied.
    """
    if topic not in _DECODERS:
        raise RoamcastError(f"topic must be {' or '.join(map(repr, _DECODERS))}, not {topic!r}")
    cluster = Cluster(brokers, namespace)
    batches = clients.subscribe(
        cluster, topic, from_start=from_start, group=group, user=user, idle_s=idle_s
    )
    with Background() as background, background.entered(aclosing(batches)):
        while (batch := background.wait_for(anext(batches, None))) is not None:
            yield from map(_DECODERS[topic], batch)
