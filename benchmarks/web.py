"""This benchmark times `roamcast serve` beside empty handlers on the same kind of HTTP server.

    python -m benchmarks.web

Requests are sent on connections that are kept open, one or eight at once, and the two servers take
turns. The empty handler for posts parses the body and commits it to SQLite, as durably as `serve`
does.
"""

import multiprocessing
import socket
import sqlite3
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import orjson
import polars as pl
import psutil
import uvloop
from aiohttp import web

from roamcast import Forecaster
from roamcast.simulation import simulate
from roamcast.simulation.roads import DAY_S, HOUR_S
from roamcast.traces import table
from tests.support import servers

USERS, DAYS, TURNS = 1000, 15, 20
CONNECTIONS = 1, 8
# Timing starts in the morning rush, when fixes cause the most forecasts.
NOW_S = DAYS * DAY_S + 7 * HOUR_S


def empty_server(folder, port):
    db = sqlite3.connect(folder / "empty.db")
    db.executescript(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
        "CREATE TABLE bodies (data BLOB)"
    )

    async def post(request):
        orjson.loads(body := await request.read())
        with db:
            db.execute("INSERT INTO bodies VALUES (?)", (body,))
        return web.Response(body=b"{}")

    async def get(request):
        return web.Response(body=b"{}")

    app = web.Application()
    app.add_routes([web.post("/locations", post), web.get("/{path:.*}", get)])
    loop = uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, print=None, loop=loop)


def request(method, path, body=b""):
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def seconds_for(port, requests, connections):
    """Return the seconds that the server takes to answer the requests.

    They are sent on bare sockets, because a real client's own cost would flatter the ratio.
    """
    with ExitStack() as stack:
        address = "127.0.0.1", port
        clients = [
            stack.enter_context(socket.create_connection(address)) for _ in range(connections)
        ]
        replies = [stack.enter_context(client.makefile("rb")) for client in clients]
        started = time.perf_counter()
        for start in range(0, len(requests), connections):
            some = requests[start : start + connections]
            for client, each in zip(clients, some, strict=False):
                client.sendall(each)
            for reply in replies[: len(some)]:
                assert b" 200 " in reply.readline()
                headers = dict(line.split(b":", 1) for line in iter(reply.readline, b"\r\n"))
                reply.read(int(headers[b"Content-Length"]))
        return time.perf_counter() - started


def compare(label, ports, requests):
    size = len(requests) // TURNS
    seconds = np.zeros((2, 2))
    for turn, side in np.ndindex(TURNS, 2):
        some = requests[turn * size :][:size]
        seconds[turn % 2, side] += seconds_for(ports[side], some, CONNECTIONS[turn % 2])
    for connections, (empty, ours) in zip(CONNECTIONS, size * TURNS / 2 / seconds, strict=True):
        rates = f"{ours:>8,.0f}/s, empty {empty:>7,.0f}/s"
        print(f"{label:26}{connections} at once{rates}: {ours / empty:.2f}×")


def posts(rows):
    events = table.as_json(table.in_time_order(rows))
    bodies = (b"[%b]" % b",".join(events[i : i + 100]) for i in range(0, len(events), 100))
    return [request("POST", "/locations", body) for body in bodies]


@contextmanager
def empty_port(folder):
    """Run the empty server, and yield its port once it listens."""
    port = servers.free_port()
    empty = multiprocessing.get_context("spawn").Process(target=empty_server, args=(folder, port))
    empty.start()
    try:
        servers.wait_until(psutil.Process(empty.pid).net_connections, "the empty server")
        yield port
    finally:
        empty.kill()


def main(folder):
    lives, forecaster = list(simulate.lives(USERS, DAYS + 1, seed=11)), Forecaster()
    forecaster.learn_many(pl.concat(simulate.fixes_of(life, 600, 0, NOW_S) for life in lives))
    forecaster.save(folder / "roamcast.db")
    with empty_port(folder) as port, servers.serving(folder) as http:
        ports, until_s = (port, http.port), NOW_S + HOUR_S
        fleet = pl.concat(simulate.fixes_of(life, 10, NOW_S, until_s) for life in lives)
        compare("100 fixes, of 100 users", ports, posts(fleet))
        phones = [simulate.fixes_of(life, 10, until_s, until_s + 2000) for life in lives]
        compare("100 fixes, of one user", ports, [each for rows in phones for each in posts(rows)])
        paths = [f"/users/{name}/forecast" for name, *_ in lives]
        compare("a forecast", ports, [request("GET", path) for path in paths] * 10)
        at = f"?at={simulate.START_MS + (DAYS + 1) * DAY_S * 1000}"
        compare("a forecast with ?at=", ports, [request("GET", path + at) for path in paths] * 3)


if __name__ == "__main__":
    # The folder is made here because the system's temporary folder may be in memory, not on disk.
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        main(Path(scratch).resolve())
