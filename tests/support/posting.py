"""Posting a trace without losing its order of delivery, and reading back the stays."""

from urllib.parse import quote

import polars as pl

from roamcast.traces import table

POST_EVENTS, POST_BYTES = 20_000, 1_000_000
STAY = {"lat": pl.Float64, "lon": pl.Float64, "since": pl.String, "until": pl.String}


def posts_of(rows):
    """Yield bodies for `POST /locations` that deliver each user's events in the table's order.

    The server sorts a post by time, so a user's events go in a new one whenever their time steps
    back. Users do not wait for each other, which saves most of the posts and changes no stay.
    """
    steps_back = (pl.col("time").diff() < 0).fill_null(False).cum_sum().over("user")
    for run in rows.with_columns(run=steps_back).partition_by("run", include_key=False):
        lines, size = [], 0
        for line in table.as_json(run):
            if len(lines) == POST_EVENTS or size + len(line) + 1 > POST_BYTES:
                yield b"\n".join(lines)
                lines, size = [], 0
            lines.append(line)
            size += len(line) + 1
        yield b"\n".join(lines)


def stays_from(http, users):
    """Return all the stays that a server remembers of these users, as one table."""
    stays = [stay | {"user": user} for user in users for stay in _stays_of(http, user)]
    times = pl.col("since", "until").str.to_datetime("%+", time_unit="ms", time_zone="UTC")
    return pl.DataFrame(stays, {"user": pl.String, **STAY}).with_columns(times)


def _stays_of(http, user):
    path = f"/users/{quote(user, safe='')}/stays?limit=1000"
    page = http.get(path)
    yield from page["stays"]
    while page["next"] is not None:
        page = http.get(f"{path}&after={quote(str(page['next']), safe='')}")
        yield from page["stays"]
