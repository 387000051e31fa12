"""Starting again from the locations topic, after Redis has lost state."""

from collections import defaultdict
from itertools import compress

import numpy as np

from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings
from roamcast.state.redis.namespace import RedisNamespace, StateLost
from roamcast.stream.kafka import clients, receipt
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.markers import markers_in
from roamcast.stream.kafka.records import FORWARDED
from roamcast.stream.messages.decoding import decode


async def rebuild(cluster: Cluster, store: RedisNamespace, settings: Settings) -> int | None:
    """Reset a namespace that has lost state, so that workers can rebuild it from the topic.

    Returns how many records the workers will read, or None if only HGARN's state was lost and
    cleared. Raises `RoamcastError` if nothing was lost.

    The whole topic is read here, because two things must be known before the first event is
    applied: who was forgotten later on, and which partition owned each user whose events are on
    several partitions.
    """
    store.connection.refuse_eviction()
    if store.partitions() and _is_whole(store, settings):
        if _is_whole(store.hgarn, settings):
            raise RoamcastError(f"namespace {store.namespace} has lost nothing: start the workers")
        store.hgarn.clear()
        return None

    store.clear()
    n, owned = 0, defaultdict[int, dict[str, int]](dict)
    async for partition, records in clients.all_records(cluster, "locations"):
        n += len(records)
        store.note_forgotten(markers_in(records))
        for record in records:
            if FORWARDED in dict(record.headers):
                for user in decode([record.value]).events.users:
                    owned[partition][user] = receipt.received_ms(record)
    for partition, received_ms in owned.items():
        users, times_ms = list(received_ms), np.array(list(received_ms.values()))
        ignored = store.is_ignored(users, times_ms)
        store.adopt(list(compress(users, ~ignored)), partition)
    store.check(settings)
    return n


def _is_whole(store: RedisNamespace, settings: Settings) -> bool:
    """Return whether no key is missing. Finding out claims the partitions."""
    try:
        store.check_rule(settings.visit_rule, "this command has", has_run=True)
        for number in store.partitions():
            store.claim(number)
    except StateLost:
        return False
    return True
