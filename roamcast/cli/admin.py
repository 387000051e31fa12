"""The commands that maintain stored state: `rebuild`, `export` and `forget`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from roamcast.cli import options as o
from roamcast.cli.pubsub import run
from roamcast.cli.terminal import progress, say
from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings
from roamcast.stream import clock

if TYPE_CHECKING:
    from roamcast.state.redis.namespace import RedisNamespace
    from roamcast.stream.engine.embedded import EmbeddedEngine
    from roamcast.stream.kafka.cluster import Cluster


def _checked(user: str) -> str:
    """Return a user's id, or raise `RoamcastError` if it is empty or not valid UTF-8."""
    if not user or user != user.encode(errors="replace").decode():
        raise RoamcastError("a user's id must be valid UTF-8 text, and must not be empty")
    return user


User = Annotated[
    str,
    typer.Argument(help="The user's id, exactly as it appears in their events.", callback=_checked),
]

AnyState = Annotated[
    str,
    o.common(
        "state",
        "Where the state is stored: a Redis URL, or the SQLite file of a `roamcast serve` "
        "that is not running.",
        metavar="URL|FILE",
    ),
]

REMAINS = """\
What remains:
  - their records on the topics, until retention ends; workers and `rebuild` ignore them
  - when places that others visit too were last explored, and what `adaptive` has learned
  - trained HGARN models, which name them and their places until you train again
  - a hash of their id, with this time
  - Redis's own files and backups, until those are rewritten"""
NOT_NOTED = "A worker will record the erasure on Kafka. Until then, only Redis knows of it."


def rebuild(
    kafka: o.Kafka,
    state: o.State,
    settings: o.Visiting,
    namespace: o.Namespace = o.NAMESPACE,
    partitions: o.Partitions = o.PARTITIONS,
) -> None:
    """Recover after Redis has lost state, using the events that Kafka still holds.

    It clears what is left of the state, so that workers learn from those events
    again when you start them. It refuses if nothing was lost.
    """
    from roamcast.stream.admin.rebuild import rebuild
    from roamcast.stream.kafka.cluster import Cluster

    with opened(state, namespace) as store, progress("reading the topic", None):
        n = run(rebuild(Cluster(kafka, namespace, partitions), store, settings))
    if n is None:
        say("Only HGARN's state was lost. Start its workers: they rebuild it from the histories.")
    else:
        say(f"Start the workers: they learn from {n:,} records again, and publish nothing twice.")


def export(user: User, state: AnyState, namespace: o.Namespace = o.NAMESPACE) -> None:
    """Print everything that is stored about a user, as JSON."""
    import orjson

    from roamcast.stream.admin.export import export

    if _is_a_file(state):
        with _embedded(state) as embedded:
            held, holder = embedded.export(user), state
    else:
        with opened(state, namespace) as store:
            _require_state(store)
            held, holder = export(store, user), f"namespace {namespace}"
    if held is None:
        raise RoamcastError(f"{holder} holds nothing about that user")
    print(orjson.dumps(held).decode())


def forget(
    user: User,
    state: AnyState,
    kafka: Annotated[
        str | None,
        o.common(
            "kafka",
            "Record the erasure on this Kafka broker at once, so that it survives a loss of "
            "Redis. Otherwise a worker does so later.",
            metavar="HOST:PORT",
        ),
    ] = None,
    namespace: o.Namespace = o.NAMESPACE,
) -> None:
    """Erase a user from the stored state and from running workers.

    Their events that are dated before now stay ignored. A later one starts them afresh.
    """
    if _is_a_file(state):
        with _embedded(state) as embedded:
            known = embedded.forget(user, clock.now_ms())
        say("The user is forgotten." if known else f"{state} did not know them.")
        return

    from roamcast.stream.admin import erasure
    from roamcast.stream.kafka.cluster import Cluster

    cluster = Cluster(kafka, namespace) if kafka else None
    with opened(state, namespace) as store:
        _require_state(store)
        known, time_ms = erasure.forget_now(store, user)
    say("The user is forgotten." if known else f"Namespace {namespace} did not know that user.")
    say(REMAINS)
    if cluster is None:
        say(NOT_NOTED)
        return
    try:
        run(_mark(cluster, user, time_ms))
    except RoamcastError:
        say(NOT_NOTED)
        raise


@contextmanager
def opened(state: str, namespace: str) -> Iterator[RedisNamespace]:
    """Yield a Redis namespace, and raise `RoamcastError` if Redis fails within the block."""
    from roamcast.state.redis.connection import FAILURES
    from roamcast.state.redis.namespace import RedisNamespace

    try:
        yield RedisNamespace(state, namespace)
    except FAILURES as failure:
        raise RoamcastError(f"Redis failed ({failure}): check --state, and run again") from None


def _is_a_file(state: str) -> bool:
    return "://" not in state


@contextmanager
def _embedded(state: str) -> Iterator[EmbeddedEngine]:
    """Open the state file of `serve` with no models, which is enough to export or forget."""
    from roamcast.state.sqlite import SqliteStore
    from roamcast.stream.engine.embedded import EmbeddedEngine

    with closing(SqliteStore.open(Path(state))) as store:
        yield EmbeddedEngine(store, Settings(**store.options()), models=())


def _require_state(store: RedisNamespace) -> None:
    if not store.check_rule():
        raise RoamcastError(
            f"this Redis holds no namespace {store.namespace}: correct --state or --namespace, "
            "or run `roamcast rebuild` if it was emptied"
        )


async def _mark(cluster: Cluster, user: str, time_ms: int) -> None:
    """Write an erasure marker for the user to every partition of the locations topic."""
    from roamcast.state.store import digest
    from roamcast.stream.kafka.markers import marker
    from roamcast.stream.kafka.sending import sender

    async with sender(cluster) as sending:
        partitions = range(await sending.partitions("locations"))
        await sending.send(marker(digest(user), time_ms, partition) for partition in partitions)
