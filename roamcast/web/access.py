"""Where the server listens, and who may use it. Light to import."""

import ipaddress
import os
import secrets
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from roamcast.models.errors import RoamcastError

PORT = 6066
SPARE_PORTS = 100
TILES = "https://tile.openstreetmap.org/{z}/{x}/{y}.png"
_NAMES = "ROAMCAST_TOKEN", "ROAMCAST_POST_TOKEN"


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    port: int | None = None
    token: str | None = None  # for everything
    post_token: str | None = None  # for posting alone
    tiles: str = TILES  # asked only once someone switches them on

    def __post_init__(self) -> None:
        if not (self.has_tokens or is_loopback(self.host)):
            raise RoamcastError(
                f"on {self.host or 'every address'}, anyone could read where users are: "
                "set ROAMCAST_TOKEN, or pass --token-file FILE to have tokens made"
            )
        if self.token and self.token == self.post_token:
            raise RoamcastError("the token for posting must differ from the one that can read")
        if not (self.tiles.startswith(("http://", "https://")) and "{z}" in self.tiles):
            raise RoamcastError(f"--tiles-url must be a URL such as {TILES}")

    @property
    def has_tokens(self) -> bool:
        return bool(self.token or self.post_token)


@lru_cache
def is_loopback(host: str) -> bool:
    try:
        # Not ::ffff:127.0.0.1, to which browsers do not say which site a request is from.
        address = ipaddress.ip_address(host)
        return address.is_loopback and not getattr(address, "ipv4_mapped", None)
    except ValueError:
        return host == "localhost"


def tokens_in(path: Path) -> list[str | None]:
    """The full token and the one for posting. Whoever comes first makes the file."""
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # for its owner only
                draft.writelines(f"{name}={secrets.token_urlsafe(24)}\n" for name in _NAMES)
                draft.flush()
                os.link(draft.name, path)
    except FileExistsError:
        pass
    except OSError as error:
        raise RoamcastError(f"cannot make {path}: {error.strerror}") from None
    try:
        lines = path.read_text("utf-8-sig").split()
    except (OSError, UnicodeError) as error:
        raise RoamcastError(f"cannot read {path}: {error}") from None
    found = {name: value.strip("'\"") for name, _, value in (x.partition("=") for x in lines)}
    if not any(map(found.get, _NAMES)):
        raise RoamcastError(f"{path} must have a line {_NAMES[0]}=…; delete it to have one made")
    return list(map(found.get, _NAMES))
