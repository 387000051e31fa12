"""Kafka's failures, as errors that say what to do about them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from aiokafka import errors

from roamcast.models.errors import RoamcastError


class Unreachable(RoamcastError):
    """Reports that the brokers cannot serve a request now, but may be able to later."""


class Denied(RoamcastError):
    """Reports that the brokers' access control lists lack a right that this client needs."""

    def __init__(self, right: str, resource: str) -> None:
        super().__init__(
            f"Kafka denies this client the right {right} on {resource}: have its operator grant it"
        )


@contextmanager
def needing(right: Literal["Read", "Write"], topic: str, group: str = "") -> Iterator[None]:
    """Raise `Denied`, naming the right, if the brokers refuse what the block does to the topic."""
    try:
        yield
    except errors.GroupAuthorizationFailedError:
        raise Denied("Read", f"group {group}") from None
    # A producer that may write to no topic at all is refused in the name of the cluster.
    except errors.TopicAuthorizationFailedError, errors.ClusterAuthorizationFailedError:
        raise Denied(right, f"topic {topic}") from None
