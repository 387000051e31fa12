"""The live map's static files, and the routes that its page polls.

These routes are not part of the public API.
"""

import asyncio
import time
from importlib.resources import files
from itertools import chain, islice

import numpy as np
import orjson
from aiohttp import web

from roamcast.models.geo import localtime
from roamcast.models.history.purpose import profile
from roamcast.models.tracking.tracker import TRACKER
from roamcast.models.units import HOUR_MS, SECOND_MS
from roamcast.stream.engine.stays import own_places, remembered
from roamcast.stream.messages.encoding import encode, to_epoch_ms
from roamcast.web.api import json_reply
from roamcast.web.auth import Refusal
from roamcast.web.outlook_api import whole_number
from roamcast.web.service import Service

FRESH_S = 0.5  # How long one reply about everyone is reused, however many pages are open.
DRAWN_AREAS, OFFERED_PLACES = 1000, 200  # The most areas drawn, and named places in the menu.
# The strip of a user's day reaches this many hours back and ahead, and has this many stays at most.
STRIP_BEHIND_H, STRIP_AHEAD_H, STRIP_STAYS = 6, 18, 40
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}


class LiveMap:
    """The request handlers of the map page."""

    def __init__(self, service: Service, tiles: str) -> None:
        self._service, self._tiles = service, tiles
        self._everyone, self._made_at, self._making = b"", 0.0, asyncio.Lock()
        leaflet = files("xstatic.pkg.leaflet") / "data"
        paths = (
            *(files(__package__) / "static").iterdir(),
            leaflet / "leaflet.js",
            leaflet / "leaflet.css",
        )
        self._files = {path.name: path for path in paths}

    async def file(self, request: web.Request) -> web.Response:
        """Serve one of the page's static files, by default `index.html`."""
        name = request.match_info.get("name", "index.html")
        if name not in self._files:
            raise web.HTTPNotFound
        kind = _TYPES[name.rpartition(".")[2]]
        return web.Response(body=self._files[name].read_bytes(), content_type=kind, charset="utf-8")

    async def everyone(self, request: web.Request) -> web.Response:
        """Reply with users' positions, the process's counters and each model's accuracy."""
        await self._service.watch("predictions", wait=False)
        async with self._making:
            if time.monotonic() - self._made_at > FRESH_S:
                self._everyone, self._made_at = await self._make_everyone(), time.monotonic()
        response = json_reply(self._everyone)
        response.enable_compression()
        return response

    async def user(self, request: web.Request) -> web.Response:
        """Reply with one user's profile, places, forecasts and the outcomes of recent ones.

        The reply is null if the user has made no visit. The id comes as `?id=`, because a browser
        would rewrite an id such as `..` in a path.
        """
        if "id" not in request.query:
            raise Refusal(400, "name a user with ?id=")
        service, user = self._service, request.query["id"]
        history, forecast = await service.history(user), await service.forecast(user)
        if not (history and history.n_visits and forecast):
            return json_reply(None)
        now_ms, subjects = service.now_ms(), await service.subjects([user])
        ahead = [subject.outlook(service.settings, now_ms, STRIP_AHEAD_H) for subject in subjects]
        stays = remembered(user, history, service.settings)
        start_ms = now_ms - STRIP_BEHIND_H * HOUR_MS
        stays = [s for s in stays[-STRIP_STAYS:] if not s.until or to_epoch_ms(s.until) > start_ms]
        _, lat, lon = history.spots[history.here]
        # The zone knows of clock changes, but the events may have given another offset than its.
        is_civil = localtime.utc_offset_min(lat, lon, history.since_ms) == history.utc_offset_min
        return json_reply(
            {
                "profile": profile(history.exploration_ratio),
                "visits": history.n_visits,
                "explorations": history.n_explorations,
                "utc_offset_min": history.utc_offset_min,
                "time_zone": localtime.time_zone(lat, lon).key if is_civil else None,
                "places": orjson.Fragment(encode(own_places(history, service.settings))),
                "forecast": orjson.Fragment(forecast),
                "enroute": orjson.Fragment(await service.enroute(user) or b"null"),
                "stays": orjson.Fragment(encode(stays)),
                "outlook": orjson.Fragment(encode(next(iter(ahead), None))),
                "outcomes": history.outcomes,
            }
        )

    async def areas(self, request: web.Request) -> web.Response:
        """Reply with the loads of the busiest areas `?within_min=`."""
        within_min, fleet = (
            whole_number(request, "within_min", 60),
            await self._service.keeper.fleet(),
        )
        return json_reply(
            encode(fleet.loads.busiest(self._service.now_ms(), within_min, DRAWN_AREAS))
        )

    async def _make_everyone(self) -> bytes:
        positions, summary = await self._service.positions(), self._service.monitor.summary
        trackers = np.concatenate([np.empty(0, TRACKER), *(some.trackers for some in positions)])
        models, named = self._service.broadcast.scores.models, self._service.settings.places
        is_at_a_stay = trackers["staying"] | trackers["presumed"]
        everyone = {
            "users": list(chain.from_iterable(some.names for some in positions)),
            "lat": trackers["lat"].round(5),
            "lon": trackers["lon"].round(5),
            # A user whose last event was a check-in has no cluster of fixes, so its weight is 0.
            # They are shown as staying.
            "staying": (is_at_a_stay | (trackers["here"]["weight"] == 0)).astype(np.uint8),
            "latest_ms": int(trackers["time_ms"].max(initial=0)),
            "clock_ms": int(time.monotonic() * SECOND_MS),
            "events": summary.events,
            "forecasts": summary.forecasts + summary.enroute,
            "rejections": dict(summary.rejections),
            "models": {
                name: {
                    "moves": score.moves,
                    "place": score.place.get(),
                    "decision": score.decision.get(),
                    "falling": score.is_falling,
                }
                for name, score in models.items()
            },
            "places": list(islice(named.by_name, OFFERED_PLACES)) if named else [],
            "tiles": self._tiles,
        }
        return orjson.dumps(everyone, option=orjson.OPT_SERIALIZE_NUMPY)
