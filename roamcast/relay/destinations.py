"""The relay's settings, and the checks on them.

This module imports no heavy library, because the command line loads it for `--help`.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from roamcast.models.errors import RoamcastError

MAX_WITHIN_MIN = 1440
_BASE64 = "[A-Za-z0-9+/]"


class Watch(NamedTuple):
    """A place, by its id or label, and how many minutes ahead an approach to it is announced."""

    place: str
    within_min: int

    @classmethod
    def parse(cls, text: str) -> Watch:
        """Read `PLACE:MINUTES`, or raise `RoamcastError`."""
        found = re.fullmatch(r"(.+):([0-9]{1,4})", text)
        if not found or not 1 <= int(found[2]) <= MAX_WITHIN_MIN:
            raise RoamcastError(
                f"--approaching takes PLACE:MINUTES, such as home:20, with 1 to "
                f"{MAX_WITHIN_MIN:,} minutes, not {text}"
            )
        return cls(found[1], int(found[2]))


@dataclass(frozen=True)
class Destinations:
    """Says where the relay sends its messages. It is false if that is nowhere.

    Each field matches the option of the same name. Raises `RoamcastError` if one is not allowed.
    """

    mqtt: str | None = None
    mqtt_ca: Path | None = None
    mqtt_prefix: str = "roamcast"
    mqtt_topic: str = "owntracks/+/+"
    webhook: str | None = None
    webhook_secret: str | None = None
    approaching: tuple[Watch, ...] = (Watch("home", 15),)

    def __post_init__(self) -> None:
        # The URLs may hold passwords, so no message repeats them.
        if self.mqtt and not _is_url(self.mqtt, "mqtt", "mqtts", is_bare=True):
            raise RoamcastError(
                "--mqtt must be mqtt://HOST:PORT, or mqtts://USER:PASSWORD@HOST:PORT for TLS, "
                "with any of /?#@ in the password escaped, as in %2F"
            )
        if self.mqtt_ca and not (self.mqtt or "").startswith("mqtts:"):
            raise RoamcastError("--mqtt-ca goes with an --mqtt that begins mqtts://")
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.mqtt_prefix):
            raise RoamcastError("--mqtt-prefix may hold only letters, digits, '_' and '-'")
        first, *levels = self.mqtt_topic.split("/")
        is_filter = levels and all(re.fullmatch(r"\+|[^+#]+", level) for level in levels)
        if not is_filter or first == self.mqtt_prefix or not re.fullmatch(r"[^+#]+", first):
            raise RoamcastError(
                "--mqtt-topic must be like owntracks/+/+, and lie outside --mqtt-prefix"
            )
        if self.webhook and not _is_url(self.webhook, "http", "https"):
            raise RoamcastError("--webhook must be a URL that begins http:// or https://")
        secret = self.webhook_secret
        if secret and not re.fullmatch(
            rf"whsec_({_BASE64}{{4}}){{8,}}({_BASE64}{{2,3}}=*)?", secret
        ):
            raise RoamcastError(
                "--webhook-secret must be whsec_ and then 24 random bytes or more in base64: "
                "leave it out to have one made"
            )

    def __bool__(self) -> bool:
        return bool(self.options)

    @property
    def options(self) -> list[str]:
        """The options that name a destination, and are given."""
        return ["--mqtt"] * bool(self.mqtt) + ["--webhook"] * bool(self.webhook)


def _is_url(url: str, *schemes: str, is_bare: bool = False) -> bool:
    """Tell whether a URL has a host and one of some schemes, and if `is_bare` nothing after."""
    try:
        parts = urlsplit(url)
        has_more = parts.path.strip("/") or parts.query or parts.fragment
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in schemes and has_host and not (is_bare and has_more)
