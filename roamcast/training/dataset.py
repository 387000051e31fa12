"""This module turns visits into HGARN's training data: numbered sequences, vocabulary and graph.

A location is a place in the vocabulary, which means that it has an embedding of its own.
"""

from collections import defaultdict
from typing import NamedTuple

import polars as pl
import torch

from roamcast.evaluation import hgarn_protocol
from roamcast.evaluation.protocol import stream_trial
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.errors import RoamcastError
from roamcast.models.geo import grid
from roamcast.models.hgarn.config import Config
from roamcast.models.hgarn.folder import Vocabulary
from roamcast.models.hgarn.model import UNKNOWN, Graph, slot_and_weekday
from roamcast.models.hgarn.training import Sequences
from roamcast.models.history.arrival import Arrival, place_key
from roamcast.models.history.history import History
from roamcast.models.settings import Settings
from roamcast.models.units import DAY_MS
from roamcast.stream.engine.learner import Learner
from roamcast.stream.engine.output import Output
from roamcast.training import graph
from roamcast.training.activities import with_activities

HELD_OUT = 10  # One in this many of a user's visits, the latest ones, are kept for validation.
_IS_AMONG_LATEST = (pl.int_range(pl.len()) >= pl.len() - pl.len() // HELD_OUT).over("user")
# A place needs this many visits to be a location. A place that is seen only once can teach the
# model nothing but what unknown places are like.
LOCATION_VISITS = 2


class Dataset(NamedTuple):
    """A dataset holds the numbered visits, what their numbers stand for, and the graph."""

    sequences: Sequences
    vocabulary: Vocabulary
    graph: Graph


def training_visits(events: pl.DataFrame, settings: Settings, hold_out: str | None) -> pl.DataFrame:
    """Return the visits in an event table that HGARN should be trained on.

    `hold_out` names a protocol, "stream" or "hgarn", whose held-out visits are left out. With None,
    every visit is returned. Raises RoamcastError if the `hgarn` protocol keeps no user.
    """
    trial = (hgarn_protocol.trial if hold_out == "hgarn" else stream_trial)(events, settings)
    if hold_out == "hgarn" and trial.visits.is_empty():
        raise RoamcastError(
            "--hold-out hgarn needs a user with five weeks at places with 11 visits"
        )
    return trial.visits.filter(~pl.col("held_out")) if hold_out else trial.visits


def number(
    visits: pl.DataFrame,
    config: Config,
    visit_rule: str,
    points: pl.DataFrame | None = None,
    held_out: pl.Expr = _IS_AMONG_LATEST,
) -> Dataset:
    """Number the users, places and activities of some visits, and build the graph over them.

    `visits` has the columns that `visits_in` returns. `visit_rule` names the options that found
    them, and is recorded in the vocabulary. `points` are points of interest, for `with_activities`.
    `held_out` marks the visits for validation.
    Raises RoamcastError if there are too few visits to train on.
    """
    visits = with_activities(visits.sort("user", maintain_order=True), points)
    hour, weekday = slot_and_weekday(pl.col("time"), pl.col("utc_offset_min"), config)
    week = (pl.col("time") // DAY_MS + 3) // 7
    recurs = pl.len().over("key") >= LOCATION_VISITS
    # In production, a place outside the vocabulary has no activity but its visit's category.
    # Training must see such places in the same way.
    visits = visits.with_columns(activity=pl.when(recurs).then("activity").otherwise("category"))
    activities = ["", *visits["activity"].drop_nulls().unique().sort()]
    visits = visits.with_columns(
        pl.col("activity").rank("dense").cast(pl.Int64).fill_null(UNKNOWN),
        hour=hour,
        weekday=weekday,
        recurs=recurs,
        held_out=held_out,
        ends_week=pl.struct("user", week).is_last_distinct() & (week > week.min().over("user")),
    ).with_columns(number=pl.struct(~pl.col("recurs"), "key").rank("dense").cast(pl.Int64))
    if not (visits["held_out"].any() and visits["recurs"].any()):
        raise RoamcastError(
            f"these visits are too few to train on: training needs one user with {HELD_OUT} of "
            "them, and a place that is visited twice"
        )

    locations = (
        visits.filter("recurs")
        .group_by("number")
        .agg(pl.col("place", "key", "lat", "lon", "activity").first())
        .sort("number")
    )
    public = {place_key(*spot): spot[1:] for spot in _crowd_of(visits).public_spots}
    shown = [
        public.get(key) or grid.centre_of_place(*spot)
        for key, *spot in locations.select("key", "place", "lat", "lon").iter_rows()
    ]
    users = visits.group_by("user", maintain_order=True).agg(pl.len(), pl.col("time").max())
    vocabulary = Vocabulary(
        users=["", *users["user"]],
        trained_until_ms=[0, *users["time"]],
        activities=activities,
        locations=["", *locations["place"]],
        keys=[0, *locations["key"]],
        lats=[0.0, *(lat for lat, _ in shown)],
        lons=[0.0, *(lon for _, lon in shown)],
        activity_of=[UNKNOWN, *locations["activity"]],
        is_public=[False, *(key in public for key in locations["key"])],
        visit_rule=visit_rule,
    )
    sequences = Sequences(
        torch.tensor(visits.select("number", "activity", "hour", "weekday").to_numpy(order="c")),
        torch.tensor([0, *users["len"].cum_sum()]),
        torch.tensor(visits["held_out"].to_numpy()),
        torch.tensor(visits["ends_week"].to_numpy()),
    )
    _require_targets(sequences, config)
    if config.explorative and not any(vocabulary.is_public):
        raise RoamcastError(
            "an --explorative model could name no new place, since none has had enough guests to "
            "be public: give a trace of more users, or leave out --explorative"
        )
    layers = graph.build(locations, visits.filter(~pl.col("held_out")), len(activities), config)
    return Dataset(sequences, vocabulary, layers)


def _require_targets(sequences: Sequences, config: Config) -> None:
    """Raise RoamcastError if the settings leave no visit to train on, or none to validate on."""
    if sequences.taught(config).any() and sequences.of_interest(config)[sequences.held_out].any():
        return
    if config.explorative:
        raise RoamcastError(
            "--explorative finds too few moves to a new place of a new category: give a longer "
            "trace, with categories or with --points, or leave out --explorative"
        )
    raise RoamcastError(
        "the settings of the HGARN paper (Tang et al., 2022) need a user with visits in "
        "three different weeks: give a longer trace, or leave out --paper"
    )


def _crowd_of(visits: pl.DataFrame) -> Crowd:
    """Return the crowd that an engine would have after these visits, to tell what is public."""
    crowd, histories = Crowd(), defaultdict[str, History](History)
    learner = Learner(crowd, True, [], Output())
    fields = "user", "place", "lat", "lon", "time", "utc_offset_min", "explored", "key", "left"
    for row in visits.select(fields).iter_rows():
        user, name, lat, lon, since_ms, offset_min, explored, key, left_ms = row
        arrival = Arrival(name, lat, lon, None, since_ms, since_ms, offset_min, explored, key)
        learner.enter(histories[user], arrival, 0.0)
        if left_ms:
            histories[user].depart(left_ms)
    return crowd
