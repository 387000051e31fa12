"""This module simulates a city's venues, and each inhabitant's life as a sequence of stays."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from roamcast.models.tables import Array
from roamcast.simulation import roads
from roamcast.simulation.roads import DAY_S, HOUR_S, Spot

DISTRICTS = 12
SHORTEST_STAY_S = 15 * 60

# Each category has its fraction of the venues, and the usual length of a stay in hours.
CATEGORIES = {
    "office": (0.16, 4.0),
    "restaurant": (0.24, 1.1),
    "cafe": (0.14, 0.5),
    "shop": (0.18, 0.6),
    "grocery": (0.07, 0.5),
    "gym": (0.04, 1.2),
    "bar": (0.09, 2.0),
    "park": (0.04, 1.4),
    "cinema": (0.02, 2.2),
    "museum": (0.02, 1.8),
}
EVENINGS = ("gym", "grocery", "bar", "restaurant", "cinema", "shop")
DAYS_OFF = ("park", "shop", "cafe", "museum", "restaurant", "grocery")


class Stay(NamedTuple):
    """The time that a person spends at one spot, in seconds from local midnight on the first day.

    The first day is a Monday.
    """

    spot: Spot
    since_s: float
    until_s: float


class City:
    """A set of venues that cluster in districts. A few of them attract most of the visits."""

    def __init__(self, rng: np.random.Generator, venues: int) -> None:
        self._districts = rng.normal(0, 3000, (DISTRICTS, 2))
        self.venues: dict[str, list[Spot]] = {}
        self._positions: dict[str, Array] = {}
        self._appeal: dict[str, Array] = {}
        for category, (share, _) in CATEGORIES.items():
            n = math.ceil(share * venues)
            positions = self._positions[category] = self.scatter(rng, n, 700)
            self._appeal[category] = rng.lognormal(0, 1.2, n)
            self.venues[category] = [
                Spot(f"{category}-{i}", category, *xy) for i, xy in enumerate(positions.tolist())
            ]

    def scatter(self, rng: np.random.Generator, n: int, spread_m: float) -> Array:
        """Return `n` random positions (east, north), each about `spread_m` from some district."""
        return self._districts[rng.integers(DISTRICTS, size=n)] + rng.normal(0, spread_m, (n, 2))

    def discover(self, rng: np.random.Generator, category: str, near: Spot, reach_m: float) -> Spot:
        """Draw a venue of a category by a gravity law, which favours appealing and nearby venues.

        A venue's chance falls steeply once it is more than `reach_m` from `near`.
        """
        offsets = self._positions[category] - (near.east_m, near.north_m)
        pull = np.cumsum(self._appeal[category] / (1 + (offsets**2).sum(1) / reach_m**2) ** 1.5)
        return self.venues[category][int(pull.searchsorted(rng.random() * pull[-1]))]


@dataclass
class _Habit:
    """The evening outing that a person tends to make on one day of the week."""

    category: str
    keeps: float  # The probability that the person makes the outing in a given week.


class Person:
    """An inhabitant with a home, usually a job, a weekly routine and a tendency to explore."""

    def __init__(self, name: str, city: City, rng: np.random.Generator) -> None:
        self._city, self._rng = city, rng
        self.home = Spot(f"home-{name}", "home", *city.scatter(rng, 1, 1600)[0].tolist())
        self.work = city.discover(rng, "office", self.home, 5000) if rng.random() < 0.85 else None
        self._appetite = rng.beta(1.3, 2.2)
        self._reach_m = rng.lognormal(math.log(700), 0.5)
        self._speed_m_s = rng.choice([4.5, 7.0, 10.0])  # These stand for bicycle, bus and car.
        self._start_h, self._shift_h = rng.normal(8.2, 0.7), rng.normal(8.5, 0.6)
        self._lunches_out, self._coffees = rng.beta(1.2, 1.5), rng.beta(0.6, 2.0)
        self._habits = [
            _Habit(EVENINGS[rng.integers(len(EVENINGS))], rng.beta(1.0, 1.0)) for _ in range(7)
        ]
        self._favourites: dict[str, list[Spot]] = {category: [] for category in CATEGORIES}
        self._stays: list[Stay] = []
        self._at, self._since_s = self.home, 0.0

    def live(self, days: int) -> list[Stay]:
        """Simulate `days` days from a Monday, and return the stays in order. Call it only once."""
        for day in range(days):
            midnight_s = day * DAY_S
            if self.work and day % 7 < 5 and self._chance(0.93):
                leave_s = self._working_day(self.work, midnight_s)
            else:
                leave_s = self._day_off(midnight_s)
            habit = self._habits[day % 7]
            if self._chance(habit.keeps):
                leave_s = self._outing(habit.category, max(leave_s, midnight_s + 17 * HOUR_S))
            while self._chance(0.4 * self._appetite) and leave_s < midnight_s + 22 * HOUR_S:
                category = self._one_of(EVENINGS)
                leave_s = self._outing(category, max(leave_s, midnight_s + 18 * HOUR_S))
            self._go(self.home, leave_s)
        return [*self._stays, Stay(self._at, self._since_s, max(days * DAY_S, self._since_s + 1))]

    def _working_day(self, work: Spot, midnight_s: float) -> float:
        """Go to work, perhaps with a coffee and a lunch out, and return when the shift ends."""
        leave_s = midnight_s + self._around(self._start_h, 0.25)
        if self._chance(self._coffees):
            leave_s = self._outing("cafe", leave_s)
        end_s = self._go(work, leave_s) + self._around(self._shift_h, 0.5)
        if self._chance(self._lunches_out):
            self._go(work, self._outing("restaurant", midnight_s + self._around(12.3, 0.3)))
        return end_s

    def _day_off(self, midnight_s: float) -> float:
        """Make any daytime outings, go home, and return when the person is ready to leave again."""
        leave_s = midnight_s + self._around(self._start_h + 2.5, 1.2)
        for _ in range(self._rng.poisson(1 + 2 * self._appetite)):
            if leave_s < midnight_s + 18 * HOUR_S:
                leave_s = self._outing(self._one_of(DAYS_OFF), leave_s)
        return self._go(self.home, leave_s) + self._around(2.5, 0.7)

    def _outing(self, category: str, leave_s: float) -> float:
        """Visit a venue of a category, and return the time at which the stay should end.

        The person explores or returns as in Song et al. (2010): the more venues they know, the
        less likely they are to look for a new one.
        """
        past = self._favourites[category]
        if not past or self._chance(self._appetite * len(set(past)) ** -0.2):
            spot = self._city.discover(self._rng, category, self._at, self._reach_m)
        else:
            spot = past[self._rng.integers(len(past))]
        past.append(spot)
        stay_s = CATEGORIES[category][1] * HOUR_S * self._rng.lognormal(0, 0.3)
        return self._go(spot, leave_s) + stay_s

    def _go(self, spot: Spot, leave_s: float) -> float:
        """Travel to a spot, and return the time of arrival."""
        if spot == self._at:
            return leave_s
        leave_s = max(leave_s, self._since_s + SHORTEST_STAY_S)
        self._stays.append(Stay(self._at, self._since_s, leave_s))
        way_s = roads.duration_s(self._at, spot, leave_s, float(self._speed_m_s))
        self._at, self._since_s = spot, leave_s + way_s
        return self._since_s

    def _chance(self, p: float) -> bool:
        return self._rng.random() < p

    def _around(self, hours: float, spread_h: float) -> float:
        """Return a time in seconds, drawn from a normal distribution that is given in hours."""
        return self._rng.normal(hours, spread_h) * HOUR_S

    def _one_of(self, categories: tuple[str, ...]) -> str:
        return categories[self._rng.integers(len(categories))]
