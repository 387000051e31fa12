"""Converting stored values from older formats, each at the moment when it is read.

Every value carries its format, so old and new values can stand side by side in one store. A value
is written in the current format when it next changes, in an ordinary commit.
Redis, SQLite and `Forecaster.load` all read through
`read_value`. Only the crowd, which spans many values, needs a pass of its own: see `recount.py`.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgspec
import numpy as np

from roamcast.models.crowd.counts import CrowdPlace
from roamcast.models.errors import RoamcastError
from roamcast.models.history.history import OWN_PLACE, VISIT
from roamcast.models.history.late import HeldEvent
from roamcast.models.history.transitions import TRANSITION
from roamcast.models.tables import Array
from roamcast.models.tracking.tracker import TRACKER
from roamcast.state.checksum import verify_crc
from roamcast.state.formats import FORMAT, v1

Kind = Literal[
    "history",
    "trackers",
    "journal entry",
    "model states",
    "crowd place",
    "crowd counts",
    "outbox",
    "hgarn user state",
]
type Migration = Mapping[Kind, Callable[[bytes], bytes]]

_pack = msgspec.msgpack.Encoder().encode


def read_value(kind: Kind, value: bytes) -> bytes:
    """Verify a stored value, and return its data in the current format."""
    version, data = verify_crc(value)
    if version != FORMAT:
        refuse_later(version, "a stored value is in")
        for migration in MIGRATIONS[version - 1 :]:
            data = migration[kind](data)
    return data


def refuse_later(version: int, subject: str) -> None:
    """Raise if state was written by a later release. `subject` begins the message."""
    if version > FORMAT:
        raise RoamcastError(
            f"{subject} state format {version}, and this release reads formats up to {FORMAT}: "
            "upgrade roamcast"
        )


def _packed_as(dtype: np.dtype[Any], rows: Array) -> bytes:
    """Pack rows in another layout. Fields are matched by name, and new ones are zero."""
    if rows.dtype == dtype:
        return rows.tobytes()
    converted = np.zeros(len(rows), dtype)
    _copy_fields(rows, converted)
    return converted.tobytes()


def _copy_fields(source: Array, target: Array) -> None:
    if target.dtype.names and source.dtype.names:
        for name in set(source.dtype.names) & set(target.dtype.names):
            _copy_fields(source[name], target[name])
    else:
        target[...] = source


def _history_1_to_2(data: bytes) -> bytes:
    """Format 2 adds presumed stays, late events, routes, labels, and the models' user states.

    Format 1 held back the visits that followed a leap in time. They become late events, which the
    user's next change enters. It recorded no gaps, so late fixes cannot amend its visits. The
    user's roles, labels and dropped places are left to `recount`.
    """
    history = v1.decode_history(data)
    visits, held = history.visits.copy(), list[HeldEvent]()
    for _, left_ms, since_ms, until_ms, lat, lon, place, category, offset in history.pending:
        if left_ms and held:
            held[-1] = held[-1]._replace(until_ms=held[-1].until_ms or left_ms)
        elif left_ms and len(visits) and visits["stay_s"][-1] < 0:
            visits["stay_s"][-1] = (left_ms - visits["since_ms"][-1]) // 1000
        if since_ms:
            held.append(HeldEvent(since_ms, lat, lon, True, 0.0, until_ms, place, category, offset))
    history = history._replace(
        places=_packed_as(OWN_PLACE, history.places),
        chain=_packed_as(TRANSITION, history.chain),
        visits=_packed_as(VISIT, visits),
    )
    late = (
        b"",
        int(visits["since_ms"].max(initial=0)),
        held,
        (0.0, 0.0, 0.0, 0.0),
        0,
        (0, 0.0, 0.0),
        (),
    )
    ended = visits[-1:][visits["stay_s"][-1:] >= 0]
    departed_ms = int((ended["since_ms"] + 1000 * ended["stay_s"].astype(int)).sum())
    added: tuple[Any, ...] = None, None, departed_ms, False, late, 0, b"", b"", {}, 0
    added += ({}, "", ""), 0, ()
    return _pack((*history[:4], [], *history[5:-1], *added))


def _trackers_1_to_2(trackers: Array, before_leaps: Array) -> bytes:
    """Format 2 keeps the cadence with what else is known of the device.

    Of the tracker from before a leap in time that is not believed yet, it keeps only the time.
    """
    converted = np.frombuffer(_packed_as(TRACKER, trackers), TRACKER).copy()
    converted["device"]["cadence_ms"] = trackers["cadence_ms"]
    has_leapt = trackers["probation"] > 0
    converted["leap_ms"][has_leapt] = before_leaps["time_ms"]
    converted["since_leap"][has_leapt] = v1.PROBATION_EVENTS + 1 - trackers["probation"][has_leapt]
    return converted.tobytes()


def _journal_entry_1_to_2(data: bytes) -> bytes:
    names, now, before_leaps = v1.decode_journal_entry(data)
    return _pack((names, _trackers_1_to_2(now, before_leaps)))


def _model_states_1_to_2(data: bytes) -> bytes:
    """Format 1 held the weights of `adaptive` alone, which are version 1 of its own state."""
    _, networks, purpose = v1.decode_weights(data)
    return _pack({"adaptive": (1, _pack((networks, purpose)))})


# The first entry converts format 1 to format 2, and so on. Each has a function for every kind.
MIGRATIONS: list[Migration] = [
    {
        "history": _history_1_to_2,
        "trackers": lambda data: _trackers_1_to_2(*np.split(v1.decode_trackers(data), [1])),
        "journal entry": _journal_entry_1_to_2,
        "model states": _model_states_1_to_2,
        "crowd place": lambda data: _pack(CrowdPlace.of(*v1.decode_crowd_place(data))),
        "crowd counts": lambda data: _pack(v1.decode_crowd_counts(data)[1:]),
        "outbox": lambda data: _pack(v1.decode_outbox(data)),
        "hgarn user state": lambda data: _pack((*v1.decode_hgarn_user_state(data), 0, b"")),
    },
]
