"""Kafka's TLS and SASL settings, read from the environment so that `ps` shows no password."""

import os
import ssl
from typing import Any

from aiokafka.helpers import create_ssl_context

from roamcast.models.errors import RoamcastError

PREFIX = "ROAMCAST_KAFKA_"
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


def from_environment() -> dict[str, Any]:
    """Return aiokafka's security options from the `ROAMCAST_KAFKA_*` variables.

    TLS is on if any of them is set, unless `ROAMCAST_KAFKA_TLS` is `false`. Raises `RoamcastError`
    if a value is invalid or a file cannot be used.
    """
    names = "TLS", "CA_FILE", "CERT_FILE", "KEY_FILE", "USERNAME", "PASSWORD", "SASL_MECHANISM"
    settings = [os.environ.get(PREFIX + name) or None for name in names]
    tls, ca, cert, key, username, password, mechanism = settings
    if tls not in (None, "true", "false"):
        raise RoamcastError(f"{PREFIX}TLS must be true or false")
    if mechanism not in (None, *MECHANISMS):
        raise RoamcastError(f"{PREFIX}SASL_MECHANISM must be one of {', '.join(MECHANISMS)}")
    if (username or password or mechanism) and not (username and password):
        raise RoamcastError(f"SASL needs both {PREFIX}USERNAME and {PREFIX}PASSWORD")

    options: dict[str, Any] = {}
    if any(settings) and tls != "false":
        try:
            context = create_ssl_context(cafile=ca, certfile=cert, keyfile=key)
        except (OSError, ssl.SSLError, TypeError) as error:
            raise RoamcastError(f"cannot use the files in {PREFIX}*_FILE: {error}") from None
        options = {"security_protocol": "SSL", "ssl_context": context}
    if username:
        options |= {
            "security_protocol": "SASL_SSL" if options else "SASL_PLAINTEXT",
            "sasl_mechanism": mechanism or MECHANISMS[0],
            "sasl_plain_username": username,
            "sasl_plain_password": password,
        }
    return options
