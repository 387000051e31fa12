"""The manual's walk-throughs, each from an empty folder, with stand-ins for phones and Traccar."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import orjson
import polars as pl
import pytest

from roamcast.stream.messages.encoding import to_datetime
from tests.support import writers
from tests.support.relaying import Mosquitto, Phone, retained
from tests.support.servers import serving, wait_until
from tests.support.vans import at_s, ending_now, rounds, until


class Reader:
    """Runs a page's blocks of commands in turn, with free ports in place of the usual ones."""

    def __init__(self, page, folder, stack):
        self.text = (Path(__file__).parents[2] / "docs/walkthroughs" / page).read_text()
        self.blocks = re.findall(r"```sh\n(.*?)```", self.text, re.S)
        self.folder, self._stack, self.ports = folder, stack, {}

    def _next(self):
        return re.sub(
            r"(?<=:)(6066|1883)", lambda port: str(self.ports[port[0]]), self.blocks.pop(0)
        )

    def run(self):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        command = ["bash", "-e", "-c", self._next()]
        return subprocess.check_output(command, cwd=self.folder, env=os.environ | {"PATH": path})

    def serve(self):
        _, _, *options = shlex.split(self._next())
        http = self._stack.enter_context(serving(self.folder, *options))
        self.ports["6066"] = http.port
        return http


@pytest.fixture
def reader(request, tmp_path):
    with ExitStack() as stack:
        yield (reader := Reader(f"{request.node.name.split('_')[-1]}.md", tmp_path, stack))
    assert not reader.blocks


def dated(events):
    return [each | {"time": to_datetime(1000 * each["time"])} for each in events]


def test_phone(reader, tmp_path_factory):
    days = until(rounds(1, 9), at_s(8, 17.5))
    past = until(days, at_s(8, 0))
    (reader.folder / "Timeline.json").write_bytes(
        orjson.dumps(writers.android_paths(dated(past)), default=float)
    )
    assert re.search(rb",home,.*,work,", reader.run(), re.S)
    with Mosquitto(tmp_path_factory.mktemp("broker")) as broker:
        reader.ports["1883"] = broker.port
        reader.serve()
        wait_until(lambda: any(t.endswith("/config") for t in retained(broker)), "the device")
        assert b'"label":"Office"' in reader.run()
        topic, kind = re.search(r"topic: (.*)\n.*\n +payload: (.*)", reader.text).groups()
        with Phone(broker, topic) as phone:
            phone.report(days[len(past) :])
            wait_until(lambda: len(phone.on(topic)) == 5, "the way to work and back")
        assert [each["type"] for each in phone.on(topic)][2:] == ["departed", kind, "arrived"]


def test_fleet(reader):
    events = ending_now(until(rounds(3, 8), at_s(7, 16.8)))
    past, live = events[:-30], dated(events[-30:])
    pl.DataFrame(past).rename({"user": "uniqueId"}).write_csv(reader.folder / "positions.csv")
    reader.run()
    http = reader.serve()
    reader.run()
    token = (reader.folder / "tokens").read_text().split("=")[-1].strip()
    path = re.search(r"6066(/locations\S+)TOKEN<", reader.text)[1] + token
    for each in live:
        http.post(writers.traccar([each])[1] | {"device": {"uniqueId": each["user"]}}, path)
    arrivals = orjson.loads(reader.run())
    assert arrivals["expected"] > 2 and len(arrivals["users"]) == 3


def test_research(reader):
    assert b"radius_of_gyration_m" in reader.run()
    reader.run()
    assert b"Habit" in reader.run() and (reader.folder / "report.html").exists()
