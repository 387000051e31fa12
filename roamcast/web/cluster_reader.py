"""Reading any user's history from Redis and forecasting from it, for a worker's HTTP API."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from roamcast.models.crowd.crowd import Crowd
from roamcast.models.history.history import History
from roamcast.models.host import ModelHost
from roamcast.models.outlook.model import OutlookModel
from roamcast.models.registry import host_for
from roamcast.state import codec
from roamcast.state.redis.partition import ResumeRequired
from roamcast.stream.engine.core import Engine
from roamcast.stream.kafka.sending import partition_of
from roamcast.stream.messages.encoding import encode
from roamcast.stream.worker.crowd_replica import CrowdReplica
from roamcast.stream.worker.locations_job import LocationsJob
from roamcast.web.errors import Unavailable

LOCK_S = 10.0  # How long a request waits for the worker's lock.
STALE_S = 5.0  # The age at which the worker's copy of the crowd is too old to answer from.


class ClusterReader:
    """Answers from the stored state of a user's partition, which may be another worker's.

    Its methods block, and may be called on several threads at once.
    """

    def __init__(self, job: LocationsJob, n_partitions: int) -> None:
        self._job, self._n_partitions = job, n_partitions
        self._partition = cache(job.store.partition)
        self._spare_replica: CrowdReplica | None = None
        # Each partition's model, with the checksum of the stored state that it has loaded.
        self._models: dict[int, tuple[bytes, ModelHost]] = {}
        self._outlooks: dict[int, tuple[bytes, OutlookModel]] = {}
        self._using_models = threading.Lock()

    def history(self, user: str) -> History | None:
        """Return the user's stored history, or None if they have none."""
        found = self._find(user)
        return found and found[1]

    def forecast(self, user: str, at_ms: int) -> bytes | None:
        """Return the user's forecast as JSON, or None if they have made no visit.

        With `at_ms`, forecast a move at that time.
        """
        if not (found := self._find(user)):
            return None
        number, history, checksum = found
        model = self._model(number, checksum)
        with self._using_models, self._crowd() as crowd:
            forecast = Engine(self._job.settings, crowd, [model]).answer(user, history, at_ms)
        return encode(forecast) if forecast else None

    def histories_with_models(
        self, users: Sequence[str]
    ) -> list[tuple[OutlookModel, dict[str, History]]]:
        """Return the stored histories of some users by partition, with its model of outlooks."""
        if len(users) == 1:  # This takes one trip to Redis instead of three.
            found = self._find(users[0])
            return [(self._outlook(found[0], found[2]), {users[0]: found[1]})] if found else []
        parts = []
        for number, owned in self._job.store.owned(users).items() if users else ():
            stored, checksum = self._partition(number).histories_and_models_checksum(owned)
            histories = {user: codec.decode_history(data) for user, data in stored.items()}
            parts.append((self._outlook(number, checksum), histories))
        return parts

    def everyone(self) -> list[str]:
        """Return every user who has a history."""
        numbers = self._job.store.partitions()
        return [user for n in numbers for user in self._partition(n).users_with_histories()]

    def erasures(self) -> int:
        """Return the partitions' erasures in all."""
        return sum(self._partition(n).erasures() for n in self._job.store.partitions())

    def revisions(self) -> tuple[int, float]:
        """Return the partitions' erasures in all, and the steps of their models of outlooks."""
        steps = 0.0
        for number in self._job.store.partitions():
            _, checksum = self._partition(number).histories_and_models_checksum([])
            steps += self._outlook(number, checksum).steps
        return self.erasures(), steps

    def _outlook(self, number: int, checksum: bytes) -> OutlookModel:
        """Return a partition's model of outlooks, which is replaced and so needs no lock."""
        loaded, model = self._outlooks.get(number) or (None, None)
        if model is None or loaded != checksum:
            model = OutlookModel(self._job.settings)
            ModelHost(model, self._job.settings).load(self._partition(number).model_states())
            self._outlooks[number] = checksum, model
        return model

    def _find(self, user: str) -> tuple[int, History, bytes] | None:
        """Return the user's partition, their history and the checksum of their model's state."""
        for number in self._candidates(user):
            stored, checksum = self._partition(number).histories_and_models_checksum([user])
            if stored:
                return number, codec.decode_history(stored[user]), checksum
        return None

    def _candidates(self, user: str) -> Iterator[int]:
        """Yield the partition that the user's id hashes to, and only then look up their owner."""
        yield (hashed := partition_of(user.encode(), self._n_partitions))
        yield from self._job.store.owned([user]).keys() - {hashed}

    def _model(self, number: int, checksum: bytes) -> ModelHost:
        """Return a partition's model, having loaded its state again if that has changed."""
        loaded, model = self._models.get(number) or (None, host_for(self._job.settings))
        if loaded != checksum:
            states = self._partition(number).model_states()  # A slow read must not hold the lock.
            with self._using_models:
                self._models.pop(number, None)  # A failed load may leave the model half changed.
                model.load(states)
                self._models[number] = checksum, model
        return model

    @contextmanager
    def _crowd(self) -> Iterator[Crowd]:
        """Yield the worker's own copy of the crowd, under its lock, or a spare if that is stale.

        The worker's copy goes stale when the worker is stuck or has no partitions. The spare is
        read from Redis and kept for later requests.
        """
        replica, lock = self._job.replica, self._job.lock
        if time.monotonic() - replica.read_at < STALE_S:
            if not lock.acquire(timeout=LOCK_S):
                raise Unavailable("this worker is too busy")
            try:
                self._spare_replica = None
                yield replica.crowd
            finally:
                lock.release()
            return
        spare, self._spare_replica = self._spare_replica, None
        try:
            if spare:
                spare.follow()
        except ResumeRequired:
            spare = None
        if spare is None:
            (spare := CrowdReplica(self._job.store)).read()
        self._spare_replica = spare
        yield spare.crowd
