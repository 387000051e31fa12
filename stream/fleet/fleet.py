"""The fleet: lists of all users and places, and who will reach each place.

It keeps each user's contribution, so that a newer one replaces it and an erasure removes it. No
answer therefore has to go through all users.
"""

import math
from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from roamcast.models.errors import BadRequest
from roamcast.models.outlook.inference import CERTAIN, chance_by
from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.stream.fleet.contribution import APPROACH, Contribution, contribution_of
from roamcast.stream.fleet.loads import Loads
from roamcast.stream.fleet.paging import Pages
from roamcast.stream.fleet.personal import Subject, check_within, when
from roamcast.stream.messages.encoding import to_datetime
from roamcast.stream.messages.outlooks import Arrivals, Expected, PlacePage, PlaceSummary, UserPage

_Z_90 = 1.2816  # The 90th percentile of the standard normal distribution.


class Fleet:
    """Holds every user's contribution, and the `loads` of areas that they add up to."""

    def __init__(self, settings: Settings) -> None:
        self.loads, self._settings = Loads(settings), settings
        self._users = Pages[Contribution]()
        self._places = Pages[dict[str, bytes]]()  # Each place's `APPROACH` rows, by their users.

    @classmethod
    def of(cls, subjects: Iterable[Subject], settings: Settings, now_ms: int) -> Fleet:
        """Return the fleet of some users at one time."""
        fleet = cls(settings)
        for subject in subjects:
            fleet.renew(subject, now_ms)
        return fleet

    def renew(self, subject: Subject, now_ms: int) -> None:
        """Work out a user's contribution, in place of any earlier one."""
        user, new = subject.user, contribution_of(subject, self._settings, now_ms)
        old = self._users.get(user)
        self._users.put(user, new)
        self.loads.add(new.areas, new.loads)
        for place, approach in new.approaches.items():
            (self._places.get(place) or self._places.put(place, {}))[user] = approach
        if old:
            self._withdraw(user, old, old.approaches.keys() - new.approaches.keys())

    def remove(self, user: str) -> None:
        """Take a user out of the fleet, if they are in it."""
        if old := self._users.get(user):
            self._users.remove(user)
            self._withdraw(user, old, old.approaches)

    def users(self, now_ms: int, after: str, limit: int) -> UserPage:
        """Return up to `limit` users whose ids follow `after`."""
        users, following = self._users.page(after, limit)
        summaries = [
            replace(
                each.summary,
                leave=each.leave_s and when(each.leave_s, each.renewed_ms, now_ms),
                eta=each.eta_s and when(each.eta_s, each.renewed_ms, now_ms),
            )
            for each in map(self._users.__getitem__, users)
        ]
        return UserPage(to_datetime(now_ms), summaries, following)

    def places(self, now_ms: int, after: str, limit: int) -> PlacePage:
        """Return up to `limit` places whose ids follow `after`."""
        (places, following), summaries = self._places.page(after, limit), []
        for place in places:
            users, rows = self._approaches(place)
            _, lat, lon, *_ = rows.item(users.index(min(users)))
            counts = len(users), int(np.count_nonzero(rows["is_there"]))
            summaries.append(PlaceSummary(place, self._settings.label_of(place), lat, lon, *counts))
        return PlacePage(to_datetime(now_ms), summaries, following)

    def arrivals(
        self, place: str, now_ms: int, within_min: int, after: str = "", limit: int | None = None
    ) -> Arrivals | None:
        """Return who will arrive at a place in time, or None if nobody has it or has named it.

        `after` is the `next` of the page before.
        """
        check_within(within_min)
        if place not in self._places and not self._settings.label_of(place):
            return None
        users, rows = self._approaches(place)
        chances = chance_by(rows["happened"].T.astype(np.int64), within_min)
        ranked = _ranked(np.asarray(chances), users, after, limit and limit + 1)
        page = rows[[i for _, _, i in ranked[:limit]]]
        times = zip(page["quantiles_s"].tolist(), page["renewed_ms"].tolist(), strict=True)
        listed = [
            Expected(user, -rank / CERTAIN, when(*each, now_ms))
            for (rank, user, _), each in zip(ranked, times, strict=False)
        ]
        last = ranked[len(listed) - 1] if len(ranked) > len(listed) else None
        return Arrivals(
            place,
            to_datetime(now_ms),
            within_min,
            int(np.count_nonzero(rows["is_there"])),
            *_count(np.asarray(chances)),
            listed,
            last and f"{-last[0]}/{last[1]}",
        )

    def _approaches(self, place: str) -> tuple[list[str], Array]:
        by_user = self._places.get(place, {})
        return list(by_user), np.frombuffer(b"".join(by_user.values()), APPROACH)

    def _withdraw(self, user: str, old: Contribution, places: Iterable[str]) -> None:
        """Take back a contribution's loads, and its approaches to some places."""
        self.loads.add(old.areas, old.loads, -1)
        for place in places:
            del self._places[place][user]
            if not self._places[place]:
                self._places.remove(place)


def _ranked(
    chances: Array, users: list[str], after: str, limit: int | None
) -> list[tuple[int, str, int]]:
    """Return up to `limit` users who have a chance, as its negative, their id and their index."""
    digits, slash, last_user = after.partition("/")
    if after and not (slash and digits.isdecimal() and len(digits) < 6):
        raise BadRequest("`after` must be the `next` of the page before")
    highest = int(digits) if after else CERTAIN + 1
    # Those below the chance of `after` fill a page by themselves, so no lower one needs sorting.
    lower = np.sort(chances[chances < highest])
    lowest = max(int(lower[-limit]) if limit and limit < len(lower) else 0, 1)
    at = ((chances >= lowest) & (chances <= highest)).nonzero()[0]
    ranks = zip(
        (-chances[at]).tolist(), map(users.__getitem__, at.tolist()), at.tolist(), strict=True
    )
    return sorted(rank for rank in ranks if rank[:2] > (-highest, last_user))[:limit]


def _count(chances: Array) -> tuple[float, int, int]:
    """Return the mean and the 10th and 90th percentiles of how many independent events happen.

    The percentiles are those of the normal distribution, with Cornish and Fisher's term for skew.
    """
    mean, p = int(chances.sum()) / CERTAIN, chances / CERTAIN
    variance, third_moment = float(p @ (1 - p)), float((p * (1 - p)) @ (1 - 2 * p))
    middle = mean + third_moment / max(variance, 1e-9) * (_Z_90**2 - 1) / 6 - 0.5
    low, high = (math.ceil(middle + z * math.sqrt(variance)) for z in (-_Z_90, _Z_90))
    return mean, max(low, 0), min(max(high, 0), len(p))
