"""`adaptive`: the networks' choices, with a river model that has the last word on exploring."""

import math
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
from river import linear_model, optim, stats

from roamcast.models.adaptive import choices
from roamcast.models.adaptive.choices import Move, Networks
from roamcast.models.adaptive.situation import ARRIVED, DEPARTED, GIVEN
from roamcast.models.crowd import Crowd
from roamcast.models.history import History, Visit, key_of
from roamcast.models.prediction import Candidate, Model, Prediction, Question, published
from roamcast.models.settings import Settings

EXPLORE_FROM = 1 / 3  # explorations are the rarer kind, and waiting for even odds misses most
PURPOSE_RATE = 0.001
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

    def predict(self, history: History, crowd: Crowd, question: Question) -> Prediction:
        moment = GIVEN if question.start_ms else DEPARTED if history.left_ms else ARRIVED
        side_m = self._settings.zone_m
        log_odds, options, chances, (lat, lon, p_zone), left_ms = choices.forecast(
            self._networks,
            history.places.rows,
            history.visits.rows,
            crowd.view_from(key_of(history.names[history.here])),
            moment,
            question.start_ms,
            side_m,
        )
        time_ms = question.start_ms or history.left_ms or history.since_ms
        p_explore = self._purpose.predict_proba_one(_signs(history, time_ms, log_odds))[True]
        options, chances = choices.rank(options, chances, p_explore, question.places)
        places: list[Candidate] = []
        for option, p in zip(options.tolist(), chances.tolist(), strict=True):
            name, at_lat, at_lon = history.spots[option] if option >= 0 else crowd.spots[~option]
            new = option < 0 and name not in history.dropped
            places.append({"place": name, "lat": at_lat, "lon": at_lon, "p": p, "new": new})

        leave_ms = None
        if moment == ARRIVED:
            known_ms = history.known_ms
            leave_ms = known_ms + left_ms[0], known_ms + left_ms[1], known_ms + left_ms[2]
        elif history.left_ms:
            leave_ms = (history.left_ms,) * 3
        hard_to_predict = history.exploration_ratio > self._settings.explore_threshold
        return Prediction(
            hard_to_predict and (p_explore >= EXPLORE_FROM or places[0]["new"]),
            places,
            {"lat": lat, "lon": lon, "side_m": side_m, "p": p_zone},
            published(p_explore),
            leave_ms,
        )

    def learn(self, history: History, crowd: Crowd, visit: Visit) -> None:
        row = history.rows.get(visit.place, -1)
        log_odds = choices.learn(
            self._networks,
            history.places.rows,
            history.visits.rows,
            crowd.view_from(key_of(history.names[history.here])),
            Move(row, key_of(visit.place), visit.explored, visit.lat, visit.lon, visit.since_ms),
            self._settings.zone_m,
        )
        signs = _signs(history, history.left_ms or history.since_ms, log_odds)
        self._purpose.learn_one(signs, visit.explored)


def _signs(history: History, time_ms: int, log_odds: float) -> dict[str, float]:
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


def _deviations(value: float, spread: stats.Var) -> float:
    """How far a value is from the mean, squashed to between -1 and 1."""
    return math.tanh((value - spread.mean.get()) / (math.sqrt(spread.get()) + 1))
