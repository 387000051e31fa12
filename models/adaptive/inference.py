"""Runs the five networks together, either to make one forecast or to learn from one move."""

from typing import NamedTuple

import numpy as np

from roamcast.models.adaptive import discoveries, leave, novelty, returns, zone
from roamcast.models.adaptive.network import (
    AVERAGE,
    LATEST,
    ForwardPass,
    score,
    softmax,
    train_on_choice,
    train_step,
    untrained,
)
from roamcast.models.adaptive.situation import (
    AT_ARRIVAL,
    AT_DEPARTURE,
    AT_GIVEN_TIME,
    Situation,
    offset_m,
    situate,
)
from roamcast.models.base import round_down
from roamcast.models.crowd.crowd import CrowdTables
from roamcast.models.geo import grid
from roamcast.models.jit import i64, jit, jit_inline, jit_inline_ir
from roamcast.models.tables import Array, find, top

_OPTIONS = (  # The dtype of each network's options, in the order of the fields of `Networks`.
    returns.RETURN_FEATURES,
    novelty.NOVELTY_FEATURES,
    discoveries.DISCOVERY_FEATURES,
    zone.ZONE_FEATURES,
    leave.SPAN_FEATURES,
)


class Networks(NamedTuple):
    """Holds the weights of the five networks, each named after the module of its options."""

    returns: Array
    novelty: Array
    discoveries: Array
    zone: Array
    leave: Array

    @classmethod
    def untrained(cls, seed: int) -> Networks:
        """Return five networks with random weights."""
        rng = np.random.default_rng(seed)
        return cls(*(untrained(kind, rng) for kind in _OPTIONS))


class TrueMove(NamedTuple):
    """Describes the move that the user really made, for the networks to learn from."""

    row: int  # The row of its target among the user's places, or -1 if it is not among them.
    key: int  # The key that identifies the target across users.
    explored: bool  # Whether the target was new to the user.
    lat: float  # The position of the target.
    lon: float
    since_ms: int  # When the visit to the target began.


@jit
def forecast(
    networks: Networks,
    places: Array,
    visits: Array,
    crowd: CrowdTables,
    moment: int,
    start_ms: int,
    side_m: int,
) -> tuple[float, Array, Array, tuple[float, float, float], tuple[int, int, int]]:
    """Forecast a user's next move with the networks' averaged weights.

    Returns:
        A tuple of five values.

        1. The log-odds that the user explores.
        2. The options. Each is a row of the user's places, or the complement (~) of a row of the
           crowd's places, which is negative.
        3. Each option's probability: given a return for the user's own places, and given an
           exploration for the crowd's.
        4. The best zone's latitude and longitude, and its probability given an exploration.
        5. The `leave.QUANTILES` of the visit's remaining time in milliseconds, which are 0 unless
           `moment` is `AT_ARRIVAL`.
    """
    now = situate(places, visits, moment, start_ms)
    own, _, _, p = _own(networks, i64(AVERAGE), places, visits, crowd, now)
    new, _, p_new = _new(networks, i64(AVERAGE), places, visits, crowd, now, own)
    centres, squares = zone.options(visits, crowd, now, new, p_new, side_m)
    scores = score(networks.zone[AVERAGE], squares).scores
    best = scores.argmax()
    lat = min(max(now.lat + centres[best, 1] / grid.M_PER_DEGREE, -90.0), 90.0)
    lon = (now.lon + centres[best, 0] / grid.M_PER_DEGREE / now.shrink + 180) % 360 - 180
    square = round(lat, 6), round(lon, 6), round_down(1 / (1 + np.exp(-scores[best])))
    left_ms = 0, 0, 0
    if moment == AT_ARRIVAL:
        p_span = softmax(score(networks.leave[AVERAGE], leave.options(visits, now)).scores)
        left_ms = leave.quantiles_ms(p_span, visits, now)
    p_return = p[:-1].sum()
    chances = np.concatenate((p[: len(own)] / p_return, p_new[:-1]))
    return np.log(p[-1] / p_return), np.concatenate((own, ~new)), chances, square, left_ms


@jit
def rank(options: Array, chances: Array, p_explore: float, k: int) -> tuple[Array, Array]:
    """Return the `k` likeliest options, and their overall probabilities, rounded down.

    `options` and `chances` are as `forecast` returns them. Each chance is multiplied by that of an
    exploration or of a return, whichever the option would be.
    """
    p = np.empty(len(options))
    for i in range(len(p)):
        p[i] = chances[i] * (p_explore if options[i] < 0 else 1 - p_explore) * (1 - 1e-6)
    best = top(p, k)
    return options[best], np.array([round_down(p[i]) for i in best])


@jit
def learn(
    networks: Networks,
    places: Array,
    visits: Array,
    crowd: CrowdTables,
    move: TrueMove,
    side_m: int,
) -> float:
    """Train the networks in place, by forecasting a move again at each moment and correcting it.

    The moment of departure is skipped if none was seen. Return the log-odds of exploring that the
    latest weights gave at the last moment that really occurred: the departure, or else the arrival.
    """
    log_odds, live = 0.0, AT_ARRIVAL if visits[-1].stay_s < 0 else AT_DEPARTURE
    for moment in (AT_ARRIVAL, AT_DEPARTURE, AT_GIVEN_TIME):
        if moment == AT_DEPARTURE and live == AT_ARRIVAL:
            continue
        now = situate(places, visits, moment, move.since_ms)
        if moment == AT_ARRIVAL:
            spans = score(networks.leave[LATEST], leave.options(visits, now))
            train_on_choice(
                networks.leave, spans, leave.span_of(leave.remaining_ms(visits[-1], move.since_ms))
            )
        own, listed, unlisted, errors = _own(networks, i64(LATEST), places, visits, crowd, now)
        if moment == live:
            log_odds = np.log(errors[-1] / errors[:-1].sum())
        errors[len(own) + novelty.NEW if move.explored else _position(own, move.row)] -= 1
        train_step(networks.returns, listed, errors[: len(own)])
        train_step(networks.novelty, unlisted, errors[len(own) :])
        # This training step costs the most, so each move takes it at one moment only, in rotation.
        if move.explored and moment == (AT_ARRIVAL, live, AT_GIVEN_TIME)[places[now.here].last % 3]:
            _learn_exploration(networks, places, visits, crowd, now, own, move, side_m)
    return log_odds


@jit_inline_ir
def _learn_exploration(
    networks: Networks,
    places: Array,
    visits: Array,
    crowd: CrowdTables,
    now: Situation,
    own: Array,
    move: TrueMove,
    side_m: int,
) -> None:
    """Take a training step in the discoveries network and in the zone network."""
    new, scored, p_new = _new(networks, i64(LATEST), places, visits, crowd, now, own)
    if len(new):
        train_on_choice(
            networks.discoveries, scored, _position(new, find(crowd.place_slots, move.key))
        )
    centres, squares = zone.options(visits, crowd, now, new, p_new, side_m)
    scored = score(networks.zone[LATEST], squares)
    east_m, north_m = offset_m(now, move.lat, move.lon)
    errors = np.empty(len(centres), np.float32)
    for i in range(len(centres)):
        hit = zone.holds(east_m - centres[i, 0], north_m - centres[i, 1], side_m)
        errors[i] = 1 / (1 + np.exp(-scored.scores[i])) - hit
    train_step(networks.zone, scored, errors)


@jit_inline_ir
def _own(
    networks: Networks, which: int, places: Array, visits: Array, crowd: CrowdTables, now: Situation
) -> tuple[Array, ForwardPass, ForwardPass, Array]:
    """Score the user's likeliest places against the two options of the novelty network.

    `which` is `LATEST` or `AVERAGE`. Return the places' rows, the forward passes of the returns
    and novelty networks, and the probabilities from one softmax over both.
    """
    rows, options = returns.options(places, visits, crowd, now)
    listed = score(networks.returns[which], options)
    unlisted = score(networks.novelty[which], novelty.options(places, visits, crowd, now, rows))
    return rows, listed, unlisted, softmax(np.concatenate((listed.scores, unlisted.scores)))


@jit_inline_ir
def _new(
    networks: Networks,
    which: int,
    places: Array,
    visits: Array,
    crowd: CrowdTables,
    now: Situation,
    own: Array,
) -> tuple[Array, ForwardPass, Array]:
    """Return the crowd's rows of the likeliest new places, their scores and their probabilities.

    The last score and the last probability are for anywhere else.
    """
    rows, options = discoveries.options(places, visits, crowd, now, own)
    scored = score(networks.discoveries[which], options)
    return rows, scored, softmax(scored.scores)


@jit_inline
def _position(rows: Array, row: int) -> int:
    """Return the index of `row` in `rows`, or else that of the catch-all option after them."""
    at = 0
    while at < len(rows) and rows[at] != row:
        at += 1
    return at
