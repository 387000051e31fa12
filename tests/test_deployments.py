"""The ways that real clusters and producers differ from the simplest."""

import asyncio
import signal
import ssl
import subprocess
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import orjson
import polars as pl
import psutil
import pytest
from aiokafka import AIOKafkaProducer

from roamcast.models.crowd import Crowd
from roamcast.models.settings import RoamcastError, Settings
from roamcast.models.tally import Tally
from roamcast.replay import through
from roamcast.state.redis_store import RedisStore
from roamcast.stream import security
from roamcast.stream.engine import Engine
from roamcast.stream.kafka import Cluster
from roamcast.traces.read import read
from tests import servers
from tests.deployment import Deployment, assert_same_state, by_user, contents, owned_by_anyone
from tests.gateway import Gateway
from tests.helpers import event, roamcast, run

CHECK_INS = [event(60 * i, place="abc"[i % 3]) for i in range(10)]


def produce(live, records, **options):
    async def send():
        await (cluster := Cluster(live.kafka, live.namespace)).create_topics()
        async with AIOKafkaProducer(**cluster.options, **options) as producer:
            for partition, value in records:
                await producer.send(cluster.topic("locations"), value, partition=partition)

    asyncio.run(send())


def replayed(trace):
    engine, tally = Engine(Settings(), Crowd()), Tally()
    for output in through(engine, read([trace]).rows):
        tally.add(output.tally)
    return engine.users, tally


def test_every_compression_and_null_records_on_any_partition_without_a_key(live):
    live.worker("--model", "markov")
    for i, codec in enumerate([None, "gzip", "snappy", "lz4", "zstd"]):
        first, second = (orjson.dumps(e | {"pad": " " * 500}) for e in CHECK_INS[2 * i : 2 * i + 2])
        produce(live, [(i, first), (i, second)], compression_type=codec)
        live.wait_for(2 + 4 * i)  # each stray is there twice
    asyncio.run(_send_null(live))
    live.wait_for(19)
    assert list(map(orjson.loads, live.read())) == run(CHECK_INS, model="markov").forecasts
    assert not live.raw("rejected")


async def _send_null(live):
    async with AIOKafkaProducer(bootstrap_servers=live.kafka) as producer:
        await producer.send(f"{live.namespace}.locations", None, b"u")


def test_a_topic_that_gains_partitions_forks_no_history(state, namespace, tmp_path):
    """No test broker can add partitions, so the namespace moves to one whose topics have more."""
    for partitions, part in (1, CHECK_INS[:1]), (5, CHECK_INS):
        with ExitStack() as stack:
            kafka = stack.enter_context(servers.tansu())
            live = Deployment(kafka, state, namespace, tmp_path, stack)
            live.workers(1, "--model", "markov", "--partitions", partitions)
            # The first partition begins as it did on the old broker.
            produce(live, [(0 if e is CHECK_INS[0] else 3, orjson.dumps(e)) for e in part])
            live.wait_for(2 * len(part) - 1)
            if partitions > 1:
                sent = list(map(orjson.loads, live.read()))
    assert sent == run(CHECK_INS, model="markov").forecasts[1:]


@pytest.fixture
def certificate(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return cert, key


def test_tls_and_passwords(namespace, tmp_path, certificate, monkeypatch):
    cert, key = certificate
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    tls.load_cert_chain(cert, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    settings = {"CA_FILE": cert, "CERT_FILE": cert, "KEY_FILE": key, "USERNAME": "roamcast"}
    for name, value in settings.items():
        monkeypatch.setenv(security.PREFIX + name, str(value))
    kafka_port, redis_port = servers.free_port(), servers.free_port()
    options = ["--tls-port", str(redis_port), "--tls-cert-file", cert, "--tls-key-file", key]
    options += ["--tls-auth-clients", "no", "--requirepass", "hush-redis"]
    with ExitStack() as stack:
        stack.enter_context(servers.redis_server(*options))
        broker = urlsplit("//" + stack.enter_context(servers.tansu(kafka_port)))
        stack.enter_context(Gateway(kafka_port, broker.port, tls, ("roamcast", "hush-kafka")))
        state = f"rediss://:hush-redis@127.0.0.1:{redis_port}?ssl_ca_certs={cert}"
        live = Deployment(f"127.0.0.1:{kafka_port}", state, namespace, tmp_path, stack)
        lines = b"\n".join(map(orjson.dumps, CHECK_INS))

        monkeypatch.setenv(security.PREFIX + "PASSWORD", "hush-wrong")
        said = live.command("publish", input=lines, fails=True).said
        said += roamcast("export", "u", "--state", state.replace("-redis", "-"), fails=True).said
        assert "ROAMCAST_KAFKA_*" in said and "another password" in said
        monkeypatch.setenv(security.PREFIX + "PASSWORD", "hush-kafka")
        worker = live.worker()
        live.command("publish", input=lines)
        live.wait_for(len(CHECK_INS))
        assert list(map(orjson.loads, live.read())) == run(CHECK_INS).forecasts
        assert worker.stop() == 0 and "hush" not in said + worker.log.read_text()


def test_a_password_goes_over_tls_unless_that_is_switched_off(monkeypatch):
    assert security.from_environment() == {}
    monkeypatch.setenv(security.PREFIX + "USERNAME", "roamcast")
    with pytest.raises(RoamcastError, match="PASSWORD"):
        security.from_environment()
    monkeypatch.setenv(security.PREFIX + "PASSWORD", "hush")
    assert security.from_environment()["security_protocol"] == "SASL_SSL"
    monkeypatch.setenv(security.PREFIX + "TLS", "false")
    assert security.from_environment()["security_protocol"] == "SASL_PLAINTEXT"


def test_a_redis_cluster_of_three_nodes(kafka, namespace, tmp_path, town):
    with ExitStack() as stack:
        state, nodes = stack.enter_context(servers.redis_cluster())
        live, store = (
            Deployment(kafka, state, namespace, tmp_path, stack),
            RedisStore(state, namespace),
        )
        live.workers(2)
        live.command("replay", town)
        live.wait_for(len(pl.read_parquet(town)))
        users, tally = replayed(town)
        assert_same_state(store, users, tally)
        assert all(node.dbsize() for node in nodes)
        roamcast("forget", users.names[0], "--state", state, "--namespace", namespace)
        assert owned_by_anyone(store) == sorted(users.names[1:])
        store.clear()
        assert sum(node.dbsize() for node in nodes) <= 1 + len(store.partitions())


def test_a_worker_carries_on_from_a_backfill(live, town, tmp_path):
    rows, store = pl.read_parquet(town), RedisStore(live.state, live.namespace)
    model, part = ("--model", "stmp-psp"), tmp_path / "old.parquet"
    backfill = "replay", part, *model, "--state", live.state, "--namespace", live.namespace
    lines = []
    for start in 0, 500:
        rows[start : start + 500].write_parquet(part)
        lines += roamcast(*backfill).lines
    (worker,) = live.workers(1, *model, "--partitions", 2)
    before = contents(store, "*:histories")
    assert "workers hold" in roamcast(*backfill, fails=True).said
    assert contents(store, "*:histories") == before != {}

    rows[1000:].write_parquet(part)
    live.command("replay", part)
    assert "--append" in live.command("replay", part, fails=True).said
    live.wait_for(len(rows) - 1000)
    assert by_user(lines + live.read()) == by_user(roamcast("replay", town, *model).lines)
    assert_same_state(store, *replayed(town))
    assert worker.stop() == 0
    assert "nothing was stored" in roamcast(*backfill, fails=True).said


def test_a_flood_into_a_stalled_redis_waits_on_the_topic(kafka, namespace, tmp_path):
    flood = [(i % 8, orjson.dumps(event(i, user=i % 8, pad=" " * 200_000))) for i in range(1000)]
    with ExitStack() as stack:
        state, redis_process = stack.enter_context(servers.redis_server())
        live = Deployment(kafka, state, namespace, tmp_path, stack)
        worker = psutil.Process(live.workers(1)[0].process.pid)
        before = worker.memory_info().rss
        redis_process.send_signal(signal.SIGSTOP)
        produce(live, flood)
        time.sleep(3)
        assert worker.memory_info().rss - before < 100e6  # of 200 MB
        redis_process.send_signal(signal.SIGCONT)
        live.wait_for(len(flood))


def test_a_worker_passes_over_what_retention_has_removed(state, namespace, tmp_path):
    events = [event(i, place="ab"[i % 2], pad=" " * 100_000) for i in range(90)]
    with servers.mock_broker(namespace) as kafka, ExitStack() as stack:  # it keeps 5 MB
        live = Deployment(kafka, state, namespace, tmp_path, stack)
        produce(live, [(0, orjson.dumps(e)) for e in events])
        kept = len(live.raw("locations"))
        live.worker("--model", "markov")
        live.wait_for(len(events))
        assert 0 < kept < len(events)
        assert list(map(orjson.loads, live.read())) == run(events[-kept:], model="markov").forecasts
