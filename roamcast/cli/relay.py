"""The `relay` command, which serves MQTT and a webhook beside workers."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Annotated

from roamcast.cli import options as o
from roamcast.cli.pubsub import run
from roamcast.cli.relay_options import Relaying, with_secret
from roamcast.cli.serve import Http, run_until_signal
from roamcast.models.errors import RoamcastError


def relay(
    *,
    kafka: o.Kafka,
    state: o.State,
    destinations: Relaying,
    backlog: Annotated[
        Path, o.common("backlog", "The SQLite file that holds the messages not yet delivered.")
    ] = Path("roamcast-relay.db"),
    group: Annotated[
        str,
        o.common(
            "group",
            "The name under which Kafka stores how far this relay has read. Each relay of a "
            "namespace needs its own.",
            metavar="NAME",
        ),
    ] = "relay",
    namespace: o.Namespace = o.NAMESPACE,
    partitions: o.Partitions = o.PARTITIONS,
    settings: o.Forecasting,
    access: Http,
) -> None:
    """Connect workers to an MQTT broker and a webhook, as --mqtt and --webhook do for `serve`.

    Give it the workers' model, visit options and --places. It runs until SIGTERM
    or Ctrl-C, and serves /healthz and /metrics.
    """
    if not destinations:
        raise RoamcastError("there is nowhere to relay to: pass --mqtt or --webhook")
    access.refuse_open_host()

    from roamcast.relay.following import Follower
    from roamcast.relay.relay import Relay
    from roamcast.state.redis.namespace import RedisNamespace
    from roamcast.state.sqlite import SqliteStore
    from roamcast.stream.kafka.cluster import Cluster
    from roamcast.stream.monitoring.monitor import Monitor
    from roamcast.stream.worker.locations_job import LocationsJob
    from roamcast.web.cluster_service import ClusterService
    from roamcast.web.server import application, listening

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.ERROR)
    logging.getLogger("roamcast").setLevel(logging.INFO)
    cluster, monitor = Cluster(kafka, namespace, partitions), Monitor()

    async def relay_until_stopped(store: SqliteStore) -> None:
        # The job is never run. The service reads the workers' state through it.
        job = LocationsJob(settings, RedisNamespace(state, namespace))
        service = ClusterService(job, cluster, monitor)
        relay = Relay(
            with_secret(destinations, backlog), store.backlog, service, f"{namespace}-{group}"
        )
        follower = Follower(relay, store, service)
        try:
            async with listening(application(access, monitor, None), access, or_next=True) as url:
                greeting = f"The relay's metrics are at {url}/metrics. Ctrl-C stops it."
                await run_until_signal(greeting, lambda: follower.run(cluster, group))
        finally:
            await service.close()

    with closing(SqliteStore.open(backlog, settings.visit_rule)) as store:
        run(relay_until_stopped(store))
