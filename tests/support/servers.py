"""Redis servers and workers on free loopback ports, for the tests and the benchmarks."""

import http.client
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import orjson
import redis

from roamcast.state.redis.connection import Connection

ROAMCAST = [sys.executable, "-m", "roamcast"]
STEPS = ["claimed", "computed", "committed", "partly sent", "sent", "trimmed"]  # of a commit


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.05)
    return result


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _server(command, port):
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, cwd=folder, **quiet)
        try:
            wait_until(lambda: listens(port), command[0], 20)
            yield process
        finally:
            process.kill()
            process.wait()


@contextmanager
def redis_server(*options, port=None):
    """Yields its URL and its process."""
    port = port or free_port()
    program = shutil.which("redis-server")
    assert program, "redis-server is not on PATH: `make test` installs it"
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", *options]
    with _server(command, port) as process:
        yield f"redis://127.0.0.1:{port}", process


@contextmanager
def redis_cluster():
    """Yields the URL of one of its three nodes, and a client of each."""
    with ExitStack() as stack:
        nodes, buses = [], [free_port() for _ in range(3)]
        for i, bus in enumerate(buses):
            options = "--cluster-enabled", "yes", "--cluster-port", str(bus)
            url, _ = stack.enter_context(redis_server(*options))
            nodes.append(node := redis.Redis.from_url(url))
            node.execute_command("CLUSTER ADDSLOTS", *range(16384 * i // 3, 16384 * (i + 1) // 3))
            nodes[0].execute_command("CLUSTER MEET", "127.0.0.1", url.rsplit(":", 1)[1], bus)
        wait_until(lambda: all(n.cluster("info")["cluster_state"] == "ok" for n in nodes), "quorum")
        yield url, nodes


class Worker:
    """A `roamcast worker` process, killed on the way out if it is still running."""

    def __init__(self, kafka, state, namespace, *options, log, hgarn=None, cwd=None):
        self.log = Path(log)
        command = [*ROAMCAST, *(["hgarn", "worker", hgarn] if hgarn else ["worker"])]
        command += ["--kafka", kafka, "--state", state]
        command += ["--namespace", namespace, "--session-timeout-s", "4", *map(str, options)]
        with self.log.open("w") as file:
            self.process = subprocess.Popen(
                command, stdout=file, stderr=file, cwd=cwd or self.log.parent
            )

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.process.kill()
        self.process.wait()
        if failure[0]:
            print(self.log.read_text(), file=sys.stderr)

    def partitions(self):
        """What it last said that it works on."""
        assert self.process.poll() is None, self.log.read_text()
        _, said, latest = self.log.read_text().rpartition("working on partitions [")
        return set(map(int, latest.split("]")[0].split(","))) if said else set()

    def wait_to_say(self, words):
        def has_said():
            is_running = self.process.poll() is None
            assert words in self.log.read_text() or is_running, self.log.read_text()
            return words in self.log.read_text()

        wait_until(has_said, f"the worker to say {words!r}", 90)

    def http(self):
        return Http(self.log, self.process)

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(30)


_connection = cache(Connection)


def applied(state, namespace):
    """How many records have been committed, and their outboxes emptied."""
    client = _connection(state).client
    with client.pipeline() as read:
        for partition in map(int, client.smembers(f"{namespace}:partitions")):
            prefix = f"{namespace}:{{{partition}}}"
            read.hget(f"{prefix}:meta", "offset").exists(f"{prefix}:outbox")
        replies = read.execute()
    return sum(int(offset or 0) for offset in replies[::2]) - sum(replies[1::2])


class Http:
    """A client for a process that has said where it listens."""

    def __init__(self, log, process):
        def url():
            assert process.poll() is None, log.read_text()
            return re.search(r"http://[\d.]+:(\d+)", log.read_text())

        wait_until(url, "a server to listen")
        self.port, self.process, self.log = int(url()[1]), process, log
        self.url = f"http://127.0.0.1:{self.port}"

    def open(self, method, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = body if isinstance(body, bytes | None) else orjson.dumps(body, default=float)
        connection.request(method, path, data, {k.replace("_", "-"): v for k, v in headers.items()})
        return connection.getresponse()

    def ask(self, *request, **headers):
        with self.open(*request, **headers) as reply:
            is_json = reply.headers.get_content_type() == "application/json"
            return reply.status, orjson.loads(reply.read()) if is_json else reply.read().decode()

    def get(self, path, **headers):
        status, body = self.ask("GET", path, **headers)
        assert status == 200, body
        return body

    def post(self, body, path="/locations", **headers):
        status, body = self.ask("POST", path, body, **headers)
        assert status == 200, body
        return body


@contextmanager
def serving(folder, *options, command=("serve",)):
    with (log := folder / "serve.log").open("w") as file:
        arguments = [*ROAMCAST, *command, "--port", "0", *map(str, options)]
        process = subprocess.Popen(arguments, stdout=file, stderr=file, cwd=folder)
    try:
        yield Http(log, process)
    finally:
        process.kill()
        process.wait()
