"""The options of the presence network: where the user may be at each of some later times.

Each time has an option for each listed place, then one for being on a trip, and one for anywhere
else. An analogue votes for where the user was as long after it. `situation.py` explains the words
that the definitions of the features use.
"""

import numpy as np

from roamcast.models.adaptive.network import feature_dtype
from roamcast.models.adaptive.situation import SAME_PART, share
from roamcast.models.geo.localtime import SATURDAY
from roamcast.models.jit import jit_inline, jit_inner
from roamcast.models.outlook.situation import (
    ALIKE,
    DAYS_AHEAD,
    N_VOTES,
    PLACE_FEATURES,
    ROUTINE,
    SAME_BOTH,
    STATE_FEATURES,
    VOTES,
    Situation,
    set_place_features,
    set_state_features,
)
from roamcast.models.outlook.timeline import MOVING, UNSEEN, state_at
from roamcast.models.tables import Array
from roamcast.models.units import DAY_MIN

ON_A_TRIP, ANYWHERE_ELSE = -2, -1  # The indices of the two options that are no listed place.
PRESENCE_FEATURES = feature_dtype(
    **VOTES,
    routine_known="The sum of the weights behind `routine`.",
    same_known="The sum of the weights behind `same_both`, times 2.",
    similar_known="The sum of the weights behind `similar`.",
    trip="255 for the option of being on a trip.",
    elsewhere="255 for the option of anywhere else.",
    is_now="255 for the option that holds now.",
    lasting="For that option, the time from its beginning to now over the time ahead, times 16.",
    horizon="The time ahead, in units of 5 minutes.",
    reach="The speed that the way from here would take, in units of 0.5 m a second.",
    night="15 at 03:00, falling off on a bell curve 150 minutes wide.",
    afternoon="15 at 14:00, falling off in the same way.",
    weekend="15 if the time is on a Saturday or a Sunday.",
    **PLACE_FEATURES,
    **STATE_FEATURES,
)


@jit_inline
def option_of(state: int, rows: Array) -> int:
    """Return the index of the option that a state falls under."""
    for i in range(len(rows)):
        if rows[i] == state:
            return i
    return len(rows) + 2 + (ON_A_TRIP if state == MOVING else ANYWHERE_ELSE)


@jit_inner
def options(now: Situation, rows: Array, ahead_min: Array) -> Array:
    """Return `PRESENCE_FEATURES` for the options of each time in turn."""
    n, timeline, analogues, places = len(rows) + 2, now.timeline, now.analogues, now.places
    described = np.zeros(len(ahead_min) * n, PRESENCE_FEATURES)
    numbers = described.view(np.float32)  # The votes are the features after `constant`.
    width, totals = len(numbers) // max(len(described), 1), np.zeros(N_VOTES, np.float32)
    option_by_state = np.zeros(len(now.places) + 2, np.int64)  # Negative states count from its end.
    for state in range(MOVING, len(now.places)):
        option_by_state[state] = option_of(state, rows)
    for t, ahead in enumerate(ahead_min):
        days, minute = divmod(now.minute + int(ahead), DAY_MIN)
        weights = now.weights[min(days, DAYS_AHEAD - 1)]
        for j in range(N_VOTES):
            totals[j] = 0
        for i in range(len(analogues)):
            state = state_at(timeline, analogues[i, 0] + ahead)
            if state != UNSEEN:
                first = (t * n + option_by_state[state]) * width + 1
                for j in range(N_VOTES):
                    numbers[first + j] += weights[i, j]
                    totals[j] += weights[i, j]
        for i in range(n):
            option, first = described[t * n + i], (t * n + i) * width + 1
            for j in range(N_VOTES):
                numbers[first + j] = share(numbers[first + j], totals[j])
            option.routine_known, option.same_known = totals[ROUTINE], 2 * totals[SAME_BOTH]
            option.similar_known, option.horizon = totals[ALIKE], ahead / 5
            option.night = 15 * SAME_PART[abs(minute - 3 * 60)]
            option.afternoon = 15 * SAME_PART[abs(minute - 14 * 60)]
            option.weekend = 15 * ((now.day + days) % 7 >= SATURDAY)
            set_state_features(option, now)
            if i < len(rows):
                set_place_features(option, places[rows[i]])
                option.reach = 200 * option.distance / (60 * (ahead + now.halted_min + 1))
        described[(t + 1) * n + ON_A_TRIP].trip = 255
        described[(t + 1) * n + ANYWHERE_ELSE].elsewhere = 255
        current = described[t * n + option_by_state[now.timeline.state]]
        current.is_now, current.lasting = 255, 16 * now.elapsed_min / (ahead + 5)
    return described
