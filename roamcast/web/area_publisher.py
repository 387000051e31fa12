"""Publishing the areas' loads on their topic, for a worker that is given `--publish-areas`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiokafka.errors import KafkaError

from roamcast.models.errors import RoamcastError
from roamcast.stream.kafka import sending
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.records import OutgoingRecord
from roamcast.stream.messages.encoding import encode
from roamcast.stream.worker.job import log
from roamcast.web.errors import Unavailable
from roamcast.web.service import Service

PERIOD_S, RETRY_S = 60.0, 2.0


@asynccontextmanager
async def publishing(
    service: Service, cluster: Cluster, is_due: Callable[[], bool]
) -> AsyncIterator[None]:
    """Publish the loads that may be shared once a minute, while `is_due` says that it is our turn.

    They are sums of stored state, and the next minute replaces them, so they need no outbox.
    """

    async def publish() -> None:
        async with sending.sender(cluster, ("areas",)) as sender:
            while is_due():
                loads = (await service.keeper.fleet()).loads.shared(service.now_ms())
                await sender.send(
                    OutgoingRecord("areas", a.area.encode(), encode(a)) for a in loads
                )
                await asyncio.sleep(PERIOD_S)

    async def keep_publishing() -> None:
        while True:
            try:
                if is_due():
                    await publish()
            except (KafkaError, RoamcastError, Unavailable) as failure:
                log.warning("the areas cannot be published: %s", failure)
            await asyncio.sleep(RETRY_S)

    task = asyncio.create_task(keep_publishing())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task], timeout=1)
        await service.keeper.close()
