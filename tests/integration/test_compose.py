"""docker-compose.yml's settings, commands and health checks, run without a Docker engine."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import orjson
import yaml

from tests.support import brokers, servers
from tests.support.deployment import Deployment
from tests.support.helpers import CHECK_INS, run
from tests.support.kafka_admin import Admin

ROOT = Path(__file__).parents[2]
COMPOSE = (ROOT / "docker-compose.yml").read_text()


def test_compose_pins_the_kafka_that_the_tests_run():
    image = yaml.safe_load(COMPOSE)["services"]["kafka"]["image"]
    (jar,) = brokers.LIBS.glob("kafka_2.13-*.jar")
    assert image == "apache/kafka:" + jar.stem.removeprefix("kafka_2.13-")


def on_loopback(folder):
    """Return the file's services with free loopback ports, and with volumes under `folder`."""
    ports = {port: servers.free_port() for port in ("9092", "19092", "9093", "6379", "6066")}
    text = re.sub(
        r"(?:kafka|redis|localhost|127\.0\.0\.1|(?<=//)):(\d{4,5})\b",
        lambda address: f"127.0.0.1:{ports[address[1]]}",
        COMPOSE,
    )
    text = text.replace("0.0.0.0", "127.0.0.1").replace("/home/roamcast/secrets", str(folder))
    return yaml.safe_load(text)["services"], ports


def docker_command():
    """Return what the image runs by default."""
    lines = re.findall(r"^(?:ENTRYPOINT|CMD) (.+)", (ROOT / "Dockerfile").read_text(), re.M)
    return [word for line in lines for word in orjson.loads(line)]


def test_the_broker_and_a_worker_start_as_the_file_says_and_become_healthy(tmp_path):
    services, ports = on_loopback(tmp_path)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def is_healthy(service):
        _, program, *arguments = services[service]["healthcheck"]["test"]
        check = [program, *arguments]
        if program.endswith("kafka-broker-api-versions.sh"):  # The script only starts this class.
            check = brokers.java("org.apache.kafka.tools.BrokerApiVersionsCommand", *arguments)
        return not subprocess.run(check, env=os.environ | path, capture_output=True).returncode

    # The image turns its variables into settings by this rule.
    variables = services["kafka"]["environment"]
    settings = {
        name.removeprefix("KAFKA_").lower().replace("_", "."): value
        for name, value in variables.items()
        if name.startswith("KAFKA_")
    }
    node = brokers.Node(
        tmp_path / "kafka", ports["9092"], settings, cluster_id=variables["CLUSTER_ID"]
    )
    with ExitStack() as stack:
        stack.callback(node.kill)
        node.start()
        assert is_healthy("kafka") and not is_healthy("worker")
        _, *options = services["redis"]["command"]
        state, _ = stack.enter_context(servers.redis_server(*options, port=ports["6379"]))
        worker = services["worker"]
        environment = (
            os.environ | path | worker["environment"] | {"ROAMCAST_PORT": str(ports["6066"])}
        )
        process = subprocess.Popen(
            worker.get("command", docker_command()), env=environment, cwd=tmp_path
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        servers.wait_until(lambda: is_healthy("worker"), "the worker's health check")

        live = Deployment(node.address, state, "roamcast", tmp_path, stack)
        live.command("publish", input=b"\n".join(map(orjson.dumps, CHECK_INS)))
        live.wait_for(len(CHECK_INS))
        assert live.forecasts() == run(CHECK_INS).forecasts
        assert Admin(node.address).settings("__consumer_offsets")["flush.messages"] == "1"
