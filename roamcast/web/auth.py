"""The checks on a request: that no other site's page made it, and that it has the right token."""

import secrets
from base64 import b64decode
from contextlib import suppress
from typing import Literal
from urllib.parse import urlsplit

from aiohttp import web

from roamcast.web.access import Access, hash_of, is_loopback

# The right that a route requires. "read" is full access, which includes erasing users.
Right = Literal["none", "post", "read"]


class Refusal(Exception):
    """An error that the server turns into a JSON reply with this HTTP status and message."""

    def __init__(self, status: int, why: str) -> None:
        self.status, self.why = status, why


def check(request: web.Request, right: Right, access: Access) -> None:
    """Raise `Refusal` unless the request may use a route that requires `right`."""
    # This stops DNS rebinding: a page whose host name has been pointed at this address would
    # otherwise pass as the same origin.
    if not access.has_tokens and not is_loopback(_split(f"//{request.host}")[0]):
        raise Refusal(403, "without a token, this server answers only as localhost")
    if right == "none":
        return
    if _is_from_another_site(request):
        raise Refusal(403, "requests from other sites' pages are refused")
    if may_read(request, access):
        return
    if not _matches(_token(request), access.hashes[1]):
        raise Refusal(401, "a token is needed: send it as `Authorization: Bearer TOKEN`")
    if right != "post":
        raise Refusal(403, "this token can only post")


def may_read(request: web.Request, access: Access) -> bool:
    """Tell whether the request has full access: it has the full token, or no token is set."""
    return not access.has_tokens or _matches(_token(request), access.hashes[0])


def basic_auth(request: web.Request) -> tuple[str, str]:
    """Return the login and password of basic authentication, which are empty if there is none."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            login, _, password = b64decode(value.strip(), validate=True).decode().partition(":")
            return login, password
    return "", ""


def _is_from_another_site(request: web.Request) -> bool:
    """Tell whether a browser made the request for a page of another site.

    `Origin` alone is not enough: images and links send none, and a fix can be posted with a GET.
    """
    headers = request.headers
    if site := headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    page = headers.get("Origin") or headers.get("Referer")
    return page is not None and _split(page)[1] != request.host.lower()


def _split(url: str) -> tuple[str, str]:
    """Return a URL's host without and with its port, or two empty strings if it is malformed."""
    try:
        parts = urlsplit(url.lower())
    except ValueError:
        return "", ""
    return parts.hostname or "", parts.netloc


def _token(request: web.Request) -> str:
    """Return the token from the bearer header, else `?token=`, else the basic password.

    Some tracking apps can send only a password, and others can only be given a URL.
    """
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip()
    return request.query.get("token") or basic_auth(request)[1]


def _matches(given: str, token_hash: str) -> bool:
    """Tell whether a token is set and `given` has its hash, comparing in constant time."""
    return bool(token_hash) and secrets.compare_digest(hash_of(given), token_hash)
