"""`adaptive`: the networks' choices, with a river model that has the last word on exploring."""

import math
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
from river import linear_model, optim, stats

from roamcast.models.adaptive import inference
from roamcast.models.adaptive.inference import Networks, TrueMove
from roamcast.models.adaptive.situation import AT_ARRIVAL, AT_DEPARTURE, AT_GIVEN_TIME
from roamcast.models.base import Candidate, Model, Prediction, Query, published
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.history.history import Arrival, History
from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.models.units import HOUR_MS

EXPLORE_FROM = 1 / 3  # explorations are the rarer kind, and waiting for even odds misses most
PURPOSE_RATE = 0.001
FLOOD_VISITS, FLOOD_MS = 32, 2 * HOUR_MS  # a user who moves more often teaches the others nothing
STARTING_WEIGHTS = "start.npz"


@dataclass(slots=True)
class Weights:
    """All that the model has learned."""

    networks: Networks
    purpose: dict[str, float]  # the logistic regression's

    @classmethod
    def untrained(cls, seed: int) -> "Weights":
        return cls(Networks.untrained(seed), {"networks": 1.0})

    @classmethod
    def starting(cls) -> "Weights":
        with files(__package__).joinpath(STARTING_WEIGHTS).open("rb") as file:
            return cls(Networks(**np.load(file)), {"networks": 1.0})


class Adaptive(Model):
    name = "adaptive"
    uses_crowd = True

    def __init__(self, settings: Settings, weights: Weights | None = None) -> None:
        weights = weights or Weights.starting()
        self._settings = settings
        self._networks = weights.networks
        self._purpose: Any = linear_model.LogisticRegression(
            optim.SGD(PURPOSE_RATE), intercept_lr=0
        )
        self._purpose._weights.update(weights.purpose)  # type: ignore[arg-type]

    @property
    def weights(self) -> Weights:
        return Weights(self._networks, dict(self._purpose.weights))

    def predict(self, history: History, crowd: Crowd, query: Query) -> Prediction:
        moment = (
            AT_GIVEN_TIME if query.start_ms else AT_DEPARTURE if history.left_ms else AT_ARRIVAL
        )
        side_m = self._settings.zone_m
        log_odds, options, chances, (lat, lon, p_zone), left_ms = inference.forecast(
            self._networks,
            history.places.rows,
            history.visits.rows,
            crowd.tables_from(history.key),
            moment,
            query.start_ms,
            side_m,
        )
        time_ms = query.start_ms or history.left_ms or history.since_ms
        p_explore = self._purpose.predict_proba_one(_purpose_features(history, time_ms, log_odds))[
            True
        ]
        hard_to_predict = history.exploration_ratio > self._settings.explore_threshold
        if not hard_to_predict:
            options, chances = options[options >= 0], chances[options >= 0]
        places = _named(*inference.rank(options, chances, p_explore, query.places), history, crowd)

        leave_ms = None
        if moment == AT_ARRIVAL:
            known_ms = history.known_ms
            leave_ms = known_ms + left_ms[0], known_ms + left_ms[1], known_ms + left_ms[2]
        elif history.left_ms:
            leave_ms = (history.left_ms,) * 3
        return Prediction(
            hard_to_predict and (p_explore >= EXPLORE_FROM or any(c["new"] for c in places[:1])),
            places,
            {"lat": lat, "lon": lon, "side_m": side_m, "p": p_zone},
            max(published(p_explore), 0.0001),
            leave_ms,
        )

    def learn(self, history: History, crowd: Crowd, visit: Arrival) -> None:
        if history.n_visits > FLOOD_VISITS and _floods(history, visit):
            return
        row = history.rows.get(visit.place, -1)
        log_odds = inference.learn(
            self._networks,
            history.places.rows,
            history.visits.rows,
            crowd.tables_from(history.key),
            TrueMove(row, visit.key, visit.explored, visit.lat, visit.lon, visit.since_ms),
            self._settings.zone_m,
        )
        features = _purpose_features(history, history.left_ms or history.since_ms, log_odds)
        self._purpose.learn_one(features, visit.explored)


def _floods(history: History, visit: Arrival) -> bool:
    return bool(visit.since_ms - history.visits.rows["since_ms"][-FLOOD_VISITS] < FLOOD_MS)


def _named(options: Array, chances: Array, history: History, crowd: Crowd) -> list[Candidate]:
    """A name stands once, and for the user's own place if they have one by that name."""
    places: dict[str, Candidate] = {}
    for option, p in zip(options.tolist(), chances.tolist(), strict=True):
        name, lat, lon = history.spots[option] if option >= 0 else crowd.spots[~option]
        if option >= 0 or (name not in history.rows and name not in places):
            new = option < 0 and name not in history.dropped
            places[name] = {"place": name, "lat": lat, "lon": lon, "p": p, "new": new}
    return list(places.values())


def _purpose_features(history: History, time_ms: int, log_odds: float) -> dict[str, float]:
    """What the networks, STMP and IEIP each make of the next move."""
    stmp, ieip = history.stmp, history.ieip
    run = _deviations(stmp.run, stmp.finished_runs)
    interval = _deviations(ieip.elapsed_s(time_ms), ieip.intervals_s)
    return {
        "constant": 1.0,
        "networks": log_odds,
        "explore_run": run if stmp.exploring else 0.0,
        "return_run": 0.0 if stmp.exploring else run,
        "interval": interval,
        "odd_interval": abs(interval),
    }


def _deviations(value: float, variance: stats.Var) -> float:
    """How far a value is from the mean, squashed to between -1 and 1."""
    return math.tanh((value - variance.mean.get()) / (math.sqrt(variance.get()) + 1))
