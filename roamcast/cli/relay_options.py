"""The options of MQTT and webhooks, which `serve` and `relay` share."""

import secrets
from base64 import b64encode
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from roamcast.cli import options as o
from roamcast.cli.groups import Group
from roamcast.cli.terminal import say
from roamcast.models.errors import RoamcastError
from roamcast.relay.destinations import Destinations, Watch


def _option(name: str, help: str, metavar: str) -> Any:
    return o.common(name, help, rich_help_panel="MQTT and webhooks", metavar=metavar)


def _destinations(
    mqtt: Annotated[
        str | None,
        _option(
            "mqtt",
            "Read OwnTracks' positions from this MQTT broker, and publish forecasts and Home "
            "Assistant's devices there. Use mqtts:// for TLS, and USER:PASSWORD@HOST to log in.",
            "mqtt://HOST:PORT",
        ),
    ] = None,
    mqtt_ca: Annotated[
        Path | None,
        _option("mqtt-ca", "The certificate that signed the broker's, if it is your own.", "FILE"),
    ] = None,
    mqtt_prefix: Annotated[
        str,
        _option(
            "mqtt-prefix",
            "The first level of the topics to publish on. Each roamcast on a broker needs its own.",
            "NAME",
        ),
    ] = Destinations.mqtt_prefix,
    mqtt_topic: Annotated[
        str,
        _option(
            "mqtt-topic",
            "The topics to read positions from. What follows the first level is the user.",
            "FILTER",
        ),
    ] = Destinations.mqtt_topic,
    webhook: Annotated[
        str | None,
        _option("webhook", "Post each arrival, departure, approach and correction here.", "URL"),
    ] = None,
    webhook_secret: Annotated[
        str | None,
        _option(
            "webhook-secret",
            "The secret that signs those posts. By default one is made, and kept in a file.",
            "whsec_…",
        ),
    ] = None,
    approaching: Annotated[
        list[str] | None,
        _option(
            "approaching",
            "Notify when a user is likely to reach the place with this id or label within so many "
            "minutes. Repeat the option for several. The default is home:15.",
            "PLACE:MINUTES",
        ),
    ] = None,
) -> Destinations:
    watches = tuple(map(Watch.parse, approaching)) if approaching else Destinations.approaching
    if approaching and not (mqtt or webhook):
        raise RoamcastError("--approaching goes with --mqtt or --webhook")
    return Destinations(mqtt, mqtt_ca, mqtt_prefix, mqtt_topic, webhook, webhook_secret, watches)


Relaying = Annotated[Destinations, Group(_destinations)]


def with_secret(destinations: Destinations, state: str | Path) -> Destinations:
    """Give a webhook that has no secret the one beside a state file, which is made if need be."""
    if not destinations.webhook or destinations.webhook_secret:
        return destinations
    file = Path(f"{state}.webhook-secret")
    try:
        file.touch(0o600)
        if not (secret := file.read_text("utf-8-sig", "replace").strip()):
            file.write_text(secret := f"whsec_{b64encode(secrets.token_bytes(24)).decode()}")
    except OSError as error:
        raise RoamcastError(
            f"cannot use {file} ({error.strerror}): pass --webhook-secret"
        ) from None
    say(f"Webhooks are signed with the secret in {file}.")
    return replace(destinations, webhook_secret=secret)
