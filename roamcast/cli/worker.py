"""The `worker` command, and the options and start-up that it shares with `hgarn worker`."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

from roamcast.cli import options as o
from roamcast.cli.groups import Group
from roamcast.cli.pubsub import run
from roamcast.cli.serve import Http
from roamcast.cli.terminal import say
from roamcast.models.errors import RoamcastError
from roamcast.models.units import DAY_MS, SECOND_MS

if TYPE_CHECKING:
    from roamcast.state.redis.namespace import RedisNamespace
    from roamcast.stream.worker.job import Job


@dataclass(frozen=True, kw_only=True)
class _Working:
    """The options that both kinds of worker take. Each field is an option or a group of them."""

    kafka: o.Kafka
    state: o.State
    namespace: o.Namespace = o.NAMESPACE
    partitions: o.Partitions = o.PARTITIONS
    session_timeout_s: o.SessionTimeoutS = o.SESSION_TIMEOUT_S
    heartbeat_file: o.HeartbeatFile = None
    no_http: Annotated[
        bool,
        o.common(
            "no-http", "Do not start the HTTP server, which also serves /healthz and /metrics."
        ),
    ] = False
    access: Http

    def run(
        self,
        job_on: Callable[[RedisNamespace], Job],
        feeds: tuple[str, ...] = (),
        publishes_areas: bool = False,
    ) -> None:
        """Run a worker, with its HTTP server, until it is stopped; then print a summary.

        `job_on` builds the worker's job from the Redis namespace. `feeds` are the topics given with
        `--feed`.
        """
        from roamcast.background import Background
        from roamcast.state.redis.namespace import RedisNamespace
        from roamcast.stream.kafka.cluster import Cluster
        from roamcast.stream.monitoring.monitor import Monitor
        from roamcast.stream.worker import feed_bridge
        from roamcast.stream.worker.app import run_worker
        from roamcast.stream.worker.job import log
        from roamcast.stream.worker.locations_job import LocationsJob
        from roamcast.web.area_publisher import publishing
        from roamcast.web.cluster_service import ClusterService
        from roamcast.web.server import application, listening

        self.access.refuse_open_host()
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.ERROR)
        logging.getLogger("roamcast").setLevel(logging.INFO)
        cluster, monitor = Cluster(self.kafka, self.namespace, self.partitions, feeds), Monitor()
        job = job_on(RedisNamespace(self.state, self.namespace))
        monitor.problems["work"] = "waiting for Kafka and Redis"
        with ExitStack() as stack:
            # The feed bridge and the HTTP server run on another thread, so that they keep going
            # while the worker's own loop is busy with a batch.
            background = stack.enter_context(Background())
            if feeds:
                carrying = feed_bridge.open_for(cluster, self.session_timeout_s, monitor)
                stack.enter_context(background.entered(carrying))
            service = None
            if isinstance(job, LocationsJob):
                service = ClusterService(job, cluster, monitor)
                if publishes_areas:  # Whichever worker has the first partition does it for all.
                    areas = publishing(service, cluster, partial(job.has_claimed, 0))
                    stack.enter_context(background.entered(areas))
            if not self.no_http:
                server = listening(application(self.access, monitor, service), self.access, True)
                url = stack.enter_context(background.entered(server))
                log.info("listening on %s", url)
            run(run_worker(job, cluster, self.session_timeout_s, monitor, self.heartbeat_file))
        say(monitor.summary)


Working = Annotated[_Working, Group(_Working)]


def worker(
    *,
    working: Working,
    settings: o.Forecasting,
    feed: Annotated[
        list[str] | None,
        o.common(
            "feed",
            "Also read this Kafka topic of messages from Traccar, OwnTracks or Overland. "
            "Repeat the option for several topics.",
            metavar="TOPIC",
        ),
    ] = None,
    expire_days: Annotated[
        float | None,
        o.common(
            "expire-days",
            "Erase users who have sent nothing for this many days. By default, nobody is erased.",
        ),
    ] = None,
    cached_users: Annotated[
        int | None,
        o.common(
            "cached-users",
            "How many users' latest positions to keep in memory, at about 400 bytes each. The "
            "default is 1,250,000; with more active users than this, the worker is slower.",
            min=1000,
        ),
    ] = None,
    publish_areas: Annotated[
        bool,
        o.common(
            "publish-areas",
            "Each minute, publish the present and expected load of every area that has five users "
            "or more. Give this to all workers, and one of them will do it.",
        ),
    ] = False,
) -> None:
    """Read location events from Kafka and publish forecasts, keeping state in Redis.

    It runs until SIGTERM or Ctrl-C, and also serves the HTTP API and the map.
    Start more workers with the same options to share the load.
    """
    if expire_days is not None and not expire_days > 0:
        raise RoamcastError("--expire-days must be above 0; without it, nobody expires")
    idle_s = expire_days and expire_days * DAY_MS / SECOND_MS

    from roamcast.stream.worker.locations_job import LocationsJob

    working.run(
        lambda store: LocationsJob(settings, store, idle_s, cached_users),
        tuple(feed or ()),
        publish_areas,
    )
