"""Vans with a daily round: the depot from 17:00 to 08:00 UTC, and their own site in between."""

import time

import orjson

from tests.support.helpers import START_S, drive, event, stay

DAY_MIN = 24 * 60


def shift(van, day):
    """One van's day from midnight, with a fix each ten minutes at rest and each two on the road."""
    user, site_m, at = f"van-{van}", 3000 + 1500 * van, day * DAY_MIN - 6 * 60
    return [
        *stay(at, at + 480, every=10, user=user),
        *drive(at + 480, at + 510, 0, site_m, every=2, user=user),
        *stay(at + 510, at + 990, site_m, every=10, user=user),
        *drive(at + 990, at + 1020, site_m, 0, every=2, user=user),
        *stay(at + 1020, at + DAY_MIN, every=10, user=user),
    ]


def rounds(vans=6, days=10):
    events = (e for van in range(vans) for day in range(days) for e in shift(van, day))
    return sorted(({**e, "utc_offset_min": 0} for e in events), key=lambda e: e["time"])


def at_s(day, hour):
    return START_S + round((24 * day + hour - 6) * 3600)


def until(events, time_s):
    return [e for e in events if e["time"] <= time_s]


def ending_now(events):
    """The events, moved so that the last is of this very second."""
    by_s = int(time.time()) - events[-1]["time"]
    return [{**e, "time": e["time"] + by_s} for e in events]


def depot_file(folder):
    point = {"type": "Point", "coordinates": [event(0)["lon"], event(0)["lat"]]}
    depot = {"type": "Feature", "geometry": point, "properties": {"id": "depot", "radius_m": 200}}
    path = folder / "depot.geojson"
    path.write_bytes(orjson.dumps({"type": "FeatureCollection", "features": [depot]}))
    return path
