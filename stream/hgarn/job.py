"""The HGARN worker's job, which reads visits in small batches and publishes forecasts."""

from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path

import msgspec
import numpy as np
import torch

from roamcast.models.errors import RoamcastError
from roamcast.models.hgarn import folder
from roamcast.models.history.history import History
from roamcast.models.settings import Settings
from roamcast.state import codec
from roamcast.state.hgarn import decode_user_state, encode_user_state
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.store import Commit
from roamcast.stream.engine.summary import Summary
from roamcast.stream.hgarn.engine import HgarnEngine
from roamcast.stream.kafka import receipt
from roamcast.stream.kafka.records import KafkaRecord, OutgoingRecord
from roamcast.stream.messages.encoding import decode_visit, encode
from roamcast.stream.messages.schema import Visit
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.stream.worker.claim import Claim
from roamcast.stream.worker.job import Job, log

VISIT_BYTES = 256  # This is the approximate size of a visit record.


class HgarnJob(Job):
    """Forecasts from the visits topic with a trained HGARN, and keeps user states in Redis."""

    topic = "visits"
    writes = ("predictions",)
    group_suffix = ".hgarn"

    def __init__(
        self, model: Path, settings: Settings, store: RedisNamespace, batch: int, deadline_s: float
    ) -> None:
        """Load the trained model from the folder `model`.

        The worker waits for `batch` visits, but for no longer than `deadline_s` after the first.
        """
        self.gather = batch, deadline_s
        # A commit covers about one batch and no more, since after a change of model each visit may
        # take hundreds of steps to rebuild its user's state.
        self.commit_bytes = batch * VISIT_BYTES
        self._model, self._settings, self._main = model, settings, store
        self.store = store.hgarn
        self._claims: dict[int, Claim] = {}
        self._file_seen = self._file_signature()
        self._use_model(folder.load(model))

    def check(self, has_run: bool) -> None:
        """Raise if Redis may evict or has lost state, or its visit rule is not the model's."""
        self._main.connection.refuse_eviction()
        self._main.check_rule(self._rule, f"the model in {self._model} was trained with", has_run)

    def claim(self, numbers: Sequence[int]) -> Mapping[int, Claim]:
        """Claim these partitions of HGARN's state, and return the claims by number."""
        self._claims = {number: Claim(number, self.store) for number in numbers}
        return self._claims

    def apply(self, records: Mapping[int, Sequence[KafkaRecord]], monitor: Monitor) -> None:
        """Forecast for the visits of all partitions as one batch, then commit each partition."""
        visits = {n: self._visits(fetched, monitor.summary) for n, fetched in records.items()}
        users = {number: list({v.user: None for v in found}) for number, found in visits.items()}
        states = {
            user: decode_user_state(data)
            for number in records
            for user, data in self._claims[number].stored.histories(users[number]).items()
        }
        batch = [visit for found in visits.values() for visit in found]
        monitor.hgarn_batch.observe(len(batch))
        answers, end = self._engine.forecast(batch, states, self._histories), 0
        for number, fetched in records.items():
            start, end = end, end + len(visits[number])
            forecasts = [answers[i] for i in range(start, end) if i in answers]
            changed = {user: encode_user_state(states[user]) for user in users[number]}
            self._claims[number].commit_through(
                fetched[-1],
                Commit(histories=changed),
                [OutgoingRecord("predictions", f.user.encode(), encode(f)) for f in forecasts],
            )
            monitor.note(Summary(end - start, len(forecasts), len(forecasts)), forecasts)

    def run_periodic_tasks(self) -> None:
        """Switch to a new model if its file has changed, or log why the old one is kept.

        Each user's state is rebuilt for the new model when it is next needed.
        """
        if (file := self._file_signature()) != self._file_seen:
            try:
                trained = folder.load(self._model)
                rule = trained.vocabulary.visit_rule
                self._main.check_rule(rule, "the new model was trained with")
                self._use_model(trained)
            except (RoamcastError, torch.OutOfMemoryError) as error:
                log.warning("%s; keeping model %s", error, self._engine.id)
            self._file_seen = file

    def _use_model(self, trained: folder.Trained) -> None:
        self._engine = HgarnEngine(trained, self._settings, self.gather[0])
        self._rule = trained.vocabulary.visit_rule
        log.info("scoring with model %s on %s", trained.id, self._engine.device)

    def _file_signature(self) -> tuple[int, int, int] | None:
        """Return the model file's inode, modification time and size, or None if it is missing."""
        try:
            stat = (self._model / folder.MODEL_FILE).stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_mtime_ns, stat.st_size

    def _histories(self, users: Sequence[str]) -> dict[str, History]:
        """Read users' histories from the main worker's partitions."""
        return {
            user: codec.decode_history(data)
            for number, owned in self._main.owned(users).items()
            for user, data in self._main.partition(number).histories(owned).items()
        }

    def _visits(self, records: Sequence[KafkaRecord], summary: Summary) -> list[Visit]:
        """Decode the records, and leave out the visits from before their user was forgotten."""
        visits, times_ms = [], []
        for record in records:
            try:
                visits.append(decode_visit(record.value or b""))
                times_ms.append(receipt.received_ms(record))
            except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
                summary.reject_unread("not_a_visit")
        ignored = self._main.is_ignored([visit.user for visit in visits], np.array(times_ms))
        return list(compress(visits, ~ignored))


def require_gpu() -> None:
    """Raise `RoamcastError` unless PyTorch can use a CUDA GPU."""
    if not torch.cuda.is_available():
        raise RoamcastError("PyTorch finds no CUDA GPU: check the driver, or leave out --gpu")
