"""Runs the two networks together, either to make an outlook or to learn from a past moment."""

from typing import NamedTuple

import numpy as np

from roamcast.models.adaptive.network import AVERAGE, LATEST, score, sigmoid, softmax, train_step
from roamcast.models.jit import i64, jit, jit_inline, jit_inner
from roamcast.models.outlook import hazards, presence
from roamcast.models.outlook.hazards import EDGES_MIN, EXPLORING, LEAVING, SPANS
from roamcast.models.outlook.situation import likeliest, situate
from roamcast.models.outlook.timeline import as_known_at, state_at, timeline_at
from roamcast.models.tables import Array, argmax
from roamcast.models.units import MINUTE_MS

# The dtype of each network's options, in the order of the fields of `Networks`.
OPTIONS = presence.PRESENCE_FEATURES, hazards.HAZARD_FEATURES
QUANTILES = (0.1, 0.5, 0.9)
# Chances are whole multiples of one over this, so that sums of them are exact in any order.
CERTAIN = 10_000
# The networks learn from several options at once, so each error counts this much.
_PRESENCE_ERROR, _HAZARD_ERROR = 0.5, 0.25
_TIMES_AT_ONCE = 12  # With more, BLAS would start threads, which take longer than the work.


class Networks(NamedTuple):
    """Holds an array for each of the two networks, which are named after their modules."""

    presence: Array
    hazards: Array


@jit
def predict(
    weights: tuple[Array, ...],
    places: Array,
    is_named: Array,
    visits: Array,
    route: Array,
    now_ms: int,
    ahead_min: Array,
    wanted: int,
) -> tuple[int, Array, Array, Array, Array]:
    """Make an outlook with the averaged weights. Chances are in units of 1 / `CERTAIN`.

    `wanted` is the row of a place that has to be listed, or -1.

    Returns:
        A tuple of five values.

        1. The user's state now.
        2. The rows of the listed places.
        3. For each time in `ahead_min`, the chance of each option of `presence`.
        4. For each listed place, then `EXPLORING` and `LEAVING`, the chance that the event has
           happened by each of `EDGES_MIN`.
        5. For each of those events, its `QUANTILES` in seconds from now, or -1 if that is too far.
    """
    networks, now = Networks(*weights), situate(places, is_named, visits, route, now_ms)
    rows = likeliest(now)
    if wanted >= 0 and presence.option_of(wanted, rows) >= len(rows):
        rows = np.full(1, wanted)
    events = _events(rows)
    options = hazards.options(now, visits, events, i64(SPANS))
    scores = score(networks.hazards[AVERAGE], options.view(np.float32)).scores
    happened = np.zeros((len(events), SPANS + 1), np.uint16)
    for e in range(len(events)):
        pending = 1.0
        for span in range(SPANS):
            pending *= 1 - sigmoid(scores[e * SPANS + span])
            if events[e] == LEAVING and EDGES_MIN[span + 1] >= now.timeline.spans[-1].left:
                pending = 0.0  # A check-in has run out by then.
            happened[e, span + 1] = round(CERTAIN * (1 - pending))

    n = len(rows) + 2
    chances = np.zeros((len(ahead_min), n), np.int64)
    for first in range(0, len(ahead_min), _TIMES_AT_ONCE):
        times = ahead_min[first : first + _TIMES_AT_ONCE]
        states = presence.options(now, rows, times)
        scores = score(networks.presence[AVERAGE], states.view(np.float32)).scores
        for t, ahead in enumerate(times):
            p = softmax(scores[t * n : t * n + n])
            _reconcile(p, now.timeline.state, rows, happened, ahead, chances[first + t])
    return now.timeline.state, rows, chances, happened, _quantiles_s(happened)


@jit_inner
def _events(rows: Array) -> Array:
    events = np.zeros(len(rows) + 2, np.int64)
    for i in range(len(rows)):
        events[i] = rows[i]
    events[EXPLORING], events[LEAVING] = EXPLORING, LEAVING
    return events


@jit_inline
def chance_by(happened: Array, minute: int) -> int:
    """Return the chance that an event has happened by a time, from its chances at `EDGES_MIN`.

    With a row of chances for each edge, this returns a row too.
    """
    span = 0
    while span < SPANS - 1 and EDGES_MIN[span + 1] < minute:
        span += 1
    start, end = EDGES_MIN[span], EDGES_MIN[span + 1]
    between = happened[span] * (end - minute) + happened[span + 1] * (minute - start)
    return between // (end - start)  # type: ignore[no-any-return]


@jit_inner
def _reconcile(
    p: Array, state: int, rows: Array, happened: Array, ahead: float, chances: Array
) -> None:
    """Fill in one time's chances, so that they sum to one and agree with those of the events.

    The user is at another place only if they have arrived there. They are at this one if they have
    not left, and otherwise only if they have come back.
    """
    minute = min(int(ahead), EDGES_MIN[-1])
    current, scale, most = presence.option_of(state, rows), 1.0, CERTAIN
    if state >= 0 and current < len(rows):
        has_left = chance_by(happened[LEAVING], minute)
        scale = min(has_left / CERTAIN / max(1.0 - p[current], 1e-6), 1.0)
        most = CERTAIN - has_left + chance_by(happened[current], minute)
    rest, held_back = CERTAIN, 0
    for i in range(len(p)):
        if i != current:
            chance = int(CERTAIN * p[i] * scale)
            chances[i] = min(chance, chance_by(happened[i], minute)) if i < len(rows) else chance
            rest, held_back = rest - chance, held_back + chance - chances[i]
    chances[current] = min(max(rest, 0), most)
    chances[presence.ANYWHERE_ELSE] += max(rest - most, 0)
    chances[presence.ON_A_TRIP] += held_back  # Whoever has not arrived yet is on the way.
    chances[argmax(chances)] += min(rest, 0)


@jit_inner
def _quantiles_s(happened: Array) -> Array:
    times_s = np.zeros((len(happened), len(QUANTILES)), np.int32)
    for e in range(len(happened)):
        span = 0
        for i, quantile in enumerate(QUANTILES):
            while span < SPANS and happened[e, span + 1] < quantile * CERTAIN:
                span += 1
            times_s[e, i] = -1
            if span < SPANS:
                before, after = float(happened[e, span]), float(happened[e, span + 1])
                into = (quantile * CERTAIN - before) / (after - before)
                times_s[e, i] = 60 * (EDGES_MIN[span] * (1 - into) + EDGES_MIN[span + 1] * into)
    return times_s


@jit
def learn(
    weights: tuple[Array, ...],
    whitening: Networks,
    places: Array,
    is_named: Array,
    visits: Array,
    route: Array,
    asked_ms: int,
    spans: tuple[int, int],
    ahead_min: Array,
) -> None:
    """Train the weights in place, by making the outlook of a past moment and correcting it.

    It learns the spans from the first of `spans` up to the second, and the times in `ahead_min`.
    The tables must hold all that happened until those spans ended.
    """
    known, known_route = as_known_at(visits, route, asked_ms)
    if not len(known) or known[-1].place < 0:
        return
    networks, now = Networks(*weights), situate(places, is_named, known, known_route, asked_ms)
    rows, (first, end) = likeliest(now), spans
    end_min = EDGES_MIN[end]
    n_begun = len(known)
    while n_begun < len(visits) and visits[n_begun].since_ms < asked_ms + end_min * MINUTE_MS:
        n_begun += 1
    later = timeline_at(visits[:n_begun], route, asked_ms + end_min * MINUTE_MS)

    n = len(rows) + 2
    scored = score(
        networks.presence[LATEST], presence.options(now, rows, ahead_min).view(np.float32)
    )
    errors = np.zeros(len(scored.scores), np.float32)
    for t, ahead in enumerate(ahead_min):
        p = softmax(scored.scores[t * n : t * n + n])
        truth = presence.option_of(state_at(later, ahead - end_min), rows)
        for i in range(n):
            errors[t * n + i] = _PRESENCE_ERROR * (p[i] - (i == truth))
    train_step(networks.presence, whitening.presence, scored, errors)

    events = _events(rows)
    options = hazards.options(now, known, events, end)
    scored = score(networks.hazards[LATEST], options.view(np.float32))
    errors = np.zeros(len(scored.scores), np.float32)
    for e, event in enumerate(events[: len(events) - (now.timeline.state < 0)]):
        delay_min = np.inf
        if event == LEAVING:
            delay_min = later.spans[len(known) - 1].left + end_min
        for i in range(n_begun - 1, len(known) - 1, -1):
            if hazards.is_arrival(event, visits[i]):
                delay_min = (visits[i].since_ms - asked_ms) / MINUTE_MS
        truth = hazards.span_of(delay_min)
        for span in range(first, min(truth + 1, end)):
            at = e * end + span
            errors[at] = _HAZARD_ERROR * (sigmoid(scored.scores[at]) - (span == truth))
    train_step(networks.hazards, whitening.hazards, scored, errors)
