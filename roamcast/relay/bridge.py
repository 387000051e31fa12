"""The relay's work with an MQTT broker: positions come in, and forecasts and states go out."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from urllib.parse import quote, unquote

from paho.mqtt.client import MQTTMessage

from roamcast.models.errors import ModelError
from roamcast.models.tracking.loop import Reason
from roamcast.models.units import SECOND_MS
from roamcast.relay import home_assistant, mqtt
from roamcast.relay.delivery import Delivery
from roamcast.relay.destinations import Destinations
from roamcast.state.backlog import Message
from roamcast.stream import clock
from roamcast.stream.fleet.personal import RENEWAL_MS, Subject
from roamcast.stream.messages.decoding import Decoded, Unusable, decode
from roamcast.stream.messages.encoding import decode_forecast, encode
from roamcast.web.service import Service

# The last level of each of a user's topics. The broker retains the first two.
FORECAST, STATE, ENROUTE, EVENTS = "forecast", "state", "enroute", "events"
RETAINED = FORECAST, STATE
CHUNK = 32  # This many users are renewed at a time, and requests are answered in between.
PAUSE_S = 0.1  # The pause when no user waits to be renewed.
TAKEN_AT_ONCE = 1000  # The most messages that are stored with one commit.


class Bridge:
    """Reads OwnTracks' positions from a broker, and keeps each user's topics there up to date."""

    def __init__(self, destinations: Destinations, delivery: Delivery, service: Service) -> None:
        self._destinations, self._tls = destinations, mqtt.tls_context(destinations)
        self._delivery, self._service = delivery, service
        self._prefix = destinations.mqtt_prefix
        self._status_topic = f"{self._prefix}/status"
        self._stale: dict[str, None] = {}  # The users whose state is to be renewed, in order.
        self.states: dict[str, bytes] = {}  # What this connection last published of each user.

    def renew(self, users: Iterable[str]) -> None:
        """Have these users' states published again, or their topics cleared if they are gone."""
        self._stale.update(dict.fromkeys(users))

    async def run(self) -> None:
        """Connect and do all the work, until the connection or the store fails."""
        url, self.states = self._destinations.mqtt or "", {}
        async with (
            mqtt.connected(url, self._tls, self._prefix, self._status_topic) as broker,
            asyncio.TaskGroup() as tasks,
        ):

            async def publish(message: Message) -> None:
                topic = self._topic(message.user, message.topic)
                await broker.publish(topic, message.body, message.topic in RETAINED)

            tasks.create_task(broker.watch())
            tasks.create_task(self._read(broker))
            await broker.subscribe(self._destinations.mqtt_topic, 1)
            # What the broker has retained shows whose topics to clear, however they were erased.
            for level in RETAINED:
                await broker.subscribe(f"{self._prefix}/+/{level}", 0)
            await broker.publish(self._status_topic, mqtt.ONLINE, retain=True)
            self._delivery.report(None)
            tasks.create_task(self._delivery.run(publish))
            tasks.create_task(self._keep_states(broker))

    def _topic(self, user: str, level: str) -> str:
        """Return one of a user's topics. Their id is escaped, so that it is always one level."""
        return f"{self._prefix}/{quote(user, safe='')}/{level}"

    async def _read(self, broker: mqtt.Connection) -> None:
        """Store the positions that arrive, and only then acknowledge them."""
        while True:
            messages = [await broker.messages.get()]
            waiting = min(broker.messages.qsize(), TAKEN_AT_ONCE)
            messages += [broker.messages.get_nowait() for _ in range(waiting)]
            positions = []
            for message in messages:
                first, _, rest = message.topic.partition("/")
                if first != self._prefix and message.payload:
                    positions.append(message)
                elif message.retain and message.payload:
                    self.renew([unquote(rest.partition("/")[0])])
            if positions:
                await self._service.post(_decoded(positions))
            for message in messages:
                broker.acknowledge(message)

    async def _keep_states(self, broker: mqtt.Connection) -> None:
        """Renew the users who have changed, and everyone as often as their outlooks change."""
        listed_at = -float("inf")
        while True:
            if time.monotonic() - listed_at > RENEWAL_MS / SECOND_MS:
                self.renew([*self.states, *await self._service.everyone()])
                listed_at = time.monotonic()
            users = list(islice(self._stale, CHUNK))
            for user in users:
                del self._stale[user]
            found = (
                {each.user: each for each in await self._service.subjects(users)} if users else {}
            )
            for user in users:
                await (
                    self._show(broker, found[user]) if user in found else self._clear(broker, user)
                )
            await asyncio.sleep(0 if users else PAUSE_S)

    async def _show(self, broker: mqtt.Connection, subject: Subject) -> None:
        """Publish a user's state if it has changed, and their device if it is not announced yet."""
        service, user, forecast = self._service, subject.user, None
        with suppress(ModelError):  # The service reports that, and the rest of the state holds.
            forecast = await service.forecast(user)
        latest = decode_forecast(forecast) if forecast else None
        state = encode(home_assistant.state_of(subject, latest, service.settings, service.now_ms()))
        before, topic = self.states.get(user), self._topic(user, STATE)
        if state != before:  # It goes first, so that no device is ever left without it.
            await broker.publish(topic, state, retain=True)
            self.states[user] = state
        if before is None:
            device = home_assistant.discovery(self._prefix, user, topic, self._status_topic)
            await broker.publish(home_assistant.discovery_topic(self._prefix, user), device, True)

    async def _clear(self, broker: mqtt.Connection, user: str) -> None:
        """Remove all that the broker retains of a user. Their state goes last, as the reminder."""
        self.states.pop(user, None)
        device = home_assistant.discovery_topic(self._prefix, user)
        for topic in device, *(self._topic(user, level) for level in RETAINED):
            await broker.publish(topic, b"", retain=True)


def _decoded(messages: Sequence[MQTTMessage]) -> Decoded:
    """Return the events in some messages in time order, each of the user whom its topic names.

    A broker's rights go by topic, so a message cannot speak for any other user.
    """
    senders = [message.topic.partition("/")[2] for message in messages]
    payloads = [bytes(message.payload) for message in messages]
    decoded = decode(payloads, clock.now_ms(), senders, ignores_topic=True)
    own = []
    for i, (user, record) in enumerate(zip(decoded.events.users, decoded.records, strict=True)):
        if user == senders[record]:
            own.append(i)
        else:  # Its data is left out, since a worker would take that for an event after all.
            why = "the message names another user than its topic does"
            decoded.unusable.append(Unusable(record, b"{}", Reason.BAD_FIELD, why))
    return decoded.take(own).in_time_order()
