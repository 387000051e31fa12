"""Runs the five networks together, either to make one forecast or to learn from one move."""

import math
from typing import NamedTuple

import numpy as np

from roamcast.models.adaptive import discoveries, leave, novelty, purpose, returns, zone
from roamcast.models.adaptive.network import (
    AVERAGE,
    LATEST,
    ForwardPass,
    position_of,
    score,
    softmax,
    train_on_choice,
    train_step,
    untrained,
)
from roamcast.models.adaptive.purpose import Rhythm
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
from roamcast.models.jit import i64, jit, jit_inline, jit_inline_ir, jit_inner
from roamcast.models.tables import Array, find, top, total

type Weights = tuple[Array, ...]  # The fields of `Networks`, then the weights of `purpose`.
OPTIONS = (  # The dtype of each network's options, in the order of the fields of `Networks`.
    returns.RETURN_FEATURES,
    novelty.NOVELTY_FEATURES,
    discoveries.DISCOVERY_FEATURES,
    zone.ZONE_FEATURES,
    leave.SPAN_FEATURES,
)
DISCOVERY_WEIGHT = 4.0  # A step of `_learn_discovery` is this many times as long as the others.


class Networks(NamedTuple):
    """Holds an array for each of the five networks, which are named after their modules."""

    returns: Array
    novelty: Array
    discoveries: Array
    zone: Array
    leave: Array

    @classmethod
    def untrained(cls, seed: int) -> Networks:
        """Return five networks with random weights."""
        rng = np.random.default_rng(seed)
        return cls(*(untrained(kind, rng) for kind in OPTIONS))


class TrueMove(NamedTuple):
    """Describes the move that the user really made, for the networks to learn from."""

    row: int  # The row of its target among the user's places, or -1 if it is not among them.
    key: int  # The key that identifies the target across users.
    explored: bool  # Whether the target was new to the user.
    lat: float  # The position of the target.
    lon: float
    since_ms: int  # When the visit to the target began.
    is_sampled: bool  # Whether the move is among those that all the networks learn from.
    is_discovery: bool  # Whether the target was new to the user, and is public.


class Request(NamedTuple):
    """Says what a forecast is asked for."""

    moment: int  # One of `AT_ARRIVAL`, `AT_DEPARTURE` and `AT_GIVEN_TIME`.
    start_ms: int  # When the next visit begins, if that is given.
    side_m: int  # The side of the zone.
    n_places: int  # The most places to rank.
    may_explore: bool  # Whether places that are new to the user may be among them.


@jit
def forecast(
    weights: Weights,
    places: Array,
    visits: Array,
    tables: tuple[Array, ...],
    rhythm: Rhythm,
    asked: tuple[int, int, int, int, bool],
) -> tuple[float, Array, Array, tuple[float, float, float], tuple[int, int, int]]:
    """Forecast a user's next move with the networks' averaged weights.

    `tables` and `asked` hold the fields of a `CrowdTables` and of a `Request`. Numba takes in plain
    tuples more quickly than named ones.

    Returns:
        A tuple of five values.

        1. The probability that the user explores.
        2. The likeliest places, best first. Each is a row of the user's places, or the complement
           (~) of a row of the crowd's places, which is negative.
        3. Their probabilities, rounded down.
        4. The best zone's latitude and longitude, and its probability given an exploration.
        5. The `leave.QUANTILES` of the visit's remaining time in milliseconds, which are 0 unless
           the moment is `AT_ARRIVAL`.
    """
    networks, crowd, request = Networks(*weights[:-1]), CrowdTables(*tables), Request(*asked)
    now = situate(places, visits, request.moment, request.start_ms)
    own, _, _, p_own = _own(networks, i64(AVERAGE), places, visits, crowd, now)
    new, _, p_new = _new(networks, i64(AVERAGE), places, visits, crowd, now, own)
    p_explore = purpose.p_explore(weights[-1], _log_odds(p_own), rhythm)
    offered = new if request.may_explore else new[:0]
    best, chances = _ranked(own, p_own, offered, p_new, p_explore, request.n_places)

    centres, scored = _squares(
        networks, i64(AVERAGE), visits, crowd, now, new, p_new, request.side_m
    )
    square = zone.best_square(centres, scored.scores, now.lat, now.lon)
    left_ms = 0, 0, 0
    if request.moment == AT_ARRIVAL:
        spans = score(networks.leave[AVERAGE], leave.options(visits, now).view(np.float32))
        left_ms = leave.quantiles_ms(softmax(spans.scores), visits, now)
    return p_explore, best, chances, square, left_ms


@jit
def learn(
    weights: Weights,
    whitening: Networks,
    places: Array,
    visits: Array,
    tables: tuple[Array, ...],
    rhythm: Rhythm,
    move: TrueMove,
    side_m: int,
) -> None:
    """Train the weights in place, by forecasting a move again at each moment and correcting it.

    The moment of departure is skipped if none was seen. The regression learns at the last moment
    that really occurred: the departure, or else the arrival. `whitening` holds each network's
    matrix for `train_step`.
    """
    networks, crowd = Networks(*weights[:-1]), CrowdTables(*tables)
    live = AT_ARRIVAL if visits[-1].stay_s < 0 else AT_DEPARTURE
    for moment in (AT_ARRIVAL, AT_DEPARTURE, AT_GIVEN_TIME):
        if (moment == AT_DEPARTURE and live == AT_ARRIVAL) or (
            moment < live and not move.is_sampled
        ):
            continue
        now = situate(places, visits, moment, move.since_ms)
        own, listed, unlisted, errors = _own(networks, i64(LATEST), places, visits, crowd, now)
        if move.is_discovery and moment >= live:
            _learn_discovery(networks.discoveries, places, visits, crowd, now, own, move.key)
        if not move.is_sampled:
            continue
        if moment == AT_ARRIVAL:
            spans = score(networks.leave[LATEST], leave.options(visits, now).view(np.float32))
            train_on_choice(
                networks.leave,
                whitening.leave,
                spans,
                leave.span_of(leave.remaining_ms(visits[-1], move.since_ms)),
            )
        if moment == live:
            purpose.train_step(weights[-1], _log_odds(errors), rhythm, move.explored)
        errors[len(own) + novelty.NEW if move.explored else position_of(own, move.row)] -= 1
        train_step(networks.returns, whitening.returns, listed, errors[: len(own)])
        train_step(networks.novelty, whitening.novelty, unlisted, errors[len(own) :])
        # This training step costs the most, so each move takes it at one moment only, in rotation.
        if move.explored and moment == (AT_ARRIVAL, live, AT_GIVEN_TIME)[places[now.here].last % 3]:
            _learn_exploration(networks, whitening, places, visits, crowd, now, own, move, side_m)


@jit_inline_ir
def _learn_discovery(
    network: Array,
    places: Array,
    visits: Array,
    crowd: CrowdTables,
    now: Situation,
    own: Array,
    key: int,
) -> None:
    """Train the discoveries network to rank a public place that a user explored above the others.

    Few explorations lead to one, so a sample of all moves would teach it too slowly. These moves do
    not show how often "anywhere else" comes true, and so that option is left out.
    """
    rows, options = discoveries.options(places, visits, crowd, now, own)
    at = position_of(rows, find(crowd.place_slots, key))
    if at < len(rows):
        scored = score(network[LATEST], options[:-1].view(np.float32))
        errors = softmax(scored.scores)
        errors[at] -= 1
        for i in range(len(errors)):
            errors[i] *= DISCOVERY_WEIGHT
        train_step(network, np.zeros((0, 0), np.float32), scored, errors)


@jit_inline_ir
def _learn_exploration(
    networks: Networks,
    whitening: Networks,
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
            networks.discoveries,
            whitening.discoveries,
            scored,
            position_of(new, find(crowd.place_slots, move.key)),
        )
    centres, scored = _squares(networks, i64(LATEST), visits, crowd, now, new, p_new, side_m)
    errors = zone.square_errors(centres, scored.scores, *offset_m(now, move.lat, move.lon), side_m)
    train_step(networks.zone, whitening.zone, scored, errors)


@jit_inline_ir
def _own(
    networks: Networks, which: int, places: Array, visits: Array, crowd: CrowdTables, now: Situation
) -> tuple[Array, ForwardPass, ForwardPass, Array]:
    """Score the user's likeliest places against the two options of the novelty network.

    `which` is `LATEST` or `AVERAGE`. Return the places' rows, the forward passes of the returns
    and novelty networks, and the probabilities from one softmax over both.
    """
    rows, options = returns.options(places, visits, crowd, now)
    listed = score(networks.returns[which], options.view(np.float32))
    others = novelty.options(places, visits, crowd, now, rows)
    unlisted = score(networks.novelty[which], others.view(np.float32))
    return rows, listed, unlisted, softmax(_joined(listed.scores, unlisted.scores))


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
    scored = score(networks.discoveries[which], options.view(np.float32))
    return rows, scored, softmax(scored.scores)


@jit_inline_ir
def _squares(
    networks: Networks,
    which: int,
    visits: Array,
    crowd: CrowdTables,
    now: Situation,
    new: Array,
    p_new: Array,
    side_m: int,
) -> tuple[Array, ForwardPass]:
    """Return the centres of the squares that could be the zone, and their scores."""
    centres, options = zone.options(visits, crowd, now, new, p_new, side_m)
    return centres, score(networks.zone[which], options.view(np.float32))


@jit_inner
def _ranked(
    own: Array, p_own: Array, new: Array, p_new: Array, p_explore: float, k: int
) -> tuple[Array, Array]:
    """Return the `k` likeliest places and their probabilities, as `forecast` does.

    `p_own` and `p_new` are as `_own` and `_new` return them.
    """
    p, per_return = np.zeros(len(own) + len(new)), (1 - p_explore) / total(p_own[:-1])
    for i in range(len(p)):
        p[i] = per_return * p_own[i] if i < len(own) else p_explore * p_new[i - len(own)]
    best = top(p, k)
    chances = np.zeros(len(best))
    for i, at in enumerate(best):
        best[i] = own[at] if at < len(own) else ~new[at - len(own)]
        chances[i] = round_down(p[at] * (1 - 1e-6))  # 32-bit floats may sum to a little over 1.
    return best, chances


@jit_inner
def _joined(first: Array, second: Array) -> Array:
    """Concatenate two arrays of scores. NumPy's function takes far longer to compile."""
    both = np.zeros(len(first) + len(second), np.float32)
    for i in range(len(both)):
        both[i] = first[i] if i < len(first) else second[i - len(first)]
    return both


@jit_inline
def _log_odds(p: Array) -> float:
    """Return the log-odds of the last of some options, which is that of a new place."""
    return math.log(p[-1] / total(p[:-1]))
