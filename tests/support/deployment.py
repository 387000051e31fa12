"""Workers and commands around one namespace, and checks of what they leave."""

import asyncio
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace

import orjson
import pytest
from confluent_kafka import Producer

from roamcast.models.crowd.counts import VISITORS, CrowdCounts
from roamcast.state import codec
from roamcast.state.tracker_cache import TrackerCache
from roamcast.state.users import Users
from roamcast.stream.kafka.clients import all_records
from roamcast.stream.kafka.cluster import Cluster
from tests.support import servers
from tests.support.helpers import roamcast
from tests.support.kafka_admin import Admin
from tests.support.servers import applied, wait_until

PERSONAL = ("markov", "stmp-psp", "ieip-psp")  # These go by one user's history alone.


class Deployment:
    def __init__(self, kafka, state, namespace, folder, stack):
        self.kafka, self.state, self.namespace = kafka, state, namespace
        self._folder, self._stack, self._started = folder, stack, 0

    def worker(self, *options, **more):
        self._started += 1
        log = self._folder / f"worker-{self._started}.log"
        worker = servers.Worker(self.kafka, self.state, self.namespace, *options, log=log, **more)
        return self._stack.enter_context(worker)

    def workers(self, n, *options):
        workers = [self.worker(*options) for _ in range(n)]

        def shared_out():
            shares = [worker.partitions() for worker in workers]
            return all(shares) and sum(map(len, shares)) == len(set().union(*shares))

        wait_until(shared_out, "the workers to share the partitions")
        return workers

    def command(self, *arguments, **options):
        return roamcast(*arguments, "--kafka", self.kafka, "--namespace", self.namespace, **options)

    def send(self, rows, *options):
        path = self._folder / "part.parquet"
        rows.write_parquet(path)
        self.command("replay", path, "--append", *options)

    def wait_for(self, n, job=""):
        wait_until(lambda: applied(self.state, self.namespace + job) >= n, f"{n} records")

    def wait_for_forecasts(self, n):
        wait_until(lambda: len({r.value for r in self.raw("predictions")}) >= n, f"{n} forecasts")

    def read(self, *options):
        return self.command("subscribe", "--from-start", "--idle-s", 1, *options).lines

    def forecasts(self):
        return list(map(orjson.loads, self.read()))

    def topic(self, name):
        return f"{self.namespace}.{name}"

    @cached_property
    def admin(self):
        return Admin(self.kafka)

    def produce(self, events, partition=0, topic=None, **fields):
        """Write a record for each event with a producer that is not roamcast's."""
        if topic is None:
            asyncio.run(Cluster(self.kafka, self.namespace).create_topics())
        producer, failures = Producer({"bootstrap.servers": self.kafka, "log_level": 0}), []
        for event in events:
            producer.produce(
                topic or self.topic("locations"),
                event and orjson.dumps(event),
                partition=partition,
                on_delivery=lambda failure, _: failure and failures.append(failure),
                **fields,
            )
        assert not producer.flush(60) and not failures

    def raw(self, topic):
        return records_on(Cluster(self.kafka, self.namespace), topic)


def by_user(lines):
    """Order is promised within a user, and a sort by user alone keeps it."""
    return sorted(lines, key=lambda line: line.split(b"/", 1)[0])


def records_on(cluster, topic):
    async def read():
        return [
            SimpleNamespace(partition=partition, **{f: getattr(record, f) for f in fields})
            async for partition, records in all_records(cluster, topic)
            for record in records
        ]

    fields = "key", "value", "headers", "timestamp", "offset"
    return asyncio.run(read())


def contents(store, pattern="*"):
    """A namespace's keys, as the commands that would make them, with bytes as Latin-1."""
    client, found = store.client, {}
    for key in client.keys(f"{store.namespace}:{pattern}"):
        match client.type(key):
            case b"string":
                commands = [["SET", client.get(key)]]
            case b"hash":
                commands = [["HSET", *item] for item in client.hgetall(key).items()]
            case b"list":
                commands = [["RPUSH", *client.lrange(key, 0, -1)]]
            case b"set":
                commands = [["SADD", *client.smembers(key)]]
            case b"zset":
                scored = client.zrange(key, 0, -1, withscores=True)
                commands = [["ZADD", b"%d" % score, member] for member, score in scored]
            case b"stream":
                commands = [["XADD", id, *sum(e.items(), ())] for id, e in client.xrange(key)]
        found[key.decode().split(":", 1)[1]] = [
            [command, *(part.decode("latin-1") for part in parts)] for command, *parts in commands
        ]
    return found


def owned_by_anyone(store):
    return sorted(user.decode() for user in store.client.hkeys(f"{store.namespace}:owners") if user)


def assert_same_state(store, expected, added):
    """Redis holds these users, each once, and its shares of the crowd add up to these counts."""
    users, whole = Users(), CrowdCounts()
    assert owned_by_anyone(store) == sorted(expected.names)
    for number, owned in store.owned(expected.names).items():
        stored = store.partition(number)
        assert not TrackerCache(stored, users).load(owned)
        users.histories |= {u: codec.decode_history(h) for u, h in stored.histories(owned).items()}
        whole.add(stored.share()[0])
    for ours, theirs in zip(_comparable(users), _comparable(expected), strict=True):
        assert ours == theirs, next((ours[u], theirs[u]) for u in theirs if ours[u] != theirs[u])
    assert whole.totals == {count_key: n for count_key, n in added.totals.items() if n}
    assert whole.places.keys() == {key for key in added.places if added.totals[VISITORS, key, 0]}


def _comparable(users):
    """Less the time of receipt, and the last forecasts, which shared weights have a say in."""
    trackers = users.trackers.rows.copy()
    trackers["heard_s"] = trackers["wake_s"] = 0
    trackers["amend_s"] = trackers["amend_s"] > 0
    unforecast = {"expected": None, "expected_if_presumed": None, "outcomes": ()}
    histories = {
        u: codec.encode_history(replace(h, **unforecast, enroute=h.enroute.split(b",")[0]))
        for u, h in users.histories.items()
    }
    return dict(zip(users.names, trackers.tolist(), strict=True)), histories


def assert_alike(forecasts, expected):
    """Batches of other shapes round otherwise, which can swap places of one probability."""
    assert [f["id"] for f in forecasts] == [f["id"] for f in expected] != []
    for one, other in zip(forecasts, expected, strict=True):
        ours, theirs = ({(c["place"], c["new"]): c["p"] for c in f["places"]} for f in (one, other))
        assert list(ours.values()) == pytest.approx(list(theirs.values()), abs=2e-4)
        chances = [(f["activity"] or f["zone"])["p"] for f in (one, other)]
        assert chances[0] == pytest.approx(chances[1], abs=2e-4)
        last_p = min(ours.values())
        assert all(abs(p - theirs.get(place, last_p)) < 2e-4 for place, p in ours.items())
