"""The options of the leave network: spans of time in which the current visit may end.

A visit's remaining time is counted from when the visit became certain, which for a stay is later
than when it began. A past visit "ended in the span" if its remaining time fell in it.
`situation.py` explains the other words that the definitions of the features use.
"""

import numpy as np

from roamcast.models.adaptive.network import feature_dtype
from roamcast.models.adaptive.situation import QUICKLY, STEADILY, Situation, share
from roamcast.models.jit import f32, i64, jit_inline, jit_inner
from roamcast.models.tables import Array, Row
from roamcast.models.units import DAY_MIN, MINUTE_MS, SECOND_MS

QUANTILES = (0.1, 0.5, 0.9)
_HOURS = "1 1.5 2 3 4 5.5 7 8.5 10 12 14 17 21 26 36 52 80 130 220 400 900 2400"
# The boundaries of the spans, which reach up to 100 days.
EDGES_MIN = np.array([0, 1, 5, 12, 22, 38, *(int(60 * float(h)) for h in _HOURS.split())])
# Within a span, an even spread of times weighs as much as this many of the user's own stays.
EVEN_SPREAD = 3.0
SPANS = len(EDGES_MIN) - 1
_SLOT_MIN = 30  # The times of day at which visits end are counted in slots of this length.
_SLOTS = DAY_MIN // _SLOT_MIN
SPAN_FEATURES = feature_dtype(
    slowly="Per cent of the user's past visits that ended in the span.",
    steadily="The same percentage as `slowly`, with a half-life of 25 visits.",
    quickly="The same percentage as `slowly`, with a half-life of 5 visits.",
    place="Per cent of the visits here that ended in the span.",
    part="Per cent of the visits begun in this part of this kind of day that ended in the span.",
    place_part="The same percentage, with each visit counting its `here` times its `part` weight.",
    category="Per cent of the visits in the current category that ended in the span.",
    alike="Per cent of the visits of this kind (exploration or return) that ended in the span.",
    known_alike="Per cent of the visits that became certain about as fast that ended in the span.",
    longer="Per cent of the user's past visits that ended in the span or later.",
    steadily_longer="The same percentage as `longer`, with a half-life of 25 visits.",
    place_longer="Per cent of the visits here that ended in the span or later.",
    clock="How often visits ended at the times of day that the span covers. 4 is average.",
    place_clock="The same as `clock`, for the visits here.",
    start="Start of the span, in units of 30 minutes.",
    width="Length of the span, in units of 30 minutes.",
    first="15 for the first span, which is the first minute.",
    unknown="Time that the current visit took to become certain, in units of 10 minutes.",
    place_known="The user's past visits here, as a weighted count.",
    experience="The user's past visits to any place, divided by 8.",
    explored="7 if the current visit is an exploration.",
    idle="Hours between the user's last two arrivals.",
    stays="Per cent of the user's past visits whose departure was seen, divided by 8.",
)


@jit_inline
def span_of(remaining_ms: int) -> int:
    """Return the index of the span that holds a remaining time, or else of the nearest span."""
    span = 0
    for i in range(1, SPANS):
        span += remaining_ms >= EDGES_MIN[i] * MINUTE_MS
    return span


@jit_inline
def remaining_ms(visit: Row, next_ms: int) -> int:
    """Return the time from when a visit became certain until it ended.

    If no departure was seen, the visit is taken to end at `next_ms`, when the next one began.
    """
    stay_ms = visit.stay_s * SECOND_MS if visit.stay_s >= 0 else next_ms - visit.since_ms
    return int(stay_ms - visit.unknown_s * SECOND_MS)


@jit_inner
def options(visits: Array, now: Situation) -> Array:
    """Return `SPAN_FEATURES` for each span. The moment of `now` must be `AT_ARRIVAL`."""
    n, last, past = len(visits), visits[-1], now.past
    spans = np.zeros(SPANS + 1, SPAN_FEATURES)
    totals = spans[SPANS]
    # These count the visits that ended before each slot of the day: all visits, and those here.
    clocks = np.zeros((2, _SLOTS + 1))
    for i in range(n - 1):
        visit, like = visits[i], past[i + 1]
        left_ms = remaining_ms(visit, visits[i + 1].since_ms)
        unknown = (
            min(visit.unknown_s, last.unknown_s) + 60,
            max(visit.unknown_s, last.unknown_s) + 60,
        )
        option, known_alike = spans[span_of(left_ms)], f32(unknown[0]) / f32(unknown[1])
        option.slowly += like.weight
        option.steadily += STEADILY[n - 2 - i]
        option.quickly += QUICKLY[n - 2 - i]
        option.place += like.here
        option.part += like.part
        option.place_part += like.here * like.part
        option.category += like.category
        option.alike += like.weight * f32(visit.explored == last.explored)
        option.known_alike += like.weight * known_alike * known_alike
        totals.stays += like.weight * f32(visit.stay_s >= 0)
        minute = past[i].minute + visit.unknown_s // 60 + max(left_ms, 0) // MINUTE_MS
        slot = minute // _SLOT_MIN % _SLOTS
        clocks[0, slot + 1] += like.weight
        clocks[1, slot + 1] += like.here
    sums = spans.view(np.float32).reshape(SPANS + 1, -1)
    for i in range(SPANS):
        for j in range(sums.shape[1]):
            sums[SPANS, j] += sums[i, j]
    for slot in range(1, _SLOTS + 1):
        clocks[0, slot] += clocks[0, slot - 1]
        clocks[1, slot] += clocks[1, slot - 1]

    minute = now.minute + last.unknown_s // 60
    longer, steadily_longer, place_longer = totals.slowly, totals.steadily, totals.place
    for i in range(SPANS):
        option, start, width = spans[i], EDGES_MIN[i], EDGES_MIN[i + 1] - EDGES_MIN[i]
        option.longer = share(max(longer, 0), totals.slowly)
        option.steadily_longer = share(max(steadily_longer, 0), totals.steadily)
        option.place_longer = share(max(place_longer, 0), totals.place)
        longer -= option.slowly
        steadily_longer -= option.steadily
        place_longer -= option.place
        option.slowly = share(option.slowly, totals.slowly)
        option.steadily = share(option.steadily, totals.steadily)
        option.quickly = share(option.quickly, totals.quickly)
        option.place = share(option.place, totals.place)
        option.part = share(option.part, totals.part)
        option.place_part = share(option.place_part, totals.place_part)
        option.category = share(option.category, totals.category)
        option.alike = share(option.alike, totals.alike)
        option.known_alike = share(option.known_alike, totals.known_alike)
        first = (minute + start) // _SLOT_MIN
        slots = min((minute + start + width) // _SLOT_MIN - first + 1, _SLOTS)
        option.clock = 4 * (_daily_rate(clocks[0], first, slots) + 4) / (totals.slowly + 4)
        option.place_clock = 4 * (_daily_rate(clocks[1], first, slots) + 1) / (totals.place + 1)
        option.start, option.width, option.first = start / 30, width / 30, 15 * (i == 0)
        option.unknown, option.idle = last.unknown_s / 600, now.idle_h
        option.place_known, option.experience = totals.place, totals.slowly / 8
        option.explored, option.stays = 7 * last.explored, share(totals.stays, totals.slowly) / 8
    return spans[:SPANS]


@jit_inline
def _daily_rate(clock: Array, first: int, slots: int) -> float:
    """Return how many visits would end in a day, at the rate of some slots from `first` on."""
    start = first % _SLOTS
    days, end = divmod(start + slots, _SLOTS)
    return float(_SLOTS * (days * clock[_SLOTS] + clock[end] - clock[start]) / slots)


@jit_inner
def quantiles_ms(p: Array, visits: Array, now: Situation) -> tuple[int, int, int]:
    """Return the `QUANTILES` of the remaining time, given the probability `p` of each span.

    A quantile that falls in the first span is returned as 0.
    """
    found = np.zeros(len(QUANTILES), np.int64)
    span, below = i64(0), 0.0
    for i, quantile in enumerate(QUANTILES):
        while span < SPANS - 1 and below + p[span] < quantile:
            below += p[span]
            span += 1
        if span:
            found[i] = _within_s(span, (quantile - below) / p[span], visits, now) * SECOND_MS
    return found[0], found[1], found[2]


@jit_inner
def _within_s(span: int, quantile: float, visits: Array, now: Situation) -> int:
    """Return the remaining time, in seconds, at a quantile within one span.

    A span is too coarse for someone who keeps to a timetable. So the times within it are taken to
    follow the user's earlier stays here, mixed with an even spread.
    """
    stays = np.zeros((len(visits), 2))
    n, total = 0, EVEN_SPREAD
    for i in range(len(visits) - 1):
        weight = now.past[i + 1].here
        if weight:
            left_ms = remaining_ms(visits[i], visits[i + 1].since_ms)
            if span_of(left_ms) == span:
                stays[n, 0], stays[n, 1] = left_ms // SECOND_MS, weight
                n, total = n + 1, total + weight
    start_s, end_s = 60 * EDGES_MIN[span], 60 * EDGES_MIN[span + 1]
    low_s, high_s = start_s, end_s
    while low_s < high_s:
        middle_s = (low_s + high_s) // 2
        reached = EVEN_SPREAD * (middle_s - start_s) / (end_s - start_s)
        for i in range(n):
            reached += stays[i, 1] * (stays[i, 0] <= middle_s)
        low_s, high_s = (low_s, middle_s) if reached >= quantile * total else (middle_s + 1, high_s)
    return int(low_s)
