"""The part of the HTTP API that answers questions with a horizon."""

from aiohttp import web

from roamcast.models.history.labels import HOME
from roamcast.stream.fleet.personal import HOURS, WITHIN_MIN, Subject
from roamcast.stream.messages.encoding import encode
from roamcast.web.api import NO_VISIT, json_reply, page_size
from roamcast.web.auth import Refusal
from roamcast.web.service import Service


class OutlookApi:
    """The request handlers about users' outlooks and the fleet. Access has been checked."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def outlook(self, request: web.Request) -> web.Response:
        """Reply with where the user will be at each half hour of the next `?hours=`."""
        service, subject = self._service, await self._subject(request)
        hours = whole_number(request, "hours", HOURS)
        return json_reply(encode(subject.outlook(service.settings, service.now_ms(), hours)))

    async def eta(self, request: web.Request) -> web.Response:
        """Reply with when the user will reach `?place=`, and the chance of it `?within_min=`."""
        if "place" not in request.query:
            raise Refusal(400, "name a place with ?place=, such as ?place=home")
        service, subject = self._service, await self._subject(request)
        asked = request.query["place"], whole_number(request, "within_min", WITHIN_MIN)
        if found := subject.time_to(service.settings, service.now_ms(), *asked):
            return json_reply(encode(found))
        why = (
            "has not been seen to spend a night"
            if asked[0] == HOME
            else "has none with that id or label"
        )
        raise Refusal(404, f"no such place is known: the user {why}")

    async def users(self, request: web.Request) -> web.Response:
        """Reply with a page of all users."""
        paging, fleet = _paging(request), await self._service.keeper.fleet()
        return json_reply(encode(fleet.users(self._service.now_ms(), *paging)))

    async def places(self, request: web.Request) -> web.Response:
        """Reply with a page of the places that users are at or may go to."""
        paging, fleet = _paging(request), await self._service.keeper.fleet()
        return json_reply(encode(fleet.places(self._service.now_ms(), *paging)))

    async def arrivals(self, request: web.Request) -> web.Response:
        """Reply with a page of those who may arrive at the place `?within_min=`."""
        asked = whole_number(request, "within_min", WITHIN_MIN), *_paging(request)
        fleet, place = await self._service.keeper.fleet(), request.match_info["place"]
        if found := fleet.arrivals(place, self._service.now_ms(), *asked):
            return json_reply(encode(found))
        raise Refusal(404, "no place has this id or label, among those that users are likely at")

    async def areas(self, request: web.Request) -> web.Response:
        """Reply with a page of the areas' loads `?within_min=`."""
        asked = whole_number(request, "within_min", WITHIN_MIN), *_paging(request)
        fleet = await self._service.keeper.fleet()
        return json_reply(encode(fleet.loads.page(self._service.now_ms(), *asked)))

    async def _subject(self, request: web.Request) -> Subject:
        for subject in await self._service.subjects([request.match_info["user"]]):
            return subject
        raise Refusal(404, NO_VISIT)


def whole_number(request: web.Request, name: str, default: int) -> int:
    """Return the whole number in a query parameter, or a default if the request has none."""
    try:
        return int(request.query.get(name, default))
    except ValueError:
        raise Refusal(400, f"`{name}` must be a whole number") from None


def _paging(request: web.Request) -> tuple[str, int]:
    return request.query.get("after", ""), page_size(request)
