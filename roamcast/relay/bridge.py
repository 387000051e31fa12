"""The relay's work with an MQTT broker: positions come in, and forecasts and states go out."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from urllib.parse import quote, unquote

from msgspec.structs import replace
from paho.mqtt.client import MQTTMessage, topic_matches_sub

from roamcast.models.errors import ModelError
from roamcast.models.tracking.loop import Reason
from roamcast.models.units import SECOND_MS
from roamcast.relay import home_assistant, mqtt
from roamcast.relay.delivery import Delivery, Failure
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
GATHER_S = 0.001  # Messages that come within this time share one write to the disk.
DENIED = "the broker denies publishing: allow writing to homeassistant/device/# and {}/#"


class Bridge:
    """Reads OwnTracks' positions from a broker, and keeps each user's topics there up to date."""

    def __init__(
        self, destinations: Destinations, delivery: Delivery, service: Service, instance: str
    ) -> None:
        self._destinations, self._tls = destinations, mqtt.tls_context(destinations)
        self._delivery, self._service = delivery, service
        self._prefix, self._instance = destinations.mqtt_prefix, instance
        self._status_topic = f"{self._prefix}/status"
        self._stale: dict[str, None] = {}  # The users whose state is to be renewed, in order.
        self.states: dict[str, bytes] = {}  # What this connection last published of each user.

    def renew(self, users: Iterable[str]) -> None:
        """Have these users' states published again, or their topics cleared if they are gone."""
        self._stale.update(dict.fromkeys(users))

    async def run(self) -> None:
        """Connect and do all the work, until a connection or the store fails."""
        url, self.states = self._destinations.mqtt or "", {}
        name = f"{self._prefix}-{self._instance}"
        async with (
            mqtt.connected(mqtt.reader(name), url, self._tls) as phones,
            mqtt.connected(
                mqtt.writer(f"{name}-out", self._status_topic), url, self._tls
            ) as broker,
            asyncio.TaskGroup() as tasks,
        ):
            for job in (
                phones.watch(),
                broker.watch(),
                self._read(phones),
                self._find_states(broker),
            ):
                tasks.create_task(job)
            await phones.subscribe(self._destinations.mqtt_topic, 1)
            await broker.subscribe(f"{self._prefix}/+/{STATE}", 0)
            self._delivery.report(None)
            await self._retain(broker, self._status_topic, mqtt.ONLINE)
            tasks.create_task(self._delivery.run(partial(self._send, broker)))
            tasks.create_task(self._keep_states(broker))

    def _topic(self, user: str, level: str) -> str:
        """Return one of a user's topics. Their id is escaped, so that it is always one level."""
        return f"{self._prefix}/{quote(user, safe='')}/{level}"

    async def _read(self, broker: mqtt.Connection) -> None:
        """Store the positions that arrive, and only then acknowledge them."""
        while True:
            messages = [await broker.messages.get()]
            await asyncio.sleep(GATHER_S)
            messages += [broker.messages.get_nowait() for _ in range(broker.messages.qsize())]
            # The session may still have the subscription of an earlier --mqtt-topic.
            wanted = self._destinations.mqtt_topic
            positions = [m for m in messages if m.payload and topic_matches_sub(wanted, m.topic)]
            if positions:
                await self._service.post(_decoded(positions))
            for message in messages:
                broker.acknowledge(message)

    async def _find_states(self, broker: mqtt.Connection) -> None:
        """Renew the users whose states the broker has retained, which clears the erased ones."""
        while message := await broker.messages.get():
            if message.retain and home_assistant.source_of(message.payload) == self._instance:
                self.renew([unquote(message.topic.split("/")[1])])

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
            await self._publish_states(broker, users)
            await asyncio.sleep(0 if users else PAUSE_S)

    async def _send(self, broker: mqtt.Connection, message: Message) -> Failure | None:
        """Publish a message from the backlog."""
        user, is_retained = message.user, message.topic in RETAINED
        if is_retained and user not in self.states:  # Only a state shows what to clear later.
            await self._publish_states(broker, [user])
            if user not in self.states:  # The user has no visit any more.
                return None
        is_accepted = await broker.publish(
            self._topic(user, message.topic), message.body, is_retained
        )
        return None if is_accepted else Failure(DENIED.format(self._prefix))

    async def _publish_states(self, broker: mqtt.Connection, users: Sequence[str]) -> None:
        subjects = await self._service.subjects(users) if users else []
        for subject in subjects:
            await self._show(broker, subject)
        for user in set(users) - {subject.user for subject in subjects}:
            await self._clear(broker, user)

    async def _show(self, broker: mqtt.Connection, subject: Subject) -> None:
        """Publish a user's state if it has changed, and their device if it is not announced yet."""
        service, user, forecast = self._service, subject.user, None
        with suppress(ModelError):  # The service reports that, and the rest of the state holds.
            forecast = await service.forecast(user)
        latest = decode_forecast(forecast) if forecast else None
        now = home_assistant.state_of(subject, latest, service.settings, service.now_ms())
        state = encode(replace(now, source=self._instance))
        before, topic = self.states.get(user), self._topic(user, STATE)
        self.states[user] = state
        # The state goes first, so that no device is ever left without it.
        is_shown = state == before or await self._retain(broker, topic, state)
        if not before and user in self.states:  # An erasure may have cleared them meanwhile.
            device = home_assistant.discovery(self._prefix, user, topic, self._status_topic)
            topic = home_assistant.discovery_topic(self._prefix, user)
            is_shown = is_shown and await self._retain(broker, topic, device)
        if not is_shown and user in self.states:
            self.states[user] = b""

    async def _clear(self, broker: mqtt.Connection, user: str) -> None:
        """Remove all that the broker retains of a user. Their state goes last, as the reminder."""
        self.states.pop(user, None)
        device = home_assistant.discovery_topic(self._prefix, user)
        for topic in device, *(self._topic(user, level) for level in RETAINED):
            await self._retain(broker, topic, b"")

    async def _retain(self, broker: mqtt.Connection, topic: str, payload: bytes) -> bool:
        """Have the broker retain a message, and report it if that is denied."""
        if not (is_accepted := await broker.publish(topic, payload, retain=True)):
            self._delivery.report(DENIED.format(self._prefix))
        return is_accepted


def _decoded(messages: Sequence[MQTTMessage]) -> Decoded:
    """Return the events in some messages, each of the user whom its topic names.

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
    return decoded.take(own)
