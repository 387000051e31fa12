"""The broker's own TLS, client certificates, SASL and access control lists."""

import asyncio
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import orjson
import pytest

from roamcast import Publisher
from roamcast.models.errors import RoamcastError
from roamcast.stream.kafka import security
from roamcast.stream.kafka.cluster import Cluster
from tests.support import brokers, servers
from tests.support.deployment import Deployment
from tests.support.helpers import CHECK_INS, roamcast, run
from tests.support.kafka_admin import Admin

LINES = b"\n".join(map(orjson.dumps, CHECK_INS))
PASSWORD = "hush-kafka"
MANUAL = Path(__file__).parents[2] / "docs" / "kafka.md"


def certificate(folder, name):
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), f"/CN={name}", *files], check=True, capture_output=True)
    return cert, key


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """A broker that denies all but what is granted. Its plain listener is the operator's."""
    folder = tmp_path_factory.mktemp("certificates")
    (cert, key), client = certificate(folder, "broker"), certificate(folder, "client")
    (keystore := folder / "keystore.pem").write_text(key.read_text() + cert.read_text())
    listeners = {
        name: (name, servers.free_port()) for name in ("SSL", "SASL_SSL", "SASL_PLAINTEXT")
    }
    settings = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:CN=client;User:trusted",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": keystore,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": client[0],
        "listener.name.ssl.ssl.client.auth": "required",
        "listener.name.sasl_ssl.sasl.enabled.mechanisms": ",".join(security.MECHANISMS),
        "listener.name.sasl_plaintext.sasl.enabled.mechanisms": "SCRAM-SHA-256",
    }
    modules = "org.apache.kafka.common.security"
    plain = f'{modules}.plain.PlainLoginModule required user_trusted="{PASSWORD}";'
    for listener in "sasl_ssl", "sasl_plaintext":
        for mechanism in map(str.lower, security.MECHANISMS):
            settings[f"listener.name.{listener}.{mechanism}.sasl.jaas.config"] = (
                plain if mechanism == "plain" else f"{modules}.scram.ScramLoginModule required;"
            )
    with brokers.cluster(settings=settings, listeners=listeners) as (node,):
        admin = Admin(node.address)
        for mechanism in security.MECHANISMS[1:]:
            admin.add_scram_user("trusted", PASSWORD, mechanism)
        login = {"USERNAME": "trusted", "PASSWORD": PASSWORD}
        tls = {"CA_FILE": cert}
        ways = {
            "certificate": ("SSL", tls | {"CERT_FILE": client[0], "KEY_FILE": client[1]}),
            **{m: ("SASL_SSL", tls | login | {"SASL_MECHANISM": m}) for m in security.MECHANISMS},
            "no TLS": (
                "SASL_PLAINTEXT",
                login | {"SASL_MECHANISM": "SCRAM-SHA-256", "TLS": "false"},
            ),
        }
        ways = {way: (f"127.0.0.1:{listeners[name][1]}", v) for way, (name, v) in ways.items()}
        yield SimpleNamespace(operator=node.address, admin=admin, ways=ways, files=(cert, key))


@pytest.fixture
def connect(secured, monkeypatch):
    """Set the variables for one way of connecting, and return the address that goes with it."""

    def set_variables(way, **changes):
        address, variables = secured.ways[way]
        for name, value in (variables | changes).items():
            monkeypatch.setenv(security.PREFIX + name, str(value))
        return address

    return set_variables


@pytest.mark.parametrize("way", ["certificate", *security.MECHANISMS, "no TLS"])
def test_events_go_in_and_forecasts_come_out(secured, connect, way, namespace, tmp_path):
    (cert, key), redis_port = secured.files, servers.free_port()
    options = ["--tls-port", str(redis_port), "--tls-cert-file", cert, "--tls-key-file", key]
    options += ["--tls-auth-clients", "no", "--requirepass", "hush-redis"]
    with servers.redis_server(*options), ExitStack() as stack:
        state = f"rediss://:hush-redis@127.0.0.1:{redis_port}?ssl_ca_certs={cert}"
        live = Deployment(connect(way), state, namespace, tmp_path, stack)
        worker = live.worker()
        with Publisher(live.kafka, namespace) as publisher:
            publisher.publish_many(CHECK_INS)
        live.wait_for(len(CHECK_INS))
        assert [orjson.loads(r.value) for r in live.raw("predictions")] == run(CHECK_INS).forecasts
        assert worker.stop() == 0 and "hush" not in worker.log.read_text()


@pytest.mark.parametrize(
    ("way", "changes", "cause"),
    [
        ("PLAIN", {"PASSWORD": "hush-wrong"}, "refuses ROAMCAST_KAFKA_USERNAME"),
        ("SCRAM-SHA-512", {"PASSWORD": "hush-wrong"}, "refuses ROAMCAST_KAFKA_USERNAME"),
        ("no TLS", {"SASL_MECHANISM": "PLAIN"}, "another ROAMCAST_KAFKA_SASL_MECHANISM"),
        ("PLAIN", {"CA_FILE": ""}, "certificate that is not trusted"),
        ("certificate", {"CERT_FILE": "", "KEY_FILE": ""}, "client certificate"),
        ("PLAIN", {"TLS": "false"}, "other TLS"),
        ("no TLS", {"TLS": "true"}, "other TLS"),
        ("PLAIN", {"USERNAME": "", "PASSWORD": "", "SASL_MECHANISM": ""}, "SASL"),
    ],
)
def test_a_refused_connection_names_its_cause(connect, way, changes, cause):
    with pytest.raises(RoamcastError, match=cause) as refusal:
        Publisher(connect(way, **changes))
    assert "hush" not in str(refusal.value)


def test_a_wrong_redis_password_is_named_and_not_shown():
    with servers.redis_server("--requirepass", "hush-redis") as (url, _):
        said = roamcast("export", "u", "--state", url.replace("//", "//:hush@"), fails=True).said
    assert "another password" in said and "hush" not in said


def test_a_password_goes_over_tls_unless_that_is_switched_off(monkeypatch):
    assert security.from_environment() == {}
    monkeypatch.setenv(security.PREFIX + "USERNAME", "roamcast")
    with pytest.raises(RoamcastError, match="PASSWORD"):
        security.from_environment()
    monkeypatch.setenv(security.PREFIX + "PASSWORD", "hush")
    assert security.from_environment()["security_protocol"] == "SASL_SSL"
    monkeypatch.setenv(security.PREFIX + "TLS", "false")
    assert security.from_environment()["security_protocol"] == "SASL_PLAINTEXT"


def rights_in_the_manual(command, namespace):
    """Read a row of the manual's table of rights, so that the table is what is tested."""
    (row,) = (line for line in MANUAL.read_text().splitlines() if line.startswith(f"| {command} |"))
    columns = ("Read", "topic"), ("Write", "topic"), ("Read", "group")
    return [
        (*column, name.replace("NS", namespace).replace("TOPIC", f"{namespace}-feed"))
        for column, cell in zip(columns, row.split("|")[2:-1], strict=True)
        for name in re.findall(r"`(.+?)`", cell)
    ]


@pytest.fixture
def restricted(secured, connect, state, namespace, tmp_path):
    """A namespace whose topics the operator made, and a function that logs in with some rights."""
    asyncio.run(Cluster(secured.operator, namespace, 2).create_topics())
    secured.admin.create(f"{namespace}-feed")
    users = (f"{namespace}-{n}" for n in range(100))

    def log_in(rights):
        secured.admin.add_scram_user(user := next(users), PASSWORD, "SCRAM-SHA-256")
        secured.admin.grant(user, rights)
        connect("no TLS", USERNAME=user)

    with ExitStack() as stack:
        yield Deployment(secured.ways["no TLS"][0], state, namespace, tmp_path, stack), log_in


def test_each_command_works_with_the_rights_that_the_manual_lists(
    restricted, model_folder, tmp_path
):
    live, log_in = restricted

    def allow(*commands):
        log_in([right for row in commands for right in rights_in_the_manual(row, live.namespace)])

    (trace := tmp_path / "trace.jsonl").write_bytes(b"\n".join(LINES.splitlines()[:5]))
    allow("`replay --kafka`")
    live.command("replay", trace)
    allow("`publish`, `Publisher`, `replay --kafka --append`, `forget --kafka`")
    live.command("publish", input=b"\n".join([*LINES.splitlines()[5:], b"junk"]), fails=True)
    allow("`rebuild`")
    live.command("rebuild", "--state", live.state)
    allow("`worker`", "`worker --feed TOPIC`, in addition")
    workers = [live.worker("--feed", f"{live.namespace}-feed")]
    live.wait_for(len(CHECK_INS) + 1)
    allow("`hgarn worker`")
    workers.append(live.worker(hgarn=model_folder))
    live.wait_for(len(CHECK_INS), ":hgarn")
    assert workers[0].http().ask("GET", "/healthz")[0] == 200
    allow("`subscribe`")
    assert len(live.read()) == 2 * len(CHECK_INS)
    assert [worker.stop() for worker in workers] == [0, 0]
    assert not any("denies" in worker.log.read_text() for worker in workers)


@pytest.mark.parametrize(
    "lacking",
    [
        ("Read", "topic", "NS.locations"),
        ("Write", "topic", "NS.predictions"),
        ("Read", "group", "NS"),
        ("Read", "group", "NS-feeds"),
        ("Read", "topic", "NS-feed"),
    ],
    ids=" ".join,
)
@pytest.mark.exhaustive
def test_a_worker_names_the_right_that_it_lacks(restricted, secured, lacking):
    live, log_in = restricted
    right, kind, name = lacking[0], lacking[1], lacking[2].replace("NS", live.namespace)
    rows = "`worker`", "`worker --feed TOPIC`, in addition"
    rights = [each for row in rows for each in rights_in_the_manual(row, live.namespace)]
    # With Describe the topic or group can be seen, so the refusal comes as late as it can.
    log_in([("Describe", kind, name) if r == (right, kind, name) else r for r in rights])
    Deployment(secured.operator, None, live.namespace, None, None).produce(
        CHECK_INS, topic=live.topic("locations")
    )
    worker = live.worker("--feed", f"{live.namespace}-feed")
    worker.wait_to_say(f"denies this client the right {right} on {kind} {name}:")
    if "feed" not in name:  # Without its feed a worker goes on, and is not healthy.
        assert worker.process.wait(60) == 1
    assert "Traceback" not in worker.log.read_text()


@pytest.mark.parametrize(
    ("command", "topic", "granted", "named"),
    [
        ("publish", "locations", None, "Write on it"),
        ("publish", "locations", "Read", "Write on topic"),
        ("subscribe", "predictions", None, "Read on it"),
        ("subscribe", "predictions", "Write", "Read on topic"),
    ],
)
def test_a_client_names_the_right_that_it_lacks(restricted, command, topic, granted, named):
    live, log_in = restricted
    log_in([(granted, "topic", live.topic(topic))] if granted else [])
    said = live.command(command, input=LINES, fails=True).said
    assert f"the right {named}" in said and live.topic(topic) in said and "Traceback" not in said


def test_a_subscriber_needs_the_right_on_its_group(restricted):
    live, log_in = restricted
    command, group = ("subscribe", "--group", "NAME", "--idle-s", 0), f"{live.namespace}:NAME"
    rights = rights_in_the_manual("`subscribe`", live.namespace)
    for granted in [], [("Describe", "group", group)]:
        log_in(rights + granted)
        said = live.command(*command, fails=True).said
        assert f"the right Read on group {group}:" in said and "Traceback" not in said
    log_in(rights + rights_in_the_manual("`subscribe --group NAME`, in addition", live.namespace))
    live.command(*command)
