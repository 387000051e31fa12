"""The relay itself, which is the same within `serve` and beside workers."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping
from functools import partial
from operator import attrgetter

import msgspec
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from roamcast.models.history.history import History
from roamcast.relay import bridge
from roamcast.relay.delivery import Delivery
from roamcast.relay.destinations import Destinations
from roamcast.relay.notifications import Record, Watcher
from roamcast.relay.webhook import post_backlog
from roamcast.state.backlog import Backlog
from roamcast.stream import clock
from roamcast.stream.messages.encoding import encode
from roamcast.stream.messages.schema import Enroute, Forecast
from roamcast.web.service import Service

RETRY_S = 2.0


class Relay(Collector):
    """Turns records into messages, stores those, and sends them to a broker and a webhook."""

    def __init__(
        self, destinations: Destinations, backlog: Backlog, service: Service, instance: str
    ) -> None:
        """`instance` tells this relay from others on a broker, and must outlast a restart."""
        backlog.create()
        self._watches, self._backlog = destinations.approaching, backlog
        self._webhook, self._mqtt = Delivery("webhook", backlog), Delivery("mqtt", backlog)
        self._bridge: bridge.Bridge | None = None
        self._jobs: dict[Delivery, Callable[[], Awaitable[None]]] = {}
        if url := destinations.webhook:
            secret = destinations.webhook_secret or ""
            self._jobs[self._webhook] = partial(post_backlog, self._webhook, url, secret)
        if destinations.mqtt:
            self._bridge = bridge.Bridge(destinations, self._mqtt, service, instance)
            self._jobs[self._mqtt] = self._bridge.run
        service.monitor.registry.register(self)

    def note(self, records: Iterable[Record], histories: Mapping[str, History]) -> None:
        """Store the messages that some records call for, within the caller's transaction.

        The records of a user who is not in `histories` are left out. So are HGARN's forecasts,
        which would announce each arrival twice.
        """
        by_user: defaultdict[str, list[Record]] = defaultdict(list)
        for record in sorted(records, key=attrgetter("time")):
            if record.user in histories and getattr(record, "model", "") != "hgarn":
                by_user[record.user].append(record)
        messages: list[tuple[str, str, bytes]] = []
        for user, theirs in by_user.items():
            before = self._backlog.memory(user)
            watcher = msgspec.json.decode(before, type=Watcher) if before else Watcher()
            for record in theirs:
                if self._bridge and isinstance(record, Forecast | Enroute):
                    topic = bridge.ENROUTE if isinstance(record, Enroute) else bridge.FORECAST
                    messages.append((user, topic, encode(record)))
                found = watcher.follow(record, self._watches, histories[user])
                messages += [(user, bridge.EVENTS, encode(each)) for each in found]
            if (after := msgspec.json.encode(watcher)) != before:
                self._backlog.remember(user, after, clock.now_ms())
        if self._webhook in self._jobs:
            self._webhook.add([message for message in messages if message[1] == bridge.EVENTS])
        if self._bridge:
            self._mqtt.add(messages)
        self.renew(by_user)

    def renew(self, users: Iterable[str]) -> None:
        """Bring these users' states on the broker up to date, or clear them if they are erased."""
        if self._bridge:
            self._bridge.renew(users)

    def renew_all_but(self, users: Container[str]) -> None:
        """Renew the published states of everyone else, which clears those of erased users."""
        if self._bridge:
            self._bridge.renew([user for user in self._bridge.states if user not in users])

    async def run(self) -> None:
        """Serve each destination by itself, so that none holds up another, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for delivery, job in self._jobs.items():
                tasks.create_task(_keep_running(job, delivery))

    def collect(self) -> Iterable[Metric]:
        """Return the relay's metrics for Prometheus."""
        metrics = [
            kind(f"roamcast_relay_{name}", about, labels=["to"])
            for kind, name, about in (
                (GaugeMetricFamily, "waiting", "Messages that wait to be delivered"),
                (CounterMetricFamily, "dropped", "Messages that were never delivered"),
                (CounterMetricFamily, "sent", "Messages delivered"),
                (GaugeMetricFamily, "failing", "1 while the destination fails"),
            )
        ]
        for each in self._jobs:
            values = *self._backlog.counts(each.destination), each.sent, bool(each.trouble)
            for metric, value in zip(metrics, values, strict=True):
                metric.add_metric([each.destination], value)
        return metrics


async def _keep_running(job: Callable[[], Awaitable[None]], delivery: Delivery) -> None:
    """Start a destination's job again whenever it fails, since the service must go on."""
    while True:
        try:
            await job()
        except* Exception as failures:
            failure = failures.exceptions[0]
            delivery.report(str(failure) or type(failure).__name__)
        await asyncio.sleep(RETRY_S)
