"""The options of the hazards network: spans of time in which some event may next happen.

The events are an arrival at each of some places, an arrival at a new place, and the stay's end.
An option's probability is that of its event in its span, given that it has not happened before. An
analogue votes for the span in which the event next followed it. `situation.py` explains the words
that the definitions of the features use.
"""

import numpy as np

from roamcast.models.adaptive.network import feature_dtype
from roamcast.models.adaptive.situation import SAME_HOUR, SAME_PART, share
from roamcast.models.jit import jit_inline, jit_inner
from roamcast.models.outlook.situation import (
    ALIKE,
    DAYS_AHEAD,
    N_VOTES,
    PLACE_FEATURES,
    ROUTINE,
    STATE_FEATURES,
    VOTES,
    Situation,
    set_place_features,
    set_state_features,
)
from roamcast.models.outlook.timeline import DAYS, UNSEEN, state_at
from roamcast.models.tables import Array, Row
from roamcast.models.units import DAY_MIN

# An event is the row of the place that is arrived at, or one of these.
EXPLORING, LEAVING = -2, -1
# The boundaries of the spans. The first also holds an arrival that has yet to be announced.
EDGES_MIN = np.array(
    [
        0,
        5,
        10,
        15,
        22,
        30,
        45,
        60,
        90,
        *range(120, 960, 60),
        *range(960, 1561, 120),
        1920,
        2400,
        2880,
    ]
)
SPANS = len(EDGES_MIN) - 1
_SPAN_AT = EDGES_MIN.searchsorted(np.arange(EDGES_MIN[-1] + 1), "right") - 1  # By whole minutes.
_MIDDLES_MIN = (EDGES_MIN[:-1] + EDGES_MIN[1:]) // 2
_WAITS = N_VOTES  # The column of the votes that follow the analogues' own.
HAZARD_FEATURES = feature_dtype(
    **VOTES,
    waits="Votes of the earlier waits for the event, from as long after it last became possible.",
    routine_known="The sum of the weights behind `routine`.",
    similar_known="The sum of the weights behind `similar`.",
    waits_known="The sum of the weights behind `waits`.",
    routine_before="Per cent of the routine's votes that went to earlier spans.",
    similar_before="Per cent of the similar analogues' votes that went to earlier spans.",
    hour="How often a day the event happens at about this hour, times 100.",
    part="How often a day the event happens in this part of the day, times 50.",
    daily="How often a day the event happens, times 16.",
    exploring="255 for an arrival at a new place.",
    leaving="255 for the end of the stay.",
    start="When the span begins, in units of 5 minutes.",
    width="The length of the span, in units of 5 minutes.",
    first="15 for the first span.",
    reach="The speed that the way from here would take, in units of 0.5 m a second.",
    night="15 at 03:00, falling off on a bell curve 150 minutes wide.",
    **PLACE_FEATURES,
    **STATE_FEATURES,
)


@jit_inline
def span_of(delay_min: float) -> int:
    """Return the span that holds a time from now, or `SPANS` if it is beyond them all."""
    return int(_SPAN_AT[int(min(max(delay_min, 0), EDGES_MIN[-1]))])


@jit_inline
def is_arrival(event: int, visit: Row) -> bool:
    """Tell whether the beginning of a visit is an instance of an event."""
    return bool(visit.explored if event == EXPLORING else event >= 0 and visit.place == event)


@jit_inner
def options(now: Situation, visits: Array, events: Array, n_spans: int) -> Array:
    """Return `HAZARD_FEATURES` for the first `n_spans` spans of each event in turn."""
    described = np.zeros(len(events) * n_spans, HAZARD_FEATURES)
    numbers = described.view(np.float32)  # The votes are the features after `constant`.
    width = len(numbers) // len(described)
    for e, event in enumerate(events):
        times, waits = _instances(now, visits, event)
        hits, open_in = _votes(now, event, times, waits)
        hour, part, daily = _rates(now, times, n_spans)
        routine_before = similar_before = 0.0
        for span in range(n_spans):
            option, first = described[e * n_spans + span], (e * n_spans + span) * width + 1
            for j in range(N_VOTES + 1):
                numbers[first + j] = share(hits[span, j], open_in[span, j])
            option.routine_known, option.similar_known = (
                open_in[span, ROUTINE],
                open_in[span, ALIKE],
            )
            option.waits_known = open_in[span, _WAITS]
            option.routine_before = share(routine_before, open_in[0, ROUTINE])
            option.similar_before = share(similar_before, open_in[0, ALIKE])
            routine_before += hits[span, ROUTINE]
            similar_before += hits[span, ALIKE]
            option.hour, option.part, option.daily = 100 * hour[span], 50 * part[span], 16 * daily
            option.exploring, option.leaving = 255 * (event == EXPLORING), 255 * (event == LEAVING)
            start, end = EDGES_MIN[span], EDGES_MIN[span + 1]
            option.start, option.width, option.first = (
                start / 5,
                (end - start) / 5,
                15 * (span == 0),
            )
            minute = (now.minute + _MIDDLES_MIN[span]) % DAY_MIN
            option.night = 15 * SAME_PART[abs(minute - 3 * 60)]
            set_state_features(option, now)
            if event != EXPLORING:
                set_place_features(option, now.places[event if event >= 0 else visits[-1].place])
                option.reach = 200 * option.distance / (60 * (end + now.halted_min))
    return described


@jit_inner
def _instances(now: Situation, visits: Array, event: int) -> tuple[Array, Array]:
    """Return the times of an event on the timeline, and the wait before each.

    A wait begins when the event becomes possible, such as on leaving the place. The waits have one
    more entry, for that under way.
    """
    times, waits = np.zeros(len(visits)), np.zeros(len(visits) + 1)
    spans, n, possible = now.timeline.spans, 0, -np.inf
    for i in range(len(visits)):
        time = np.inf
        if event == LEAVING and visits[i].place == visits[-1].place:
            time, possible = spans[i].left, spans[i].since
        elif is_arrival(event, visits[i]):
            time = spans[i].since
        if -DAYS * DAY_MIN < time <= 0:
            times[n], waits[n] = time, time - possible
            n += 1
        if event != LEAVING and time <= 0:
            possible = min(spans[i].left, 0.0)
    waits[n] = -possible
    return times[:n], waits[: n + 1]


@jit_inner
def _votes(now: Situation, event: int, times: Array, waits: Array) -> tuple[Array, Array]:
    """Return each span's votes, and the weights of all that had not voted for an earlier one."""
    hits = np.zeros((SPANS + 1, N_VOTES + 1), np.float32)
    open_in = np.zeros((SPANS + 1, N_VOTES + 1), np.float32)
    for i in range(len(now.analogues)):
        then, state = now.analogues[i, 0], state_at(now.timeline, now.analogues[i, 0])
        if state == UNSEEN or (event == LEAVING and state != now.timeline.state):
            continue
        low, high = 0, len(times)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if times[middle] > now.analogues[i, 1] else (middle + 1, high)
        # If the event has not followed, the analogue speaks only for the spans that have passed.
        span = span_of(times[low] - then) if low < len(times) else span_of(-then) - 1
        if span >= 0:
            day = min((now.minute + EDGES_MIN[span]) // DAY_MIN, DAYS_AHEAD - 1)
            for j in range(N_VOTES):
                open_in[span, j] += now.weights[day, i, j]
                hits[span, j] += now.weights[day, i, j] * (low < len(times))
    for i in range(len(times)):
        if waits[-1] < waits[i] < np.inf:
            span, weight = span_of(waits[i] - waits[-1]), 2 ** (times[i] / (28 * DAY_MIN))
            hits[span, _WAITS] += weight
            open_in[span, _WAITS] += weight
    for span in range(SPANS - 1, -1, -1):
        for j in range(N_VOTES + 1):
            open_in[span, j] += open_in[span + 1, j]
    return hits, open_in


@jit_inner
def _rates(now: Situation, times: Array, n_spans: int) -> tuple[Array, Array, float]:
    """Return an event's daily rate around each span's hour and part of the day, and at any time."""
    hour, part, daily = np.zeros(n_spans, np.float32), np.zeros(n_spans, np.float32), 0.0
    days = 20 * (1 - 0.5 ** (now.seen_days / 14)) + 0.5  # This sums the weights of the days.
    for time in times:
        weight, minute = 2 ** (time / (14 * DAY_MIN)) / days, int(time) % DAY_MIN
        daily += weight
        for span in range(n_spans):
            apart_min = abs(_MIDDLES_MIN[span] % DAY_MIN - minute)
            hour[span] += weight * SAME_HOUR[apart_min]
            part[span] += weight * SAME_PART[apart_min]
    return hour, part, daily
