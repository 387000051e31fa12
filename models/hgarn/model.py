"""This module defines the network of the HGARN paper (Tang et al., 2022), and cites its equations.

A visit is four integers: place, activity, hour slot and weekday. A location is a place that has an
embedding of its own, and its number is below the number of locations. A place with any higher
number is known to its user alone, and is embedded as UNKNOWN. A window is a user's latest visits,
oldest first.

In the shapes of tensors, B counts users, T the visits read of each, N the forecasts, and W the
visits in a window.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from roamcast.models.hgarn.attention import Edges, GraphAttention
from roamcast.models.hgarn.config import Config

type Times = Any  # An integer, or a whole column of them.

UNKNOWN = 0  # User, location and activity 0 stand for all those that training did not meet.
NOTHING = -1  # This place pads a window that reaches back before the user's first visit.
PLACE, ACTIVITY, HOUR, WEEKDAY = range(4)  # The positions of a visit's four integers.
HOUR_SLOTS, WEEKDAYS = 12, 7
RULED_OUT = -40.0  # Adding this to a logit leaves its location next to no chance.

# The names of the `HGARN.tables` that each encoder reads, in order (equations 12 and 13).
LOCATION_INPUTS = ("user", "hour", "weekday", "location", "activity_graph", "location_graph")
ACTIVITY_INPUTS = ("user", "hour", "weekday", "activity", "activity_graph")


class Graph(NamedTuple):
    """The hierarchical graph has three layers of edges, and roamcast adds `groups`.

    In `localized` and `activities`, the activities are numbered first, and the locations or twins
    to which they attend come after. An activity's twin is a node that sums up its locations.
    """

    # A^L links each location to those near it (equation 2).
    locations: Edges
    # A^LC' links each activity to its locations (equation 6).
    localized: Edges
    # A^CC' links each activity to those done at the same hours, and to its twin (equation 10).
    activities: Edges
    # Each location is linked to one group of each kind that `Discovery` describes.
    groups: Edges


class HGARN(nn.Module):
    """The network has embeddings, graph attention, two LSTM encoders and a linear decoder.

    One encoder is for locations and the other for activities. `users` is the number of user
    embeddings, including that of UNKNOWN.
    """

    def __init__(self, config: Config, users: int, graph: Graph) -> None:
        super().__init__()
        self.config = c = config
        self.graph = graph  # It stays on the CPU, and a batch takes only the edges that it needs.
        self.n_locations = locations = len(graph.locations.offsets) - 1
        self.n_activities = activities = len(graph.activities.offsets) - 1
        shapes = {
            "user": (users, c.user),
            "hour": (HOUR_SLOTS, c.hour),
            "weekday": (WEEKDAYS, c.weekday),
            "location": (locations, c.embedding),
            "activity": (activities, c.embedding),
        }
        self.embeddings = nn.ParameterDict(
            {name: torch.randn(shape) for name, shape in shapes.items()}
        )
        if c.location_graph:
            self.gat_l = GraphAttention(c, c.graph)
        if c.activity_graph:
            self.gat_lc = GraphAttention(c, c.embedding)
            self.gat_c = GraphAttention(c, c.graph)

        shared = c.user + c.hour + c.weekday + c.embedding + c.graph * c.activity_graph
        self.location_encoder = nn.LSTM(shared + c.graph * c.location_graph, c.hidden)
        self.activity_encoder = nn.LSTM(shared, c.hidden)
        self.mlp_c = nn.Linear(c.hidden, activities)
        self.mlp_h = nn.Linear(2 * c.hidden, c.hidden)
        self.mlp_l = nn.Linear(c.hidden + activities, locations)
        if c.residual:
            self.mlp_r = nn.Linear(c.hidden, locations)
        self.dropout = nn.Dropout(c.dropout)
        for name, parameter in self.named_parameters():
            if "bias" in name:
                nn.init.zeros_(parameter)
            elif "weight_ih" in name:
                nn.init.xavier_uniform_(parameter)
            elif "weight_hh" in name:
                nn.init.orthogonal_(parameter)
        self.recall = Recall(c) if c.recall else None
        self.discovery = Discovery(c, graph.groups) if c.discovery else None

    def tables(self, locations: Tensor) -> dict[str, Tensor]:
        """Return the embeddings and the graph's representations, by name.

        The tables of locations have a row for each of `locations` only, in that order.
        """
        tables = dict(self.embeddings.items())
        tables["location"] = self.embeddings["location"][locations]
        if self.config.location_graph:  # This is equation 8.
            e_l = self.embeddings["location"]
            tables["location_graph"] = self.gat_l(e_l, self.graph.locations, locations)
        if self.config.activity_graph:  # This is equation 11.
            tables["activity_graph"] = self.gat_c(*self.activity_layer())
        return tables

    def activity_layer(self) -> tuple[Tensor, Edges, Tensor]:
        """Return the arguments of `gat_c`: node features, edges and the nodes to compute.

        The nodes are the activities, followed by a twin for each, which is made by attending to its
        locations (equation 9).
        """
        e_c, e_l = self.embeddings["activity"], self.embeddings["location"]
        every = torch.arange(self.n_activities, device=e_c.device)
        twins = self.gat_lc(torch.cat([e_c, e_l]), self.graph.localized, every)
        return torch.cat([e_c, twins]), self.graph.activities, every

    def forward(self, users: Tensor, visits: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Encode the visits [T, B, 4] of users [B], starting from a state [4, B, hidden].

        This is equations 14 to 16. Return both encoders' outputs side by side, [T, B, 2 * hidden],
        and the state after the last visit. A state holds the hidden and cell state of the location
        encoder, and then those of the activity encoder.
        """
        locations, row = location_of(visits[..., PLACE], self.n_locations).unique(
            return_inverse=True
        )
        tables = self.tables(locations)
        rows = rows_of(users.expand(visits.shape[:2]), row, visits)
        outputs, states = [], []
        for encoder, names, (h, c) in (
            (self.location_encoder, LOCATION_INPUTS, state[:2]),
            (self.activity_encoder, ACTIVITY_INPUTS, state[2:]),
        ):
            x = torch.cat(
                [nn.functional.embedding(rows[n], tables[n]) for n in names if n in tables], -1
            )
            output, after = encoder(self.dropout(x), (h[None], c[None]))
            outputs.append(output)
            states += after
        return torch.cat(outputs, -1), torch.cat(states)

    def decode(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """Turn encoder outputs [N, 2 * hidden] into logits of the next location and activity.

        These are equations 18 and 17. The decoder is linear, which `Scorer` relies on.
        """
        h = self.dropout(h)
        h_l, h_c = h.chunk(2, -1)
        activities = self.mlp_c(h_c)
        locations = self.mlp_l(torch.cat([self.mlp_h(h), activities], -1))
        if self.config.residual:
            locations = torch.lerp(locations, self.mlp_r(h_l), self.config.residual)
        return locations, activities


def slot_and_weekday(time_ms: Times, utc_offset_min: Times, config: Config) -> tuple[Times, Times]:
    """Return the two-hour slot of the day and the weekday (Monday is 0) of a time or a column.

    They are in local time if `config.local_time` is set, and otherwise in UTC.
    """
    minutes = time_ms // 60_000 + utc_offset_min * int(config.local_time)
    return minutes // (24 * 60 // HOUR_SLOTS) % HOUR_SLOTS, (minutes // (24 * 60) + 3) % WEEKDAYS


def location_of(places: Tensor, n_locations: int) -> Tensor:
    """Return the places with UNKNOWN in the stead of each that is not a location."""
    return places.where((places >= 0) & (places < n_locations), UNKNOWN)


def rows_of(users: Tensor, locations: Tensor, visits: Tensor) -> dict[str, Tensor]:
    """Return, for each of the `HGARN.tables` by name, the row that each visit reads."""
    return {
        "user": users,
        "hour": visits[..., HOUR],
        "weekday": visits[..., WEEKDAY],
        **dict.fromkeys(("location", "location_graph"), locations),
        **dict.fromkeys(("activity", "activity_graph"), visits[..., ACTIVITY]),
    }


class Recall(nn.Module):
    """Recall estimates the chance that the user repeats one of their latest visits, and which.

    It is roamcast's first addition to the network. The decoder of the HGARN paper has to learn by
    heart where each user goes, and so cannot name a place that they have taken up since training.
    Recall points at a visit in the window instead.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        age = torch.arange(config.window).flip(0)
        self.by_age = nn.Parameter(-0.5 * (age + 4.0).log())
        self.by_hour = nn.Parameter(torch.zeros(HOUR_SLOTS, 2 * HOUR_SLOTS))
        self.by_weekday = nn.Parameter(torch.zeros(WEEKDAYS, WEEKDAYS))
        self.by_likeness = nn.Parameter(torch.tensor([1.0, 0.5, 0.3, -0.5, 0.0, 0.0]))
        # With discovery the decoder knows nothing of returns, so its opinion of them is not read.
        self._decoded_scale = 0.0 if config.discovery else 0.25
        self.decoder_instead = nn.Linear(2 * config.hidden, 1)

    def forward(self, h: Tensor, window: Tensor, decoded: Tensor) -> Tensor:
        """Return log-probabilities [N, W + 1] of repeating each visit, or of using the decoder.

        `h` holds the encoders' outputs, and `window` is [N, W, 4]. `decoded` [N, W] holds the
        decoder's log-probability of the place of each visit in the window.
        """
        place, activity, hour, weekday = window.unbind(-1)
        same = place == place[:, -1:]
        follows = _before(same)
        likeness = [
            follows,
            follows & _before(_before(place == place[:, -2:-1])),
            _before(activity == activity[:, -1:]),
            same,
            place == place[:, -2:-1],
            decoded.detach() * self._decoded_scale,
        ]
        at_this_hour = self.by_hour[hour[:, -1]]
        scores = (
            self.by_age
            + at_this_hour.gather(1, hour)
            + at_this_hour.gather(1, HOUR_SLOTS + _before(hour))
            + self.by_weekday[weekday[:, -1]].gather(1, weekday)
            + sum(weight * sign for weight, sign in zip(self.by_likeness, likeness, strict=True))
        ).masked_fill(place == NOTHING, -1e4)
        return torch.cat([scores, self.decoder_instead(h)], -1).log_softmax(-1)


class Discovery(nn.Module):
    """Discovery confines the decoder to new places, and favours those that are like the user's.

    It is roamcast's second addition to the network, and leaves the window's places to `Recall`. A
    decoder that is trained on returns learns each user's by heart, and little of explorations.

    Each location is in several groups: that of its activity, and the grid cells of a few sizes that
    hold it. A group's score follows from how many visits in the window it has, and from whether it
    has the latest. Unlike the decoder's weights, that carries over from one location to another.
    """

    groups: Tensor

    def __init__(self, config: Config, groups: Edges) -> None:
        super().__init__()
        table = groups.sources.long().view(len(groups.offsets) - 1, -1)
        self.register_buffer("groups", table, persistent=False)
        self._n_groups = int(table.max()) + 1
        self.weigh = nn.Linear(2 * config.hidden, 3 * table.shape[1])
        for parameter in self.weigh.parameters():
            nn.init.zeros_(parameter)

    def forward(self, h: Tensor, window: Tensor) -> Tensor:
        """Return what to add to the decoder's logit of each location, [N, locations]."""
        places = window[..., PLACE]
        locations = location_of(places, len(self.groups))
        groups = self.groups[locations]  # [N, W, kinds]
        known = (places != NOTHING)[..., None].expand_as(groups).to(h.dtype)
        blank = h.new_zeros(len(h), self._n_groups)
        visits = blank.scatter_add(1, groups.flatten(1), known.flatten(1))
        visits = visits.gather(1, groups.flatten(1)).view_as(groups).clamp(min=1)
        for_any, for_more, for_latest = self.weigh(h)[:, None].chunk(3, -1)
        # Each visit brings an equal part of its group's score.
        parts = known * (for_any + for_more * visits.log()) / visits
        parts = parts + nn.functional.pad(for_latest, (0, 0, places.shape[1] - 1, 0))
        scores = blank.scatter_add(1, groups.flatten(1), parts.flatten(1))
        summed = nn.functional.embedding_bag(self.groups, scores.T.contiguous(), mode="sum").T
        return summed.scatter_add(1, locations, RULED_OUT * (locations != UNKNOWN).to(h.dtype))


def _before(values: Tensor) -> Tensor:
    """Return, for each visit in a window, the value of the visit before it, or 0 for the first."""
    return nn.functional.pad(values, (1, -1))
