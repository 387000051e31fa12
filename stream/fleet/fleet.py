"""The fleet: lists of all users and places, and who will reach each place.

It keeps each user's contribution, so that a newer one replaces it and an erasure removes it. No
answer therefore has to go through all users.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from msgspec.structs import replace

from roamcast.models.outlook.inference import CERTAIN, chance_by
from roamcast.models.settings import Settings
from roamcast.stream.fleet.approaches import Approaches, count_of, ranked
from roamcast.stream.fleet.contribution import Contribution, contribution_of
from roamcast.stream.fleet.loads import Loads
from roamcast.stream.fleet.paging import Pages
from roamcast.stream.fleet.personal import Subject, check_within, when
from roamcast.stream.messages.encoding import to_datetime
from roamcast.stream.messages.outlooks import Arrivals, Expected, PlacePage, PlaceSummary, UserPage


class Fleet:
    """Holds every user's contribution, and the `loads` of areas that they add up to."""

    def __init__(self, settings: Settings) -> None:
        self.loads, self._settings = Loads(settings), settings
        self._users = Pages[Contribution]()
        self._places = Pages[Approaches]()
        self._labelled = Pages[Approaches]()  # A label stands for each user's own such place.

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
        # The rows are kept by their places, so the user needs only the places' ids and labels.
        places, labels = dict.fromkeys(new.approaches, b""), dict.fromkeys(new.labelled, b"")
        self._users.put(user, new._replace(approaches=places, labelled=labels))
        self.loads.add(new.areas, new.loads)
        if old:
            self.loads.add(old.areas, old.loads, -1)
        _replace(self._places, user, old.approaches if old else {}, new.approaches)
        _replace(self._labelled, user, old.labelled if old else {}, new.labelled)

    def remove(self, user: str) -> None:
        """Take a user out of the fleet, if they are in it."""
        if old := self._users.get(user):
            self._users.remove(user)
            self.loads.add(old.areas, old.loads, -1)
            _replace(self._places, user, old.approaches, {})
            _replace(self._labelled, user, old.labelled, {})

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
            users, rows = self._places[place].users, self._places[place].rows
            _, lat, lon, *_ = rows.item(rows["lat"].argmin())  # Users may differ on its position.
            counts = len(users), int(np.count_nonzero(rows["is_there"]))
            label = place if self._settings.is_named(place) else None
            summaries.append(PlaceSummary(place, label, lat, lon, *counts))
        return PlacePage(to_datetime(now_ms), summaries, following)

    def arrivals(
        self, place: str, now_ms: int, within_min: int, after: str = "", limit: int | None = None
    ) -> Arrivals | None:
        """Return who will arrive at a place in time, or None if nobody has it or has named it.

        A label stands for each user's own place with that label. `after` is the `next` of the page
        before.
        """
        check_within(within_min)
        parts = [part for kept in (self._places, self._labelled) if (part := kept.get(place))]
        if not parts and not self._settings.is_named(place):
            return None
        first, *others = parts or [Approaches()]
        users, rows = first.users, first.rows
        for other in others:
            users, rows = users + other.users, np.concatenate([rows, other.rows])
        chances = np.asarray(chance_by(rows["happened"].T, within_min))
        likeliest = ranked(chances, users, after, limit and limit + 1)
        page = rows.take([i for _, _, i in likeliest[:limit]])
        times = zip(page["quantiles_s"].tolist(), page["renewed_ms"].tolist(), strict=True)
        listed = [
            Expected(user, -rank / CERTAIN, when(*each, now_ms))
            for (rank, user, _), each in zip(likeliest, times, strict=False)
        ]
        last = likeliest[len(listed) - 1] if len(likeliest) > len(listed) else None
        return Arrivals(
            place,
            to_datetime(now_ms),
            within_min,
            int(np.count_nonzero(rows["is_there"])),
            *count_of(chances),
            listed,
            last and f"{-last[0]}/{last[1]}",
        )


def _replace(
    kept: Pages[Approaches], user: str, old: Mapping[str, bytes], new: Mapping[str, bytes]
) -> None:
    """Replace a user's approaches to some places with others."""
    for place, approach in new.items():
        (kept.get(place) or kept.put(place, Approaches())).put(user, approach)
    for place in old.keys() - new.keys():
        kept[place].remove(user)
        if not kept[place].users:
            kept.remove(place)
