"""Streams with a little of everything in them."""

from itertools import pairwise

from hypothesis import strategies as st

from tests.support.helpers import START_S, event, stay

_EPISODES = st.tuples(
    st.sampled_from("abcd"),
    st.sampled_from(
        ["stay"] * 4 + ["check-in"] * 4 + ["known", "passing", "late", "leap", "spike"]
    ),
    st.integers(0, 7),
    st.sampled_from([0, 1, 5, 40, 600]),
)


def _stream(episodes):
    events, minute = [], 0
    for user, kind, spot, gap in episodes:
        minute += gap
        where = {"east_m": spot % 4 * 900, "north_m": spot // 4 * 1500, "user": user}
        if kind == "stay":
            events += stay(minute, minute + 16, every=3, **where)
            minute += 16
        elif kind == "check-in":
            events.append(event(minute, place=f"p{spot}", category=f"c{spot % 3}", **where))
        elif kind == "known":
            events.append(event(minute, until=START_S + 60 * (minute + 30), **where))
        elif kind == "spike":
            events.append(event(minute, 2e6, user=user))
        else:
            events.append(
                event(minute + {"passing": 0, "late": -90, "leap": 99_000}[kind], **where)
            )
    return events


STREAMS = st.lists(_EPISODES, min_size=20, max_size=80).map(_stream)


def cut(events, data):
    cuts = data.draw(st.sets(st.integers(1, len(events) - 1), min_size=1, max_size=12))
    return [events[start:end] for start, end in pairwise([0, *sorted(cuts), len(events)])]
