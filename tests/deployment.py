"""Workers and commands around one namespace."""

import asyncio

from aiokafka import AIOKafkaConsumer

from tests import servers
from tests.helpers import roamcast
from tests.servers import applied, wait_until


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
        self.command("replay", path, *options)

    def wait_for(self, n, job=""):
        wait_until(lambda: applied(self.state, self.namespace + job) >= n, f"{n} records")

    def read(self, *options):
        return self.command("subscribe", "--from-start", "--idle-s", 1, *options).lines

    def raw(self, topic):
        async def read():
            name, found = f"{self.namespace}.{topic}", []
            options = {"bootstrap_servers": self.kafka, "auto_offset_reset": "earliest"}
            async with AIOKafkaConsumer(name, **options) as consumer:
                while fetched := await consumer.getmany(timeout_ms=2000):
                    found += [record for records in fetched.values() for record in records]
            return found

        return asyncio.run(read())


def by_user(lines):
    """Order is promised within a user, and a sort by user alone keeps it."""
    return sorted(lines, key=lambda line: line.split(b"/", 1)[0])
