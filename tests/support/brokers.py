"""Apache Kafka in KRaft mode on free loopback ports, for the tests and the benchmarks.

`make kafka` fetches the jars that tests/support/kafka/pom.xml names.
"""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.servers import free_port, listens, wait_until

SOURCES = Path(__file__).parent / "kafka"
LIBS = Path(__file__).parents[2] / ".tools" / "kafka"
CLUSTER_ID = "rPTXyboSSxyCHPUdKWHdzA"
# A short-lived JVM does best without the optimising compiler and the parallel collector.
QUICK_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx768m")
SERVER_JVM = ("-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20")  # as Kafka's scripts
SETTINGS = {
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "group.min.session.timeout.ms": 2000,
    "group.initial.rebalance.delay.ms": 0,
    # A killed broker is noticed, and may register again, only when its session has run out.
    "broker.session.timeout.ms": 4000,
    "broker.heartbeat.interval.ms": 500,
    "offsets.topic.num.partitions": 2,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.min.isr": 1,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.retention.check.interval.ms": 500,
    "log.initial.task.delay.ms": 0,
}


def java(*arguments, jvm=QUICK_JVM):
    """Return the command that runs a class or a source file with Kafka's jars."""
    assert LIBS.is_dir(), "Kafka's jars are missing: `make kafka` fetches them"
    logging = f"-Dlog4j2.configurationFile={SOURCES / 'log4j2.properties'}"
    return ["java", *jvm, logging, "-cp", f"{LIBS}/*", *map(str, arguments)]


def run_java(*arguments, **options):
    done = subprocess.run(java(*arguments), capture_output=True, timeout=180, **options)
    assert not done.returncode, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


class Node:
    """One Kafka process. Its files stay in `folder` from one start to the next."""

    def __init__(self, folder, port, settings, jvm=QUICK_JVM, cluster_id=CLUSTER_ID):
        self.address, self.data, self.process = f"127.0.0.1:{port}", folder / "data", None
        self._port, self._jvm, self._cluster_id = port, jvm, cluster_id
        self._settings, self._log = folder / "server.properties", folder / "kafka.log"
        folder.mkdir(exist_ok=True)
        lines = (f"{k}={v}\n" for k, v in (settings | {"log.dirs": self.data}).items())
        self._settings.write_text("".join(lines))

    def launch(self):
        if not self.data.exists():
            run_java(
                "kafka.tools.StorageTool", "format", "-t", self._cluster_id, "-c", self._settings
            )
        with self._log.open("a") as log:
            command = java("kafka.Kafka", self._settings, jvm=self._jvm)
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def wait(self):
        def is_up():
            assert self.process.poll() is None, self._log.read_text()
            return listens(self._port)

        wait_until(is_up, "Kafka to start")

    def start(self):
        self.launch()
        self.wait()

    def stop(self):
        """Shut down in good order, as in a rolling restart."""
        self.process.terminate()
        self.process.wait(120)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


@contextmanager
def cluster(size=1, settings=None, listeners=None, jvm=QUICK_JVM):
    """Yield `size` running nodes, each a broker and a controller.

    `listeners` gives a lone node more listeners, as a name and its protocol and port.
    """
    ports = [(free_port(), free_port()) for _ in range(size)]
    shared = SETTINGS | {
        "process.roles": "broker,controller",
        "controller.quorum.voters": ",".join(f"{i}@127.0.0.1:{p[1]}" for i, p in enumerate(ports)),
        "offsets.topic.replication.factor": size,
        "transaction.state.log.replication.factor": size,
    }
    with tempfile.TemporaryDirectory() as folder:
        nodes = []
        for i, (port, controller_port) in enumerate(ports):
            own = {"PLAINTEXT": ("PLAINTEXT", port), "CONTROLLER": ("PLAINTEXT", controller_port)}
            own |= listeners or {}
            addressed = {
                "node.id": i,
                "listeners": ",".join(f"{name}://127.0.0.1:{p}" for name, (_, p) in own.items()),
                "listener.security.protocol.map": ",".join(f"{n}:{p}" for n, (p, _) in own.items()),
            }
            nodes.append(
                Node(Path(folder, str(i)), port, shared | addressed | (settings or {}), jvm)
            )
        try:
            for node in nodes:
                node.launch()
            for node in nodes:
                node.wait()
            yield nodes
        finally:
            for node in nodes:
                node.kill()


@contextmanager
def broker(jvm=QUICK_JVM):
    """Yield the address in ROAMCAST_TEST_KAFKA, or else that of a new broker."""
    if address := os.environ.get("ROAMCAST_TEST_KAFKA"):
        yield address
    else:
        with cluster(jvm=jvm) as (node,):
            yield node.address
