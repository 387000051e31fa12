"""A family of six ids, their four guests, twenty strangers and a café, as check-ins or as fixes."""

from itertools import pairwise

import numpy as np

from tests.support.helpers import event, metres

HOUSE, CAFE, STATION, HOTEL = "the Smiths", "cafe", "station", "hotel"
SPOTS = {HOUSE: (3000, 0), CAFE: (-600, 700), STATION: (0, 0), HOTEL: (0, -9000)}
FAMILY = [f"family-{i}" for i in range(6)]
GUESTS = [f"guest-{i}" for i in range(4)]
STRANGERS = [f"stranger-{i}" for i in range(20)]
EVERYONE = FAMILY + GUESTS + STRANGERS
for n, name in enumerate(EVERYONE):
    SPOTS[f"home of {name}"] = -3000 - n % 6 * 900, n // 6 * 900
    SPOTS[f"work of {name}"] = -3000 - n % 6 * 900, -2000 - n // 6 * 900

# Each kind of family, as the local hour and place of each visit in a day. None stands for work.
ROUTINES = {
    "commuters": lambda day: [(8, STATION), (9, None), (17, STATION), (18, HOUSE)],
    "night shift": lambda day: [(6, STATION), (7, HOUSE), (21, STATION), (22, None)],
    "back from a holiday": lambda day: (
        [(9, STATION), (12, None), (19, HOTEL)]
        if day < 5
        else [(9, STATION), (13, HOUSE), (15, STATION), (16, None), (19, HOUSE)]
    ),
    "home at weekends": lambda day: (
        [(8, STATION), (9, None), (18, HOUSE if day % 7 > 4 else HOTEL)]
    ),
    "night shift after a holiday": lambda day: [
        (7, HOTEL if day < 7 else HOUSE),
        (21, STATION),
        (22, None),
    ],
    "just moved in": lambda day: [(11, STATION), (12, None), (18, HOTEL if day < 8 else HOUSE)],
    "home before dawn": lambda day: [(4.5, HOTEL if day < 7 else HOUSE), (13, STATION), (14, None)],
    "out every evening": lambda day: [(9, None), (13, None), (18, HOUSE), (20, HOTEL)],
    "moved away": lambda day: [(8, STATION), (9, None), (18, HOUSE if day < 2 else HOTEL)],
}


def day_of(user, day, routine):
    n = EVERYONE.index(user)
    if user in FAMILY:
        return [(hour, place or f"work of {user}") for hour, place in ROUTINES[routine](day)]
    outing = HOUSE if user in GUESTS and day % 3 == 1 else CAFE if n % 3 and day % 4 == 0 else None
    visits = [(8, STATION), (9, f"work of {user}"), (17, STATION)]
    return [*visits, *([(18, outing)] if outing else []), (21, f"home of {user}")]


def neighbourhood(kind, routine="commuters", days=12, noise_m=0.0):
    """`kind` is "check-ins" or "fixes". Each user has each place `noise_m` or so from the truth."""
    rng, events = np.random.default_rng(0), []
    for n, user in enumerate(EVERYONE):
        spots = {place: rng.normal(spot, noise_m) for place, spot in SPOTS.items()}
        visits = [
            (1440 * day + 60 * (hour - 8) + n / 10, place)  # Minute 0 is 08:00 in Lyon.
            for day in range(days)
            for hour, place in day_of(user, day, routine)
        ]
        for (start, place), (end, _) in pairwise(visits):
            if kind == "check-ins":
                events.append(event(start, *spots[place], user=user, place=place))
            else:
                minutes = np.arange(start, end - 14, 15)
                events += [event(m, *rng.normal(spots[place], 8), user=user) for m in minutes]
    return sorted(events, key=lambda each: each["time"])


def is_near(shown, place, radius_m):
    return metres({"lat": shown.lat, "lon": shown.lon}, event(0, *SPOTS[place])) < radius_m


def suggested(forecasts, place):
    return [p for f in forecasts for p in f.places if p.new and is_near(p, place, 300)]


def assert_hidden(forecasts):
    assert forecasts and not suggested(forecasts, HOUSE)
    assert not [f for f in forecasts if f.zone and is_near(f.zone, HOUSE, 1500)]
