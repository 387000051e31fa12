"""When will this visit end? Spans of time are the options, counted from when it became certain."""

import numpy as np

from roamcast.models.adaptive.network import feature_dtype
from roamcast.models.adaptive.situation import QUICKLY, STEADILY, Situation, share
from roamcast.models.jit import f32, jit_fastmath, jit_inline
from roamcast.models.tables import Array, Row
from roamcast.models.units import DAY_MIN, MINUTE_MS, SECOND_MS

QUANTILES = (0.1, 0.5, 0.9)
_HOURS = "1 1.5 2 3 4 5.5 7 8.5 10 12 14 17 21 26 36 52 80 130 220 400 900 2400"
EDGES_MIN = np.array([0, 1, 5, 12, 22, 38, *(int(60 * float(h)) for h in _HOURS.split())])
EVEN_SPREAD = 3.0  # how many stays of the user's own it takes to outweigh an even spread in a span
SPANS = len(EDGES_MIN) - 1
_SPAN_OF_MINUTE = (EDGES_MIN.searchsorted(np.arange(EDGES_MIN[-2] + 1), "right") - 1).astype("u1")
_SLOT_MIN = 30
_SLOTS = DAY_MIN // _SLOT_MIN
SPAN_FEATURES = feature_dtype("""
    slowly steadily quickly place part place_part category alike known_alike
    longer steadily_longer place_longer clock place_clock
    start width first unknown place_known experience explored idle stays
""")


@jit_inline
def span_of(remaining_ms: int) -> int:
    return int(_SPAN_OF_MINUTE[min(max(remaining_ms, 0) // MINUTE_MS, len(_SPAN_OF_MINUTE) - 1)])


@jit_inline
def remaining_ms(visit: Row, next_ms: int) -> int:
    """From when a visit became certain to its departure, or for want of one to the next visit."""
    stay_ms = visit.stay_s * SECOND_MS if visit.stay_s >= 0 else next_ms - visit.since_ms
    return int(stay_ms - visit.unknown_s * SECOND_MS)


@jit_fastmath
def options(visits: Array, now: Situation) -> Array:
    """A SPAN for each, in a situation on arrival."""
    n, last, past = len(visits), visits[-1], now.past
    spans = np.zeros(SPANS + 1, SPAN_FEATURES)
    totals = spans[SPANS]
    clocks = np.zeros((2, _SLOTS), np.float32)  # when visits ended: any, and those here
    for i in range(n - 1):
        visit, like = visits[i], past[i + 1]
        left_ms = remaining_ms(visit, visits[i + 1].since_ms)
        unknown = (
            min(visit.unknown_s, last.unknown_s) + 60,
            max(visit.unknown_s, last.unknown_s) + 60,
        )
        for option in (spans[span_of(left_ms)], totals):
            option.slowly += like.weight
            option.steadily += STEADILY[n - 2 - i]
            option.quickly += QUICKLY[n - 2 - i]
            option.place += like.here
            option.part += like.part
            option.place_part += like.here * like.part
            option.category += like.category
            option.alike += like.weight * f32(visit.explored == last.explored)
            option.known_alike += like.weight * f32(unknown[0] / unknown[1]) ** 2
        totals.stays += like.weight * f32(visit.stay_s >= 0)
        minute = past[i].minute + visit.unknown_s // 60 + max(left_ms, 0) // MINUTE_MS
        slot = minute // _SLOT_MIN % _SLOTS
        clocks[0, slot] += like.weight
        clocks[1, slot] += like.here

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
        for slot in range(first, first + slots):
            option.clock += clocks[0, slot % _SLOTS]
            option.place_clock += clocks[1, slot % _SLOTS]
        option.clock = 4 * (_SLOTS * option.clock / slots + 4) / (totals.slowly + 4)
        option.place_clock = 4 * (_SLOTS * option.place_clock / slots + 1) / (totals.place + 1)
        option.start, option.width, option.first = start / 30, width / 30, 15 * (i == 0)
        option.unknown, option.idle = last.unknown_s / 600, now.idle_h
        option.place_known, option.experience = totals.place, totals.slowly / 8
        option.explored, option.stays = 7 * last.explored, share(totals.stays, totals.slowly) / 8
    return spans[:SPANS]


@jit_fastmath
def quantiles_ms(p: Array, visits: Array, now: Situation) -> tuple[int, int, int]:
    """Of the remaining time, given the probability of each span."""
    found = np.zeros(len(QUANTILES), np.int64)
    span, below = 0, 0.0
    for i, quantile in enumerate(QUANTILES):
        while span < SPANS - 1 and below + p[span] < quantile:
            below += p[span]
            span += 1
        if span:
            found[i] = _within_s(span, (quantile - below) / p[span], visits, now) * SECOND_MS
    return found[0], found[1], found[2]


@jit_fastmath
def _within_s(span: int, quantile: float, visits: Array, now: Situation) -> int:
    """A span is too coarse for a timetable, so within it go by the user's earlier stays here."""
    stays = np.empty((len(visits), 2))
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
