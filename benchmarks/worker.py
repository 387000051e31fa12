"""This benchmark measures a worker's throughput and latency beside the programs in `peers.py`.

    python -m benchmarks.worker

All of them use the same Kafka broker and the same Redis.
"""

import argparse
import select
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import uvloop

from benchmarks import web, workloads
from benchmarks.latency import latencies_ms
from tests.support import brokers, servers

TEXTBOOK_RECORDS = 20_000
# Redis persists its data with the same options as in the Compose file.
PERSISTENCE = ["--appendonly", "yes", "--auto-aof-rewrite-min-size", "1gb"]
LATENCY_S = 15
PEER_TIMEOUT_S, DRAIN_TIMEOUT_S = 120, 1800


def draining(state, namespace, n, processes):
    """Wait until `n` records are applied, and measure all but the first tenth of that work.

    Return the number of records, the seconds they took, and the CPU seconds of each process.
    """

    def sample(at_least):
        servers.wait_until(
            lambda: servers.applied(state, namespace) >= at_least, namespace, DRAIN_TIMEOUT_S
        )
        cpu_s = [sum(process.cpu_times()[:2]) for process in processes]
        return np.array([servers.applied(state, namespace), time.monotonic(), *cpu_s])

    first = sample(n // 10)
    return sample(n) - first


class Bench:
    def __init__(self, city, kafka, state, redis_process, folder):
        self.city, self.kafka, self.state, self.folder = city, kafka, state, folder
        self.redis = psutil.Process(redis_process.pid)

    def prepare(self, name, rows):
        namespace = f"bench-{name}-{time.time_ns()}"
        self.city.install(self.state, namespace)
        workloads.publish(rows, self.kafka, namespace)
        return namespace

    def worker(self, namespace):
        return servers.Worker(self.kafka, self.state, namespace, log=self.folder / "worker.log")

    @contextmanager
    def peer(self, name, namespace, records=0):
        command = [sys.executable, "-m", "benchmarks.peers", name]
        command += [self.kafka, namespace, self.state, str(records)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            try:
                if not select.select([process.stdout], [], [], PEER_TIMEOUT_S)[0]:
                    raise TimeoutError(f"no word from {' '.join(command)}")
                yield process.stdout.readline()
            finally:
                process.kill()

    def drain(self, name, namespace, n):
        """Time a worker on a topic of `n` events, and return its events/CPU s and events/s."""
        with self.worker(namespace) as worker:
            processes = psutil.Process(worker.process.pid), self.redis
            events, wall_s, cpu_s, redis_s = draining(self.state, namespace, n, processes)
            worker.stop()
        forecasts = int(worker.log.read_text().split(" forecasts")[0].split()[-1].replace(",", ""))
        print(
            f"{name:10} {n:>10,} {n / forecasts:>16,.1f} {events / cpu_s:>13,.0f} "
            f"{events / wall_s:>10,.0f} {1e6 * redis_s / events:>19.2f}"
        )
        return events / cpu_s, events / wall_s

    def latency(self, rate):
        rows = self.city.workloads["dense"][: int(rate * LATENCY_S)]
        print(f"\nPublish to forecast at {rate:,.0f} fixes/s, half of full load")
        namespace = self.prepare("echo", rows[:0])
        with self.peer("echo", namespace):
            echo = uvloop.run(latencies_ms(rows, self.kafka, namespace, rate))
        namespace = self.prepare("latency", rows[:0])
        with self.worker(namespace) as worker:
            servers.wait_until(worker.partitions, "the worker")
            ours = uvloop.run(latencies_ms(rows, self.kafka, namespace, rate))
        for name, sample in (("bare echo", echo), ("roamcast", ours)):
            p50, p99 = np.percentile(sample, [50, 99])
            print(f"{name:10} p50 {p50:6.1f} ms   p99 {p99:6.1f} ms   of {len(sample):,}")
        print(f"p99 is {np.percentile(ours, 99) / np.percentile(echo, 99):.2f}× the echo's")

    def forecasts_over_http(self):
        print("\nA forecast from a worker, for each of 3,000 users in turn")
        users = self.city.workloads["sparse"]["user"].unique(maintain_order=True)[:3000]
        namespace = self.prepare("http", self.city.workloads["check-ins"][:1000])
        with self.worker(namespace) as worker, web.empty_port(self.folder) as port:
            servers.wait_until(lambda: servers.applied(self.state, namespace) >= 1000, namespace)
            requests = [web.request("GET", f"/users/{user}/forecast") for user in users]
            web.compare("a forecast", (port, worker.http().port), requests * 3)

    def run(self):
        print("workload       events  events/forecast  events/CPU s   events/s  Redis CPU µs/event")
        rates, namespaces = {}, {}
        for name, rows in self.city.workloads.items():
            namespaces[name] = self.prepare(name, rows)
            rates[name] = self.drain(name, namespaces[name], len(rows))
        per_cpu_s, per_s = rates["dense"]
        dense = self.city.workloads["dense"]
        print()
        for name, namespace, records in (
            ("quix", namespaces["dense"], len(dense)),
            ("textbook", self.prepare("textbook", dense[:TEXTBOOK_RECORDS]), TEXTBOOK_RECORDS),
        ):
            with self.peer(name, namespace, records) as said:
                rate = float(said)
            print(
                f"{name:10} {rate:>10,.0f} fixes/CPU s; roamcast is {per_cpu_s / rate:,.1f}× that"
            )
        self.latency(per_s / 2)
        self.forecasts_over_http()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=10_000)
    city = workloads.city(parser.parse_args().users)
    with (
        brokers.broker(brokers.SERVER_JVM) as kafka,
        servers.redis_server(*PERSISTENCE) as (state, redis_process),
        tempfile.TemporaryDirectory() as folder,
    ):
        Bench(city, kafka, state, redis_process, Path(folder)).run()


if __name__ == "__main__":
    main()
