"""Reading any user's history from Redis and forecasting from it, for a worker's HTTP API."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from roamcast.models.crowd.crowd import Crowd
from roamcast.models.history.history import History
from roamcast.models.host import ModelHost
from roamcast.models.registry import host_for
from roamcast.state import codec
from roamcast.state.redis.partition import ResumeRequired
from roamcast.stream.engine.core import Engine
from roamcast.stream.kafka.sending import partition_of
from roamcast.stream.messages.encoding import encode
from roamcast.stream.worker.crowd_replica import CrowdReplica
from roamcast.stream.worker.locations_job import LocationsJob
from roamcast.web.service import Unavailable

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

    def _find(self, user: str) -> tuple[int, History, bytes] | None:
        """Return the user's partition, their history and the checksum of their model's state."""
        for number in self._candidates(user):
            history, checksum = self._partition(number).history_and_models_checksum(user)
            if history:
                return number, codec.decode_history(history), checksum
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
