"""One connection to an MQTT broker, for asyncio, in which the caller acknowledges each message.

Paho's own reconnecting is not used. It would send old messages from memory, even an erased user's,
and let a message of an earlier session be acknowledged in a later one.
"""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from roamcast.models.errors import RoamcastError
from roamcast.relay.destinations import Destinations

KEEPALIVE_S, PATIENCE_S = 30, 15
ONLINE, OFFLINE = b"online", b"offline"


def tls_context(destinations: Destinations) -> ssl.SSLContext | None:
    """Return the context that verifies the broker, or None if the connection is to be plain."""
    if not (destinations.mqtt or "").startswith("mqtts:"):
        return None
    try:
        return ssl.create_default_context(cafile=destinations.mqtt_ca)
    except OSError as error:
        raise RoamcastError(f"cannot read a certificate from --mqtt-ca: {error}") from None


class Connection:
    """Publishes and subscribes through a Paho client, whose callbacks come on another thread.

    Attributes:
        messages: The messages that have arrived.
    """

    def __init__(self, client: Client) -> None:
        self.messages: asyncio.Queue[MQTTMessage] = asyncio.Queue()
        self._client, self._loop = client, asyncio.get_running_loop()
        self._answers: dict[int, asyncio.Future[Any]] = {}  # By the id of the packet answered.
        self._why_lost, self._is_lost, self._is_open = "", asyncio.Event(), asyncio.Event()
        client.on_connect = self._on_loop(lambda _, reason, __: self._connected(reason))
        client.on_disconnect = self._on_loop(lambda *_: self._lose("the broker has gone"))
        client.on_message = self._on_loop(self.messages.put_nowait)
        client.on_publish = client.on_subscribe = self._on_loop(self._answered)

    async def publish(self, topic: str, payload: bytes, retain: bool) -> bool:
        """Publish a message, and return whether the broker has accepted it."""
        reason = await self._answer_to(self._client.publish(topic, payload, 1, retain).mid)
        return not reason.is_failure

    async def subscribe(self, topic: str, qos: int) -> None:
        """Subscribe to a topic filter, or raise `ConnectionError` if the broker refuses."""
        (reason,) = await self._answer_to(self._client.subscribe(topic, qos)[1] or 0)
        if reason.is_failure:
            raise ConnectionError(f"the broker does not allow subscribing to {topic}")

    def acknowledge(self, message: MQTTMessage) -> None:
        """Tell the broker that a message need not be sent again."""
        self._client.ack(message.mid, message.qos)

    async def opened(self) -> None:
        """Wait for the broker's first answer, and raise `ConnectionError` if it is a refusal."""
        await asyncio.wait_for(self._is_open.wait(), PATIENCE_S)
        if self._why_lost:
            raise ConnectionError(self._why_lost)

    async def watch(self) -> None:
        """Raise `ConnectionError` once the connection is lost."""
        await self._is_lost.wait()
        raise ConnectionError(self._why_lost)

    def _on_loop(self, handle: Callable[..., object]) -> Callable[..., None]:
        def callback(client: Client, userdata: object, *arguments: object) -> None:
            self._loop.call_soon_threadsafe(handle, *arguments)

        return callback

    def _connected(self, reason: Any) -> None:
        if reason.is_failure:
            self._lose(f"the broker refuses the connection ({reason}): check user and password")
        self._is_open.set()

    def _lose(self, why: str) -> None:
        self._why_lost = self._why_lost or why
        self._is_lost.set()
        self._is_open.set()

    def _answered(self, packet_id: int, reason: Any, properties: object) -> None:
        if (answer := self._answers.pop(packet_id, None)) and not answer.done():
            answer.set_result(reason)

    def _answer_to(self, packet_id: int) -> asyncio.Future[Any]:
        return self._answers.setdefault(packet_id, self._loop.create_future())


def reader(client_id: str) -> Client:
    """Return a client whose messages the broker keeps until they are acknowledged.

    It speaks MQTT 3.1.1, which Paho reads several times as fast as 5.
    """
    return Client(
        CallbackAPIVersion.VERSION2,
        client_id,
        clean_session=False,
        manual_ack=True,
        reconnect_on_failure=False,
    )


def writer(client_id: str, status_topic: str) -> Client:
    """Return a client at whose end, however that comes, `status_topic` gets `OFFLINE`.

    It speaks MQTT 5, since earlier versions do not say that a message was denied.
    """
    protocol = MQTTProtocolVersion.MQTTv5
    client = Client(
        CallbackAPIVersion.VERSION2, client_id, protocol=protocol, reconnect_on_failure=False
    )
    client.will_set(status_topic, OFFLINE, 1, retain=True)
    return client


@asynccontextmanager
async def connected(
    client: Client, url: str, tls: ssl.SSLContext | None
) -> AsyncIterator[Connection]:
    """Connect a client to a broker for the duration of the block."""
    parts = urlsplit(url)
    if parts.username:
        client.username_pw_set(unquote(parts.username), parts.password and unquote(parts.password))
    if tls:
        client.tls_set_context(tls)
    connection, port = Connection(client), parts.port or (8883 if tls else 1883)
    address = parts.hostname or "", port, KEEPALIVE_S
    try:
        await asyncio.to_thread(client.connect, *address)
    except OSError as error:
        advice = (
            ": check that its port has TLS"
            if tls and isinstance(error, ConnectionResetError)
            else ""
        )
        raise ConnectionError(f"the broker cannot be reached ({error}){advice}") from None
    client.loop_start()
    try:
        await connection.opened()
        yield connection
    finally:
        if client.will_topic:  # A broker drops the will at a goodbye.
            client.publish(client.will_topic, client.will_payload, retain=True)
        client.disconnect()
        await asyncio.to_thread(client.loop_stop)
