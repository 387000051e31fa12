"""What a user's places are called: `home` and `work`, which are worked out, and given names."""

import unicodedata
from collections.abc import Container, Mapping, Sequence

import numpy as np

from roamcast.models.errors import BadRequest
from roamcast.models.geo.localtime import SATURDAY, day_and_minute
from roamcast.models.history.roles import NIGHT_MS, length_and_nights
from roamcast.models.jit import i64, jit
from roamcast.models.tables import Array
from roamcast.models.units import DAY_MS, HOUR_MS

HOME, WORK = "home", "work"
MAX_LABEL_LENGTH = 64
MAX_GIVEN_BYTES = 3000  # One user's given names may take this much, with their places' ids.

# A visit counts half as much after this long, so a new home takes over in about that time.
HALF_LIFE_MS = 10 * DAY_MS
JUDGED_VISITS = 256  # Older visits would count for next to nothing.
# A night between two check-ins is only a guess, so it takes several to make a home.
GUESSED_NIGHT = 0.3
# A home or a workplace needs this much evidence, in nights or in shifts, and this share of it all.
HOME_NIGHTS, WORK_SHIFTS, MAIN_SHARE = 0.6, 2.0, 0.4
SHIFT_MS = 4 * HOUR_MS  # A visit counts as a whole shift at this length.


class Labels:
    """Holds one user's labels. It never changes, so copies of a history can share it.

    Attributes:
        given: The name that each place was given, by the place's id.
        home: The id of the place where the user has lately slept most, or "" if there is none.
        work: The id of the place where they otherwise spend most of their weekdays, or "".
        places: The id of the place that each label stands for. A given name comes first.
        shown: The one label to show for each place, by its id.
    """

    __slots__ = "given", "home", "places", "shown", "work"

    def __init__(self, given: Mapping[str, str], home: str = "", work: str = "") -> None:
        self.given, self.home, self.work = given, home, work
        self.places = {label: place for label, place in ((WORK, work), (HOME, home)) if place}
        for place, name in given.items():
            self.places[name] = place
            if name.lower() in (HOME, WORK):
                self.places[name.lower()] = place
        self.shown = {place: label for label, place in self.places.items()} | dict(given)

    def judged(self, ids: Sequence[str], visits: Array) -> Labels:
        """Return these labels with the home and work that some visits show.

        `ids` has the id of the place in each row. A label that is itself such an id is not used.
        """
        rows = _home_and_work(len(ids), visits[-JUDGED_VISITS:])
        home, work = (
            ids[row] if row >= 0 and label not in ids else ""
            for label, row in zip((HOME, WORK), rows, strict=True)
        )
        return self if (home, work) == (self.home, self.work) else Labels(self.given, home, work)

    def with_name(self, place: str, name: str | None, ids: Container[str]) -> Labels:
        """Return these labels with a name moved to a place, or with None without that place's name.

        Raises `BadRequest` if the name is not allowed. `ids` holds the ids of the user's places.
        """
        given = {other: was for other, was in self.given.items() if other != place and was != name}
        if name is not None:
            if not (0 < len(name) <= MAX_LABEL_LENGTH and name == name.strip() and _is_text(name)):
                raise BadRequest(
                    f"a name must be one line of 1 to {MAX_LABEL_LENGTH} characters, with no space "
                    "at either end"
                )
            if name != place and name in ids:
                raise BadRequest("that name is the id of another of the user's places")
            given[place] = name
        if len("".join([*given, *given.values()]).encode()) > MAX_GIVEN_BYTES:
            raise BadRequest(
                f"one user's names may take {MAX_GIVEN_BYTES:,} bytes with their places' ids: "
                "remove a name first, or use --places"
            )
        return Labels(given, self.home, self.work)

    def only_of(self, ids: Container[str]) -> Labels:
        """Return these labels without the names of places that are not among some ids."""
        given = {place: name for place, name in self.given.items() if place in ids}
        return self if given == self.given else Labels(given, self.home, self.work)

    def merged(self, old: str, new: str) -> Labels:
        """Return these labels after one place has become part of another, which keeps its name."""
        given = dict(self.given)
        if old in given:
            given.setdefault(new, given.pop(old))
        home, work = (new if place == old else place for place in (self.home, self.work))
        return Labels(given, home, "" if work == home else work)


NO_LABELS = Labels({})


def _is_text(name: str) -> bool:
    """Tell whether a name has no control character, line break or lone surrogate."""
    return not any(unicodedata.category(each) in ("Cc", "Cs", "Zl", "Zp") for each in name)


@jit
def _home_and_work(n_places: int, visits: Array) -> tuple[int, int]:
    """Return the rows of the user's home and of their workplace, each -1 if none stands out."""
    nights, shifts = np.zeros(n_places + 1), np.zeros(n_places + 1)  # The last is for dropped ones.
    for i in range(len(visits)):
        visit = visits[i]
        length_ms, slept, is_seen = length_and_nights(visits, i)
        weight = 0.5 ** ((visits[-1].since_ms - visit.since_ms - length_ms) / HALF_LIFE_MS)
        nights[visit.place] += weight * slept * (1.0 if is_seen else GUESSED_NIGHT)
        # A check-in that nothing follows until the next day says little about its length.
        is_timed = visit.stay_s >= 0 or length_ms < 3 * SHIFT_MS
        is_weekday = day_and_minute(visit.since_ms, visit.utc_offset_min)[0] % 7 < SATURDAY
        if is_timed and is_weekday and length_ms >= NIGHT_MS:
            shifts[visit.place] += weight * min(length_ms / SHIFT_MS, 1.0)
    home = i64(nights[:-1].argmax())
    if nights[home] < max(HOME_NIGHTS, MAIN_SHARE * nights.sum()):
        home = -1
    # A former home, or a partner's, is no workplace.
    for row in range(n_places):
        if row == home or nights[row] > MAIN_SHARE * shifts[row]:
            shifts[row] = 0.0
    work = i64(shifts[:-1].argmax())
    return home, work if shifts[work] >= max(WORK_SHIFTS, MAIN_SHARE * shifts.sum()) else -1
