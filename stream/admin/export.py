"""Exporting all that is stored about one user as plain data, without changing the store."""

from typing import Any

import orjson
from msgspec.structs import asdict

from roamcast.models.history.history import History
from roamcast.models.history.route import MICRO
from roamcast.models.tables import Array
from roamcast.state import codec
from roamcast.state.hgarn import decode_user_state
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.store import Store, digest
from roamcast.state.users import Users
from roamcast.stream.worker import outbox


def export(store: RedisNamespace, user: str) -> dict[str, Any] | None:
    """Return all that a Redis namespace holds about a user, or None if it holds nothing."""
    main, hgarn = ([s.partition(n) for n in s.partitions()] for s in (store, store.hgarn))
    held: dict[str, Any] = {}
    # Search every partition, since an interrupted `forget` may have cleared the user's owner.
    for stored in main:
        held |= held_in(stored, user)
    for number in store.owned([user]):
        held["partition"] = number
    if hgarn_states := [
        _hgarn_state(data) for stored in hgarn for data in stored.histories([user]).values()
    ]:
        held["hgarn"] = hgarn_states
    if unsent := [
        {"topic": record.topic, "message": record.value.decode(errors="backslashreplace")}
        for stored in main + hgarn
        for record in outbox.decode(stored.outbox())
        if record.key == user.encode()
    ]:
        held["unsent"] = unsent
    return of(
        user, held and {"forgotten_ms": store.forgotten_ms([digest(user)])[0] or None, **held}
    )


def held_in(stored: Store, user: str) -> dict[str, Any]:
    """Return the user's trackers and history in one store, leaving out whichever is missing."""
    held: dict[str, Any] = {}
    if trackers := trackers_in(stored, user):
        held["trackers"] = trackers
    for data in stored.histories([user]).values():
        held["history"] = _history(codec.decode_history(data))
    return held


def of(user: str, held: dict[str, Any], forecast: bytes | None = None) -> dict[str, Any] | None:
    """Return the export of a user from what is `held` and their latest forecast as JSON.

    Returns None if `held` is empty.
    """
    latest = {"forecast": orjson.loads(forecast)} if forecast else {}
    return {"user": user, **held, **latest} if held else None


def trackers_in(stored: Store, user: str) -> list[dict[str, Any]]:
    """Return a list of the user's tracker, which is empty if they have none."""
    users = Users()
    codec.decode_each_tracker(users, stored.trackers([user]))
    for data in reversed(stored.journal()):
        if user.encode() in data:  # Searching the bytes is far quicker than decoding every entry.
            codec.decode_trackers(journaled := Users(), data)
            if user in journaled.names:
                users = journaled
                break
    if user not in users.names:
        return []
    return _rows(users.trackers.rows[users.find([user])])


def _history(history: History) -> dict[str, Any]:
    def named(rows: Array, *fields: str) -> list[dict[str, Any]]:
        names = [*history.names, None]  # A dropped place has the index -1, which picks the None.
        return [row | {field: names[row[field]] for field in fields} for row in _rows(rows)]

    stmp, ieip, late = history.stmp, history.ieip, history.late
    spreads = {
        "explore_runs": stmp.explore_runs,
        "return_runs": stmp.return_runs,
        "exploration_intervals_s": ieip.intervals_s,
    }
    model_states = {
        name: {"version": version, "hex": data.hex()}
        for name, (version, data) in history.model_states.items()
    }
    places = zip(history.names, _rows(history.places.rows), strict=True)
    return {
        "n_visits": history.n_visits,
        "n_explorations": history.n_explorations,
        "places": [{"place": name, **place} for name, place in places],
        "visits": named(history.visits.rows, "place"),
        "transitions": named(history.chain.rows, "origin", "target"),
        "waypoints": [
            {"time_ms": time_ms, "lat": lat / MICRO, "lon": lon / MICRO, "ends_round_trip": ends}
            for time_ms, lat, lon, ends in history.route.rows.tolist()
        ],
        "enroute": orjson.loads(history.enroute or b"null"),
        "dropped_places_filter": history.dropped.entries.tobytes().hex(),
        "exploring": stmp.exploring,
        "run": stmp.run,
        "explored_ms": ieip.explored_ms,
        **{name: spread._asdict() for name, spread in spreads.items()},
        "last_forecast": history.expected,
        "outcomes": history.outcomes,
        "names": dict(history.labels.given),
        "home": history.labels.home or None,
        "work": history.labels.work or None,
        "pending": [asdict(history.presumed)] if history.presumed else [],
        "pending_forecast": history.expected_if_presumed,
        "departed_ms": history.departed_ms,
        "seen_ms": history.seen_ms,
        "resumed": history.is_resumed,
        "revision": history.revision,
        # JSON has no NaN, which stands for the position where a gap has no fix.
        "gaps": [
            {k: None if v != v else v for k, v in gap.items()} for gap in _rows(late.gaps.rows)
        ],
        "first_event": late.first,
        "late_events": [event._asdict() for event in (*late.held.values(), *late.ahead)],
        **({"model_states": model_states} if model_states else {}),
    }


def _hgarn_state(data: bytes) -> dict[str, Any]:
    held = decode_user_state(data)
    return {
        "model": held.model,
        "answered": held.answered,
        "places": [spot for _, spot in held.spots.values()],
        "locations_visited": sorted(held.been),
        "window": held.window.tolist(),
        "state": held.state.tolist(),
        **({"before_presumed_visit": _hgarn_state(held.before)} if held.before else {}),
    }


def _rows(rows: Array) -> list[dict[str, Any]]:
    """Convert a structured array to a list of dicts, with nested dicts for nested fields."""
    names = rows.dtype.names or ()
    columns = (_rows(rows[n]) if rows[n].dtype.names else rows[n].tolist() for n in names)
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
