"""The options of the discoveries network: public places that are not among the user's own.

Each is a possible target of an exploration. One more option stands for anywhere else, and has
only the features that do not describe a place. `situation.py` explains the words that the
definitions of the features use.
"""

import numpy as np

from roamcast.models.adaptive.network import feature_dtype
from roamcast.models.adaptive.situation import (
    MOMENT_FEATURES,
    STEADILY,
    Situation,
    closeness,
    length_m,
    loyalty,
    offset_m,
    set_category_features,
    set_moment_features,
    share,
    timeliness,
)
from roamcast.models.crowd.crowd import LANES, CrowdTables
from roamcast.models.crowd.tiles import MOST_VISITED, NEWEST, TILE_PLACES, TILE_SIDES_M, tile_key
from roamcast.models.geo import grid
from roamcast.models.jit import f32, i64, jit_inline, jit_inner
from roamcast.models.tables import Array, bucket, find, top, total
from roamcast.models.units import DAY_MS, HOUR_MS

OPTIONS = 48  # The most places that the network scores.
# Candidates are sought around here, and around this many "haunts": the user's likeliest places.
HAUNTS = 3
# The most candidates that the crowd's tiles can supply.
POOL = TILE_PLACES * (8 * len(TILE_SIDES_M) + 2 * HAUNTS)
_KINDS = 256  # The number of buckets into which the categories of a user's visits are hashed.
# The rows of the array `around`, which has a column for each option.
_EAST, _NORTH, _BLOCK, _DISTRICT, _ROAMS, _NEAREST = range(6)
DISCOVERY_FEATURES = feature_dtype(
    elsewhere="255 for the option that stands for anywhere else.",
    visitors="Number of users who have visited the place.",
    loyalty="The crowd's repeat visits per visitor to the place, times 4.",
    timely="How usual this time is for the crowd's arrivals at the place, from 0 to 40.",
    hours="Up to 4 recent first visits to the place, each counting 16 now and 4 after 3 hours.",
    days="The same visits, each counting 16 now and 4 after 3 days.",
    weeks="The same visits, each counting 8 now and 2 after 30 days.",
    crowd_moves="The crowd's moves from here to the place: 4 per exploration and 1 per return.",
    crowd_share="`crowd_moves` as a percentage of its sum over all of the options.",
    distance="Distance from here, in units of 50 m.",
    speed="Distance over the time since arrival plus 5 minutes, in units of 50 m a minute.",
    usual_step="Per cent of the user's explorations after a similar wait that went about as far.",
    on_the_way="`closeness` of the place to the user's previous one (500 m), times 30.",
    block="The user's visits around the place (300 m), with a half-life of 25 visits, times 8.",
    district="The same as `block` over a wider area (1.5 km), but times 2.",
    roams="Per cent of the user's explorations that ended around the place (1.5 km).",
    nearest="Number of the user's own places around the place (300 m), times 8.",
    kind_liked="Per cent of the user's visits that were in the place's category.",
    kind_explored="Per cent of the user's explorations that were in the place's category.",
    kind_timely="The same as `timely`, for all places of the place's category.",
    kind_sequel="Per cent of the crowd's visits in the current category that led to the place's.",
    kind_loyalty="The crowd's repeat visits per visitor in the place's category, times 4.",
    **MOMENT_FEATURES,
    here_known="The user's moves from here, as a weighted count.",
    here_visitors="Number of users who have visited the current place.",
    stride="Typical length of an exploration after a similar wait, in units of roughly 100 m.",
)


@jit_inner
def options(
    places: Array, visits: Array, crowd: CrowdTables, now: Situation, haunts: Array
) -> tuple[Array, Array]:
    """Return the crowd's rows of the likeliest new places, and their `DISCOVERY_FEATURES`.

    The features have one more row, at the end, for anywhere else. `haunts` holds the rows of the
    user's likeliest places, best first. A rough score, `promise`, chooses up to `OPTIONS` places
    by their popularity, their distance and the crowd's moves to them from here.
    """
    pool, moves_to = _pool(places, crowd, now, haunts[:HAUNTS])
    east_m, north_m = np.zeros(len(pool), np.float32), np.zeros(len(pool), np.float32)
    appeal, pull = np.zeros(len(pool), np.float32), np.zeros(len(pool), np.float32)
    promise = np.zeros(len(pool))
    for i, row in enumerate(pool):
        place = crowd.places[row]
        east_m[i], north_m[i] = offset_m(now, place.lat, place.lon)
        lately = f32(0)
        for lane in range(LANES):
            lately += _recency(now.time_ms - place.latest_ms[lane], 3 * DAY_MS)
        appeal[i] = place.visitors + 15 * lately
        # The place's key settles ties, since the pool's order depends on that of the crowd's rows.
        promise[i] = 1 + (place.key & 0xFFFFFF) * 1e-15
    _attract(pull, east_m, north_m, f32(0), f32(0), f32(1))
    for haunt in haunts[:HAUNTS]:
        _attract(pull, east_m, north_m, now.east_m[haunt], now.north_m[haunt], f32(0.15))
    for i in range(len(pool)):
        promise[i] *= appeal[i] * (0.002 + pull[i]) + 3 * moves_to[i]
    rows = top(promise, i64(OPTIONS))
    moves = np.zeros(len(rows))
    for i, at in enumerate(rows):
        rows[i], moves[i] = pool[at], moves_to[at]
    return rows, _describe(places, visits, crowd, now, rows, moves)


@jit_inline
def _recency(ago_ms: int, scale_ms: int) -> float:
    """Return a weight that is 1 for an event at this moment, and a half at `scale_ms` from it."""
    # `ago_ms` can be negative: a training step looks back on a moment that the crowd has passed.
    return f32(scale_ms) / f32(scale_ms + abs(ago_ms))


@jit_inline
def _attract(
    pull: Array, east_m: Array, north_m: Array, east: float, north: float, mass: float
) -> None:
    """Add up to `mass` to each candidate's `pull`, by its closeness to the point `east, north`."""
    for i in range(len(pull)):
        x, y = east_m[i] - east, north_m[i] - north
        pull[i] += mass / (f32(1) + (x * x + y * y) * f32(400.0**-2))


@jit_inner
def _pool(places: Array, crowd: CrowdTables, now: Situation, haunts: Array) -> tuple[Array, Array]:
    """Return the crowd's rows of all candidates, and the crowd's moves to each from here.

    A candidate is a public place, not among the user's own, that someone has moved to from here
    or that a nearby tile lists. A return counts as a quarter of a move.
    """
    pool, moves_to = np.zeros(len(crowd.moves) + POOL, np.int64), np.zeros(len(crowd.moves) + POOL)
    marked = np.zeros(len(crowd.places) // 8 + 1, np.uint8)
    for i in range(len(places)):
        row = find(crowd.place_slots, places[i].key)
        if row >= 0:
            _mark(marked, row)
    n = 0
    for move in crowd.moves:
        if crowd.places[move.target].is_public and _mark(marked, move.target):
            pool[n], moves_to[n] = move.target, move.explorations + 0.25 * move.returns
            n += 1
    for side_m in TILE_SIDES_M:
        # Search the four tiles that meet at the nearest corner, so that no edge hides a neighbour.
        half = 0.5 * side_m / grid.M_PER_DEGREE
        for corner in range(4):
            lat = min(max(now.lat + (half if corner & 1 else -half), -90.0), 90.0)
            east = min(half / now.shrink, 180.0)
            lon = grid.wrap(now.lon + (east if corner & 2 else -east))
            n = _gather(crowd, tile_key(lat, lon, side_m), side_m > 2000, marked, pool, n)
    for haunt in haunts:
        for side_m in TILE_SIDES_M[:2]:
            key = tile_key(places[haunt].lat, places[haunt].lon, side_m)
            n = _gather(crowd, key, False, marked, pool, n)
    return pool[:n], moves_to[:n]


@jit_inline
def _mark(marked: Array, row: int) -> bool:
    """Set a row's bit in `marked`, and tell whether it was clear before."""
    fresh = not marked[row >> 3] & 1 << (row & 7)
    marked[row >> 3] |= 1 << (row & 7)
    return fresh


@jit_inline
def _gather(crowd: CrowdTables, key: int, latest: bool, marked: Array, pool: Array, n: int) -> int:
    """Add a tile's most visited places to the `n` in `pool`, and return the new number.

    With `latest`, add the places that the tile lists as `NEWEST` too.
    """
    tile = find(crowd.tile_slots, key)
    if tile >= 0:
        for by in range(MOST_VISITED, NEWEST + latest):
            for rank in range(TILE_PLACES):
                row = crowd.tiles[tile, by, rank]
                if row >= 0 and _mark(marked, row):
                    pool[n] = row
                    n += 1
    return n


@jit_inner
def _describe(
    places: Array, visits: Array, crowd: CrowdTables, now: Situation, rows: Array, moves_to: Array
) -> Array:
    """Return `DISCOVERY_FEATURES` for each of the crowd's `rows`, and then for anywhere else."""
    n, east_m, north_m = len(visits), now.east_m, now.north_m
    liked, explored = np.zeros(_KINDS, np.float32), np.zeros(_KINDS, np.float32)
    frequents, roams = np.zeros(len(places) + 1, np.float32), np.zeros(len(places) + 1, np.float32)
    steps = np.zeros(32, np.float32)  # These count explorations by the `_octave` of their length.
    explorations = stride = f32(0)
    for i in range(n):
        like, kind = now.past[i], bucket(visits[i].category, _KINDS)
        liked[kind] += like.weight
        frequents[like.place] += STEADILY[n - 1 - i]
        if visits[i].explored:
            explored[kind] += like.weight
            roams[like.place] += like.weight
            explorations += like.weight
            if min(like.place, like.origin) >= 0:
                east, north = east_m[like.place], north_m[like.place]
                step = _octave(east - east_m[like.origin], north - north_m[like.origin])
                steps[step] += like.wait
                stride += like.wait * step
    all_steps, all_moves = total(steps), total(moves_to)
    previous = now.past[-1].origin if now.past[-1].origin >= 0 else now.here
    here = find(crowd.place_slots, places[now.here].key)

    described: Array = np.zeros(len(rows) + 1, DISCOVERY_FEATURES)
    described[-1].elsewhere = 255
    stride = 2 ** (stride / (all_steps + 0.1))
    for option in described:
        option.here_known, option.stride = now.totals[0].here, stride
        option.here_visitors = crowd.places[here].visitors if here >= 0 else 0
        set_moment_features(option, now)
    # Each of the user's places is weighed against all options at once, which uses vector units.
    around = np.zeros((_NEAREST + 1, OPTIONS), np.float32)
    for i, row in enumerate(rows):
        place = crowd.places[row]
        around[_EAST, i], around[_NORTH, i] = offset_m(now, place.lat, place.lon)
    for j in range(len(places)):
        own_east, own_north, frequent, roamed = east_m[j], north_m[j], frequents[j], roams[j]
        for i in range(OPTIONS):
            east, north = around[_EAST, i] - own_east, around[_NORTH, i] - own_north
            close, wider = closeness(east, north, 300.0), closeness(east, north, 1500.0)
            around[_BLOCK, i] += close * frequent
            around[_DISTRICT, i] += wider * frequent
            around[_ROAMS, i] += wider * roamed
            around[_NEAREST, i] += close
    for i, row in enumerate(rows):
        option, place = described[i], crowd.places[row]
        option.visitors = place.visitors
        option.loyalty = loyalty(place)
        option.timely = timeliness(place, now)
        for lane in range(LANES):
            ago_ms = now.time_ms - place.latest_ms[lane]
            option.hours += f32(16) * _recency(ago_ms, 3 * HOUR_MS) ** 2
            option.days += f32(16) * _recency(ago_ms, 3 * DAY_MS) ** 2
            option.weeks += f32(8) * _recency(ago_ms, 30 * DAY_MS) ** 2
        option.crowd_moves, option.crowd_share = 4 * moves_to[i], share(moves_to[i], all_moves)

        east, north = around[_EAST, i], around[_NORTH, i]
        option.distance = length_m(east, north) / 50
        option.speed = option.distance / (now.waited_min + 5)
        option.usual_step = share(steps[_octave(east, north)], all_steps)
        option.on_the_way = 30 * closeness(
            east - east_m[previous], north - north_m[previous], 500.0
        )
        option.block, option.district = 8 * around[_BLOCK, i], 2 * around[_DISTRICT, i]
        option.nearest = 8 * around[_NEAREST, i]
        option.roams = share(around[_ROAMS, i], explorations)

        set_category_features(option, place.category, crowd, now)
        if place.category:
            kind = bucket(place.category, _KINDS)
            option.kind_liked = share(liked[kind], now.totals[0].weight)
            option.kind_explored = share(explored[kind], explorations)
    return described


@jit_inline
def _octave(east_m: float, north_m: float) -> int:
    """Return 0 for an offset under about 170 m, and roughly one more for each doubling of it."""
    bits = np.float32(1 + (east_m * east_m + north_m * north_m) / 100**2).view(np.int32)
    return int((bits >> 23) - 127) // 2
