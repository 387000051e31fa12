"""Three brokers, of which one at a time is killed or restarted."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

import pytest

from roamcast import Publisher
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.messages.encoding import encode
from tests.support import brokers
from tests.support.deployment import Deployment, by_user
from tests.support.helpers import event, run
from tests.support.servers import wait_until

USERS = 24


@pytest.fixture
def nodes():
    with brokers.cluster(3) as running:
        yield running


@pytest.fixture
def live(nodes, state, namespace, tmp_path):
    with ExitStack() as stack:
        addresses = ",".join(node.address for node in nodes)
        deployment = Deployment(addresses, state, namespace, tmp_path, stack)
        wait_until(lambda: len(deployment.admin.brokers_up()) == 3, "three brokers")
        yield deployment


def wait_until_in_sync(live):
    def is_in_sync():
        topics = "__consumer_offsets", *map(live.topic, ("locations", "predictions"))
        return all(len(p.isrs) == 3 for topic in topics for p in live.admin.partitions(topic))

    wait_until(is_in_sync, "all replicas to be in sync")


@contextmanager
def under_load(live):
    """Publish check-ins to two workers during the block, and then compare them with a replay."""
    workers, stopping, events = live.workers(2, "--model", "markov"), threading.Event(), []

    def publish():
        with Publisher(live.kafka, live.namespace) as publisher:
            for hour in count():
                places = ("abcde"[hour * (user + 1) % 7 % 5] for user in range(USERS))
                batch = [event(60 * hour, user=str(u), place=p) for u, p in enumerate(places)]
                publisher.publish_many(batch)
                events.extend(batch)
                if stopping.wait(0.02):
                    return

    with ThreadPoolExecutor() as pool:
        publishing = pool.submit(publish)
        try:
            live.wait_for(10 * USERS)
            yield
            live.wait_for(len(events) + 10 * USERS)
        finally:
            stopping.set()
            publishing.result()
    live.wait_for(len(events))
    assert [worker.stop() for worker in workers] == [0, 0]
    assert len(live.raw("locations")) == len(events), "an event was lost or written twice"
    expected = [encode(message) for message in run(events, model="markov").output.forecasts]
    assert by_user(live.read()) == by_user(expected)
    assert not any("lost records" in worker.log.read_text() for worker in workers)


def test_a_leader_is_killed_under_load_and_new_topics_still_get_three_replicas(live, nodes):
    with under_load(live):
        leader = live.admin.partitions(live.topic("locations"))[0].leader
        nodes[leader].kill()
        other = Cluster(live.kafka, f"{live.namespace}-2")
        asyncio.run(other.create_topics())  # The others do not know yet that it is dead.
        wait_until(lambda: leader not in live.admin.brokers_up(), "the broker to be missed")
        asyncio.run((later := Cluster(live.kafka, f"{live.namespace}-3")).create_topics())
    for topic in other.topic("locations"), later.topic("locations"):
        assert [len(p.replicas) for p in live.admin.partitions(topic)] == [3] * 8
        assert live.admin.settings(topic)["min.insync.replicas"] == "2"


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_rolling_restart_under_load(live, nodes, how):
    with under_load(live):
        for node in nodes:
            getattr(node, how)()
            time.sleep(6)
            node.start()
            wait_until_in_sync(live)
