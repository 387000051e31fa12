"""What roamcast needs from aiokafka's clients and cannot ask of their public interface.

This file and stream/worker/faust_source.py use private parts of aiokafka, so it is pinned.
"""

import asyncio
import random
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.client import AIOKafkaClient
from aiokafka.cluster import ClusterMetadata
from aiokafka.errors import KafkaError, ProducerClosed
from aiokafka.protocol.metadata import MetadataRequest


def forbid_topic_creation(owner: AIOKafkaConsumer | AIOKafkaProducer) -> None:
    """Keep a client's requests for metadata from creating the topics that they ask about.

    By default a broker would bring a deleted topic back with one partition and one replica.
    """
    client = owner.client if isinstance(owner, AIOKafkaProducer) else owner._client
    client._metadata_update = partial(_update_metadata, client)


async def _update_metadata(
    client: AIOKafkaClient, cluster: ClusterMetadata, topics: Collection[str] | None
) -> bool:
    request = MetadataRequest(list(topics) if topics else None, allow_auto_topic_creation=False)
    nodes = [broker.nodeId for broker in client.cluster.brokers()]
    for node in random.sample(nodes, len(nodes)):
        with suppress(KafkaError):
            metadata = await client.send(node, request)
            if metadata.brokers:
                cluster.update_metadata(metadata)
                return True
    return False


def make_stop_safe(consumer: AIOKafkaConsumer) -> None:
    """Let a consumer stop while it is waiting to retry a fetch from a broker that is down.

    Its own `stop` cancels that wait, and then lets the cancellation escape half way through.
    """
    stop = consumer.stop

    async def stop_safely() -> None:
        try:
            await stop()
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            fetches = list(consumer._fetcher._pending_tasks)
            for fetch in fetches:
                fetch.cancel()
            await asyncio.gather(*fetches, return_exceptions=True)
            await consumer._client.close()

    consumer.stop = stop_safely


async def abandon(producer: AIOKafkaProducer) -> None:
    """Close a producer now, and fail the sends that wait on it.

    Its own `stop` would first retry those sends for as long as the broker is down.
    """
    producer._closed = True
    if sending := producer._sender.sender_task:
        sending.cancel()
    producer._message_accumulator.fail_all(ProducerClosed())
    await producer.client.close()
    if sending:
        await asyncio.gather(sending, return_exceptions=True)
        await producer.client.close()  # A send that was under way may have connected again.
