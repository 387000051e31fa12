"""Amichi et al. (2021), transcribed plainly: each function reads a whole trace from its start.

Where the paper is silent, these follow docs/models.md. Statistics are exact fractions.
"""

from collections import Counter
from fractions import Fraction
from itertools import groupby, pairwise


def labels(places):
    return ["return" if place in places[:i] else "explore" for i, place in enumerate(places)]


def _within_a_deviation(value, table):
    mean = Fraction(sum(table), len(table))
    return (value - mean) ** 2 <= sum((x - mean) ** 2 for x in table) / len(table)


def stmp(places):
    *finished, (last, current) = [(kind, len(list(run))) for kind, run in groupby(labels(places))]
    table = [length for kind, length in finished if kind == last]
    if not table or _within_a_deviation(current, table):
        return last
    return "return" if last == "explore" else "explore"


def ieip(places, times, next_time):
    explored = [time for time, kind in zip(times, labels(places), strict=True) if kind == "explore"]
    table = [later - earlier for earlier, later in pairwise(explored)]
    return "explore" if table and _within_a_deviation(next_time - explored[-1], table) else "return"


def _ranked(items):
    """By count, and then the most recent first."""
    return Counter(reversed(items)).most_common()


def successors(states):
    return _ranked([to for state, to in pairwise(states) if state == states[-1]])


def markov(places):
    likely = [place for place, _ in successors(places)]
    others = [place for place, _ in _ranked(places) if place not in (*likely, places[-1])]
    return (likely + others)[:10]


def personal_zone(zones):
    return next((zone for zone, _ in successors(zones)), zones[-1])


def joint_zone(traces, user, zone_of, hides_homes):
    """`traces` holds every user's places up to now. They are too short to make any public."""
    own = [zone_of(place) for place in traces[user]]
    row = Counter(
        zone_of(to)
        for places in traces.values()
        for (origin, to), kind in zip(pairwise(places), labels(places)[1:], strict=True)
        if origin == traces[user][-1] and kind == "explore"
    )
    for zone in sorted(row, key=lambda zone: (-row[zone], zone)):
        if zone in own or not hides_homes:
            return zone
    return personal_zone(own)


def exploration_ratio(places):
    return labels(places).count("explore") / len(places)
