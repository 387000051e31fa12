"""The settings for where the server listens and who may use it.

This module imports no heavy library, because the command line loads it for `--help`.
"""

import ipaddress
import os
import secrets
import tempfile
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import sha256
from pathlib import Path

from roamcast.models.errors import RoamcastError

PORT = 6066
SPARE_PORTS = 100  # How many ports, from `PORT` on, are tried in search of a free one.
TILES = "https://tile.openstreetmap.org/{z}/{x}/{y}.png"
_NAMES = "ROAMCAST_TOKEN", "ROAMCAST_POST_TOKEN"


@dataclass(frozen=True)
class Access:
    """The server's address, its tokens and the source of its map tiles.

    Raises `RoamcastError` for two equal tokens, or for a tile URL that is not a template.
    """

    host: str = "127.0.0.1"
    port: int | None = None
    token: str | None = None  # The token that allows every request.
    post_token: str | None = None  # The token that allows only posting events.
    tiles: str = TILES  # The URL of street tiles, fetched only if a viewer turns them on.
    # The hashes of the two tokens that a server was last started with, for those not given now.
    remembered: tuple[str, str] = ("", "")

    def __post_init__(self) -> None:
        if self.has_tokens and len(set(self.hashes)) == 1:
            raise RoamcastError(
                "--post-token must differ from --token, which can also read users' data"
            )
        if not (self.tiles.startswith(("http://", "https://")) and "{z}" in self.tiles):
            raise RoamcastError(f"--tiles-url must be a URL such as {TILES}")

    def refuse_open_host(self) -> None:
        """Raise `RoamcastError` for a host other than loopback, unless there is a token."""
        if not (self.has_tokens or is_loopback(self.host)):
            raise RoamcastError(
                f"on {self.host or 'every address'}, anyone could read where users are: "
                "set ROAMCAST_TOKEN, or pass --token-file FILE to have tokens made"
            )

    @cached_property
    def hashes(self) -> tuple[str, str]:
        """The hashes of the full token and of the token for posting, each empty if not set."""
        full, posting = self.remembered
        return hash_of(self.token) or full, hash_of(self.post_token) or posting

    @property
    def has_tokens(self) -> bool:
        """Whether either token is set, so that requests must carry one."""
        return any(self.hashes)


def hash_of(token: str | None) -> str:
    """Return the hash by which a token is stored and compared, or "" if there is no token."""
    return sha256(token.encode(errors="replace")).hexdigest() if token else ""


@lru_cache
def is_loopback(host: str) -> bool:
    """Tell whether a host is `localhost` or a loopback address."""
    try:
        # An IPv4-mapped address such as ::ffff:127.0.0.1 does not count, because browsers do not
        # tell it which site a request comes from.
        address = ipaddress.ip_address(host)
        return address.is_loopback and not getattr(address, "ipv4_mapped", None)
    except ValueError:
        return host == "localhost"


def tokens_in(path: Path) -> list[str | None]:
    """Return the full token and the posting token from a file, with None for a missing one.

    If the file does not exist, it is created with random tokens. When several processes race to
    create it, the first wins and all read the same tokens. Raises `RoamcastError` if the file
    cannot be created or read, or holds no token.
    """
    try:
        if not path.exists():
            # Only its owner can read a temporary file, and the link keeps that permission.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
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
