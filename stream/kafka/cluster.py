"""A namespace's topics on a Kafka cluster: reaching them, creating them and asking about them."""

import asyncio
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol.metadata import MetadataRequest

from roamcast.models.errors import RoamcastError
from roamcast.models.settings import check_namespace
from roamcast.models.units import DAY_MS
from roamcast.stream.kafka import security
from roamcast.stream.kafka.errors import Unreachable, needing
from roamcast.stream.kafka.internals import forbid_topic_creation, make_stop_safe
from roamcast.stream.kafka.records import Topic

TOPICS: tuple[Topic, ...] = get_args(Topic)
RETENTION_MS = 7 * DAY_MS
MAX_REPLICAS = 3
# A broker holds an idle fetch this long. A consumer has only one fetch under way at each broker, so
# a partition that was left out of it, or has just had a seek, waits this long too.
FETCH_WAIT_MS = 20
METADATA_MS = 5000  # Partitions that an operator adds are noticed within this time.
ADMIN_REQUEST_MS = 10_000
FAILOVER_S = 30.0  # A cluster should have replaced a dead broker within this time.
RETRY_S = 0.2


@dataclass(frozen=True)
class Cluster:
    """Describes where the brokers are, and which of their topics belong to this deployment."""

    brokers: str  # One HOST:PORT, or several separated by commas.
    namespace: str = "roamcast"
    partitions: int = 8  # The number of partitions for topics that have to be created.
    feeds: tuple[str, ...] = ()  # Foreign topics whose events workers copy to the locations topic.

    def __post_init__(self) -> None:
        if "@" in self.brokers:
            raise RoamcastError(f"--kafka takes no password: set {security.PREFIX}PASSWORD")
        if not all(re.fullmatch(r"[^\s/]+:\d{1,5}", server) for server in self.servers):
            raise RoamcastError(f"--kafka must be HOST:PORT, not {self.brokers!r}")
        check_namespace(self.namespace)
        for feed in self.feeds:
            if feed in map(self.topic, TOPICS) or not re.fullmatch(r"[\w.-]+", feed, re.A):
                raise RoamcastError(f"--feed must name a topic that devices write to, not {feed}")

    @property
    def servers(self) -> list[str]:
        """The HOST:PORT of each broker that was given."""
        return [server.strip() for server in self.brokers.split(",")]

    @cached_property
    def security(self) -> dict[str, Any]:
        """The TLS and SASL options of aiokafka's clients."""
        return security.from_environment()

    @property
    def options(self) -> dict[str, Any]:
        """The options that all of aiokafka's clients share."""
        shared = {"bootstrap_servers": self.servers, "metadata_max_age_ms": METADATA_MS}
        return shared | self.security

    def topic(self, topic: Topic) -> str:
        """Return a topic's name on the brokers, which begins with the namespace."""
        return f"{self.namespace}.{topic}"

    def consumer(self, *topics: str, **options: Any) -> AIOKafkaConsumer:
        """Return a consumer, not yet started, that sees nothing of aborted transactions.

        Where it has no offset, or retention has overtaken it, it reads from the oldest record.
        """
        consumer = AIOKafkaConsumer(
            *topics,
            **self.options,
            **options,
            auto_offset_reset="earliest",
            enable_auto_commit=False,
            isolation_level="read_committed",
            fetch_max_wait_ms=FETCH_WAIT_MS,
        )
        forbid_topic_creation(consumer)
        make_stop_safe(consumer)
        return consumer

    async def missing(self, names: Collection[str]) -> list[str]:
        """Return those of the topics that do not exist, or that this client has no right on."""
        return sorted(set(names) - set(await self._ask(AIOKafkaAdminClient.list_topics)))

    async def create_topics(
        self, reads: Collection[Topic] = (), writes: Collection[Topic] = TOPICS
    ) -> None:
        """Make sure that the topics which the caller reads and writes exist.

        If one is missing, all of the namespace's missing topics are created together, so that they
        have the same number of partitions. Those that exist stay as the operator set them. Raises
        `RoamcastError` if the broker refuses to create one that the caller needs.
        """
        rights = {self.topic(topic): "Write" for topic in writes}
        for topic in reads:
            rights[self.topic(topic)] = "Read and Write" if topic in writes else "Read"
        if not await self.missing(rights):
            return
        for name, refusal in sorted((await self._ask(self._create_missing)).items()):
            if name in rights and refusal is errors.TopicAuthorizationFailedError:
                raise RoamcastError(
                    f"topic {name} does not exist, or Kafka denies this client the right "
                    f"{rights[name]} on it: have its operator create it and grant that"
                )
            if name in rights:
                raise RoamcastError(
                    f"the broker refused to create {name} ({refusal.__name__}): "
                    "have its operator create it"
                )

    async def _create_missing(self, admin: AIOKafkaAdminClient) -> dict[str, type[Exception]]:
        """Create the namespace's missing topics, and return the error of each that is refused."""
        existing = await admin.describe_topics()
        missing = set(map(self.topic, TOPICS)) - {topic["topic"] for topic in existing}
        # Metadata lists only the brokers that are up, but Kafka also places replicas on those that
        # are down. So ask for `MAX_REPLICAS` first, and accept fewer only if the cluster is
        # smaller.
        in_use = {node for t in existing for p in t["partitions"] for node in p["replicas"]}
        for replicas in range(MAX_REPLICAS, min(MAX_REPLICAS, len(in_use) or 1) - 1, -1):
            topics = [
                NewTopic(name, self.partitions, replicas, None, _topic_settings(replicas))
                for name in missing
            ]
            refusals = {
                name: errors.for_code(code)
                for name, code, *_ in (await admin.create_topics(topics)).topic_errors
                if code not in (0, errors.TopicAlreadyExistsError.errno)
            }
            for refusal in refusals.values():
                if refusal.retriable:
                    raise refusal()
            if errors.InvalidReplicationFactorError not in refusals.values():
                return refusals
        raise Unreachable(f"too few brokers are up to give {min(missing)} its replicas")

    async def published(self, topic: Topic, group_suffix: str) -> dict[int, int]:
        """Return the offsets that a job's consumer group has committed on a topic, by partition.

        The results of all the records before such an offset have been published.
        """
        name, group = self.topic(topic), self.namespace + group_suffix

        async def read(admin: AIOKafkaAdminClient) -> dict[int, int]:
            partitions = [
                TopicPartition(name, partition["partition"])
                # Asking for the topic by name could create it.
                for described in await admin.describe_topics()
                if described["topic"] == name
                for partition in described["partitions"]
            ]
            if not partitions:
                return {}
            offsets = await admin.list_consumer_group_offsets(group, partitions=partitions)
            # aiokafka returns no offsets and no error if the coordinator is still loading.
            if len(offsets) < len(partitions):
                raise errors.CoordinatorLoadInProgressError
            return {tp.partition: max(at.offset, 0) for tp, at in offsets.items()}

        with needing("Read", name, group):
            return await self._ask(read)

    async def _ask[Result](
        self, request: Callable[[AIOKafkaAdminClient], Awaitable[Result]]
    ) -> Result:
        """Make an administrative request, and repeat it while the cluster replaces a broker."""
        deadline = time.monotonic() + FAILOVER_S
        while True:
            admin = AIOKafkaAdminClient(**self.options, request_timeout_ms=ADMIN_REQUEST_MS)
            try:
                await admin.start()
            except errors.KafkaConnectionError:
                raise await self.unreachable() from None
            try:
                return await request(admin)
            except (errors.KafkaError, TimeoutError) as failure:
                if isinstance(failure, errors.KafkaError) and not failure.retriable:
                    raise
                if time.monotonic() > deadline:
                    raise Unreachable(
                        f"the cluster at {self.brokers} is not ready ({type(failure).__name__}): "
                        "check its brokers, and the addresses that they advertise"
                    ) from None
            finally:
                await admin.close()
            await asyncio.sleep(RETRY_S)

    async def unreachable(self) -> Unreachable:
        """Return an error that says why no broker takes a connection, which aiokafka only logs."""
        variables = security.PREFIX
        for host, port, _ in collect_hosts(self.servers):
            broker = f"the broker at {host}:{port}"
            try:
                connection = await create_conn(
                    host, port, request_timeout_ms=ADMIN_REQUEST_MS, **self.security
                )
                # A broker that wants SASL hangs up only at the first request.
                with closing(connection):
                    await connection.send(MetadataRequest([]))
            except ssl.SSLCertVerificationError as failure:
                return Unreachable(
                    f"{broker} has a certificate that is not trusted ({failure.verify_message}): "
                    f"correct {variables}CA_FILE or --kafka"
                )
            except errors.SaslAuthenticationFailed:
                return Unreachable(f"{broker} refuses {variables}USERNAME and {variables}PASSWORD")
            except errors.UnsupportedSaslMechanismError:
                return Unreachable(f"{broker} wants another {variables}SASL_MECHANISM")
            except errors.KafkaError, ssl.SSLError, ConnectionResetError, BrokenPipeError:
                return Unreachable(
                    f"{broker} closes the connection: it may be starting, or want other TLS, "
                    f"another client certificate or SASL than {variables}* give"
                )
            except OSError:
                continue
        return Unreachable(
            f"no Kafka broker answers at {self.brokers}: start one, or correct --kafka"
        )


def _topic_settings(replicas: int) -> dict[str, str]:
    # Kafka deletes only whole segments, and a default segment would keep records a week longer.
    settings = {"retention.ms": str(RETENTION_MS), "segment.ms": str(DAY_MS)}
    if replicas == MAX_REPLICAS:
        return settings | {"min.insync.replicas": "2"}
    # A record may be acknowledged with only one copy, so that copy has to survive a power cut.
    return settings | {"flush.messages": "1"}
