"""One user's outlook and time to a place, as records."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple
from zlib import crc32

from roamcast.models.errors import BadRequest
from roamcast.models.history.history import History
from roamcast.models.history.labels import HOME
from roamcast.models.host import ModelHost
from roamcast.models.outlook.hazards import LEAVING
from roamcast.models.outlook.inference import CERTAIN, chance_by
from roamcast.models.outlook.model import FURTHEST_MIN, OutlookModel, Prospects
from roamcast.models.outlook.timeline import MOVING
from roamcast.models.settings import Settings
from roamcast.models.units import HOUR_MS, MINUTE_MS, SECOND_MS
from roamcast.stream.messages.encoding import to_datetime
from roamcast.stream.messages.outlooks import Outlook, Presence, Slot, TimeToPlace, UserState, When

HOURS, MAX_HOURS, WITHIN_MIN = 24, FURTHEST_MIN // 60, 60  # The first and last are defaults.
SLOT_MS = 30 * MINUTE_MS
# While nothing happens, a user's chances are worked out afresh this often. Sums over all users can
# then be kept, and still agree with each user's own answers.
RENEWAL_MS = 5 * MINUTE_MS
LEAST_LISTED = CERTAIN // 100  # A slot counts a place with less of a chance as elsewhere.


def outlook_host(settings: Settings) -> ModelHost:
    """Return the model that makes outlooks, with its starting weights."""
    return ModelHost(OutlookModel(settings), settings)


def phase_ms(user: str) -> int:
    """Return how far into each `RENEWAL_MS` a user is renewed. This spreads the work evenly."""
    return crc32(user.encode()) % (RENEWAL_MS // SECOND_MS) * SECOND_MS


class Subject(NamedTuple):
    """A user who has made a visit, with all that is known of them and the model to ask."""

    user: str
    history: History  # It includes the presumed stay and the late events.
    model: OutlookModel

    def renewed_ms(self, now_ms: int) -> int:
        """Return when the chances that hold now were due to be worked out."""
        history, due_ms = self.history, now_ms - (now_ms - phase_ms(self.user)) % RENEWAL_MS
        # An event may have given a stay's end in advance, which changes nothing until it comes.
        ends_ms = (end_ms for end_ms in (history.left_ms, history.departed_ms) if end_ms <= now_ms)
        return max(due_ms, history.known_ms, history.route.latest()[0], *ends_ms)

    def leaving_s(self, found: Prospects, renewed_ms: int) -> list[int] | None:
        """Return the quantiles of the time until the stay ends, or None if none is under way."""
        is_staying = self.model.is_staying(self.history, renewed_ms)
        return found.quantiles_s[LEAVING].tolist() if is_staying else None

    def outlook(self, settings: Settings, now_ms: int, hours: int = HOURS) -> Outlook:
        """Return where the user will be at each half hour of the clock, for so many hours."""
        _check_whole("hours", hours, MAX_HOURS)
        now_ms = max(now_ms, self.renewed_ms(now_ms))
        first_ms = now_ms - now_ms % SLOT_MS + SLOT_MS
        times_ms = range(first_ms, first_ms + hours * HOUR_MS, SLOT_MS)
        return self.outlook_at(settings, now_ms, times_ms)

    def outlook_at(self, settings: Settings, now_ms: int, times_ms: Sequence[int]) -> Outlook:
        """Return where the user will be at some later times. Nothing is known after now."""
        renewed_ms = self.renewed_ms(now_ms)
        ahead_min = [(time_ms - renewed_ms) / MINUTE_MS for time_ms in times_ms]
        found = self.model.prospects(self.history, renewed_ms, ahead_min)
        names = [self.history.names[row] for row in found.rows.tolist()]
        labels, slots = list(map(settings.labeller(self.history.labels), names)), []
        orders = (-found.chances[:, : len(names)]).argsort(kind="stable").tolist()
        for time_ms, chances, order in zip(times_ms, found.chances.tolist(), orders, strict=True):
            moving, places = chances[-2], []
            rest = CERTAIN - moving
            for i in order:
                if chances[i] < LEAST_LISTED:
                    break
                places.append(Presence(names[i], labels[i], chances[i] / CERTAIN))
                rest -= chances[i]
            slots.append(Slot(to_datetime(time_ms), places, moving / CERTAIN, rest / CERTAIN))
        place = self.history.names[found.state] if found.state >= 0 else None
        leave_s = self.leaving_s(found, renewed_ms)
        leave = when(leave_s, renewed_ms, now_ms) if leave_s else None
        return Outlook(self.user, to_datetime(now_ms), state_of(found), place, leave, slots)

    def time_to(
        self, settings: Settings, now_ms: int, place: str, within_min: int = WITHIN_MIN
    ) -> TimeToPlace | None:
        """Return when the user will next arrive at a place, or None if it is none of theirs.

        `place` is an id or a label.
        """
        check_within(within_min)
        history, labels, renewed_ms = self.history, self.history.labels, self.renewed_ms(now_ms)
        row, now_ms = history.row_of(place), max(now_ms, renewed_ms)
        if row < 0 and place == HOME:
            so_far = history.copy()  # The nights of the stay under way count too.
            if self.model.is_staying(history, renewed_ms):
                so_far.depart(renewed_ms)
            so_far.judge_labels()
            labels, row = so_far.labels, so_far.row_of(HOME)
        if row < 0:
            return None
        found, place = self.model.prospects(history, renewed_ms, wanted=row), history.names[row]
        at, is_there = found.rows.tolist().index(row), found.state == row
        p = int(chance_by(found.happened[at].tolist(), within_min)) / CERTAIN
        eta = when(found.quantiles_s[at].tolist(), renewed_ms, now_ms)
        by = to_datetime(renewed_ms + within_min * MINUTE_MS)
        where = place, settings.labeller(labels)(place), within_min, by, is_there
        return TimeToPlace(self.user, to_datetime(now_ms), *where, 1.0 if is_there else p, p, eta)


def check_within(within_min: int) -> None:
    """Raise `BadRequest` unless chances reach this far ahead."""
    _check_whole("within_min", within_min, FURTHEST_MIN)


def _check_whole(name: str, value: object, most: int) -> None:
    if not (isinstance(value, Integral) and 1 <= int(value) <= most):
        raise BadRequest(f"`{name}` must be a whole number from 1 to {most:,}")


def state_of(found: Prospects) -> UserState:
    """Return the name of the user's state now."""
    return "staying" if found.state >= 0 else "moving" if found.state == MOVING else "elsewhere"


def when(quantiles_s: Sequence[int], from_ms: int, now_ms: int) -> When:
    """Return quantiles in seconds from some time as dates, none of which is before now."""
    return When(
        *[
            to_datetime(max(from_ms + s * SECOND_MS, now_ms)) if s >= 0 else None
            for s in quantiles_s
        ]
    )
