"""Events drawn in metres and minutes, and short ways to run them."""

import math
import subprocess
from types import SimpleNamespace

import numpy as np
import orjson
import polars as pl
from msgspec.structs import asdict

from roamcast.models.history import late
from roamcast.models.history.labels import Labels
from roamcast.models.host import MAX_USER_STATE_BYTES
from roamcast.models.settings import Settings
from roamcast.stream.engine.core import Engine
from roamcast.stream.messages.decoding import decode
from roamcast.stream.messages.encoding import encode
from tests.support.servers import ROAMCAST

START_S = 1_714_543_200  # 2024-05-01T06:00:00Z
NOW_MS = 1_900_000_000_000
LYON = (45.764, 4.8357)


def event(minute, east_m=0.0, north_m=0.0, *, user="u", origin=LYON, **more):
    """On the sphere, by bearing and distance, so as to owe nothing to the code under test."""
    lat, lon = map(math.radians, origin)
    angle, bearing = math.hypot(east_m, north_m) / 6_371_000, math.atan2(east_m, north_m)
    north, east = math.sin(angle) * math.cos(bearing), math.sin(angle) * math.sin(bearing)
    z = math.sin(lat) * math.cos(angle) + math.cos(lat) * north
    x = math.cos(lat) * math.cos(angle) - math.sin(lat) * north
    return {
        "user": user,
        "time": START_S + round(minute * 60),
        "lat": math.degrees(math.atan2(z, math.hypot(x, east))),
        "lon": (math.degrees(lon + math.atan2(east, x)) + 180) % 360 - 180,
        **more,
    }


CHECK_INS = [event(60 * i, place="abc"[i % 3]) for i in range(10)]


def stay(start, end, east_m=0.0, north_m=0.0, *, every=1.0, **more):
    return [event(minute, east_m, north_m, **more) for minute in np.arange(start, end, every)]


def drive(start, end, from_m, to_m, *, every=1.0, **more):
    minutes = np.arange(start, end, every)
    return [event(m, np.interp(m, [start, end], [from_m, to_m]), **more) for m in minutes]


def errand(start, to_m, every=1.0, **more):
    """Half an hour at home, twenty minutes there, half an hour at the place, and twenty back."""
    return [
        *stay(start, start + 30, every=every, **more),
        *drive(start + 30, start + 50, 0, to_m, every=every, **more),
        *stay(start + 50, start + 80, to_m, every=every, **more),
        *drive(start + 80, start + 100, to_m, 0, every=every, **more),
    ]


def metres(a, b):
    lat_a, lon_a, lat_b, lon_b = map(math.radians, (a["lat"], a["lon"], b["lat"], b["lon"]))
    across = math.cos(lat_a) * math.cos(lat_b) * math.sin((lon_b - lon_a) / 2) ** 2
    return 2 * 6_371_000 * math.asin(math.sqrt(math.sin((lat_b - lat_a) / 2) ** 2 + across))


def batch(events):
    decoded = decode([orjson.dumps(e, default=float) for e in events], np.full(len(events), NOW_MS))
    assert not decoded.unusable
    return decoded.events


def run(events, engine=None, **settings):
    output = (engine or Engine(Settings(**settings))).process(batch(events))
    return SimpleNamespace(
        forecasts=[orjson.loads(encode(message)) for message in output.forecasts],
        visits=[orjson.loads(encode(arrival)) for arrival in output.visits],
        reasons=[reason for _, reason in output.rejected],
        output=output,
    )


def records(events, offset=0):
    values = (e if isinstance(e, bytes | None) else orjson.dumps(e, default=float) for e in events)
    return [
        SimpleNamespace(offset=offset + i, timestamp=NOW_MS, key=None, value=value, headers=())
        for i, value in enumerate(values)
    ]


def roamcast(*arguments, fails=False, timeout=300, **options):
    done = subprocess.run(
        [*ROAMCAST, *map(str, arguments)], capture_output=True, timeout=timeout, **options
    )
    assert bool(done.returncode) == fails, done.stderr.decode()
    return SimpleNamespace(lines=done.stdout.splitlines(), said=done.stderr.decode())


def table_of(events):
    columns = events.columns
    rows = pl.DataFrame(
        [
            pl.Series("user", events.users, pl.String).gather(columns.user),
            pl.Series("time", columns.time_ms),
            pl.Series("lat", columns.lat),
            pl.Series("lon", columns.lon),
            pl.Series("accuracy_m", columns.accuracy_m).fill_nan(None).replace(0.0, None),
            pl.Series("utc_offset_min", columns.utc_offset_min).fill_nan(None),
            pl.Series("place", events.place.tolist(), pl.String),
            pl.Series("category", events.category.tolist(), pl.String),
            pl.Series("until", columns.until_ms).replace(0, None),
        ]
    )
    return rows.drop(column.name for column in rows if not column.count())


CAFE = {"east_m": 900, "place": "cafe"}


def days_of(user, first=0, n=6):
    home = {"north_m": 700 * len(user), "place": f"home of {user}"}
    return [event(600 * i, user=user, **(home, CAFE)[i % 2]) for i in range(first, first + n)]


def calls(addresses, kind, first=0):
    """A courier's visits to numbered addresses on plots of their own, and with `stays` 15 m off."""
    rng = np.random.default_rng(first)
    for n, address in enumerate(addresses, first):
        plot = np.array([address % 300, address // 300]) * 700.0
        spot = plot + np.random.default_rng(address).uniform(0, 200, 2)
        if kind == "check-ins":
            yield event(24 * n, *spot, place=f"address {address}")
        else:
            yield event(24 * n, *rng.normal(spot, 15), until=START_S + 1440 * n + 600)


def fill_up(history, rng):
    """Give a history all that it can hold of a model's state, names, gaps and waypoints."""
    history.model_states["own"] = 1, rng.bytes(MAX_USER_STATE_BYTES)
    history.labels = Labels({rng.bytes(9).hex(): rng.bytes(6).hex() for _ in range(100)})
    gaps = np.frombuffer(rng.bytes(late.MAX_GAPS * late.GAP.itemsize), late.GAP)
    history.late.set_gaps(gaps.copy())
    times_ms = history.since_ms + rng.integers(60_000, 10_000_000, 1024).cumsum()
    for time_ms in times_ms.tolist():
        history.add_waypoint(time_ms, *rng.normal(LYON, 2))


def stays_in(engine, user="u"):
    """Each stay that an engine knows, as its kilometres east, and its first and last minute."""

    def minute(time):
        return time and round((time.timestamp() - START_S) / 60)

    return [
        (round(metres(asdict(s), event(0)) / 1000, 1), minute(s.since), minute(s.until))
        for s in engine.stays(user, engine.users.histories[user])
    ]
