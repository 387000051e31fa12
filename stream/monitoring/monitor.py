"""The metrics and health of a process: its rates, its delays and its models' accuracy."""

import time
from collections.abc import Iterable

import prometheus_client as prometheus

from roamcast.stream.engine.summary import Summary
from roamcast.stream.messages.schema import Enroute, Forecast
from roamcast.stream.monitoring.accuracy import Scores

# A worker that makes no progress for this long is reported as unhealthy.
STUCK_S = 30.0
_LATENCIES_S = 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600


class Monitor:
    """Collects a process's totals, accuracy and problems, for Prometheus and health checks."""

    def __init__(self) -> None:
        self.summary, self.scores = Summary(), Scores()
        self.problems: dict[str, str] = {}  # Each current problem, keyed by the part that failed.
        # The monotonic time of the last progress, or None if the process has sent no heartbeat.
        self.alive_at: float | None = None
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(_Totals(self))
        self.lag_records = prometheus.Gauge(
            "roamcast_lag_records",
            "Records that wait on this worker's partitions",
            registry=registry,
        )
        self.latency_s = prometheus.Histogram(
            "roamcast_latency_seconds",
            "Time from the receipt of a batch's oldest event until its results are published",
            buckets=_LATENCIES_S,
            registry=registry,
        )
        self.hgarn_batch = prometheus.Histogram(
            "roamcast_hgarn_batch_visits",
            "Visits that HGARN scores at once",
            buckets=[2**n for n in range(12)],
            registry=registry,
        )

    def note(
        self, summary: Summary, forecasts: Iterable[Forecast], enroute: Iterable[Enroute] = ()
    ) -> None:
        """Count a committed batch, and score the moves that it reveals."""
        self.summary.add(summary)
        if self.alive_at:
            self.alive_at = time.monotonic()
        self.scores.enroute.note(enroute)
        self.scores.update(forecasts)

    def heartbeat(self) -> None:
        """Record that a worker is making progress, and clear its "work" problem."""
        self.problems.pop("work", None)
        self.alive_at = time.monotonic()

    def health_problem(self) -> str | None:
        """Return a description of what is wrong, or None if the process is healthy."""
        if self.alive_at and (silent_s := time.monotonic() - self.alive_at) > STUCK_S:
            return f"no progress for {silent_s:.0f} s"
        return "; ".join(list(self.problems.values())) or None

    def metrics(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return prometheus.generate_latest(self.registry)


class _Totals(prometheus.registry.Collector):
    """Reads the monitor's totals when Prometheus asks, so that nothing is counted twice."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterable[prometheus.Metric]:
        from prometheus_client.core import CounterMetricFamily as Count
        from prometheus_client.core import GaugeMetricFamily as Level

        summary = self._monitor.summary
        yield Count("roamcast_events", "Events received", summary.events)
        yield Count("roamcast_visits", "Visits found", summary.visits)
        yield Count("roamcast_forecasts", "Forecasts made", summary.forecasts)
        yield Count("roamcast_enroute_forecasts", "Forecasts made on the way", summary.enroute)
        if (trips := self._monitor.scores.enroute).trips:
            about = "Accuracy of the first place half way, over the latest trips"
            yield Level("roamcast_enroute_accuracy", about, trips.place.get())
        if (miss_s := trips.miss_s.get()) is not None:
            about = "Median miss of the time of arrival half way, over the latest trips"
            yield Level("roamcast_enroute_eta_miss_seconds", about, miss_s)
        rejections = Count("roamcast_rejections", "Events rejected", labels=["reason"])
        for reason, n in list(summary.rejections.items()):
            rejections.add_metric([reason], n)
        corrections = Count("roamcast_corrections", "Visits corrected", labels=["kind"])
        for kind, n in list(summary.corrections.items()):
            corrections.add_metric([kind], n)
        accuracy = Level(
            "roamcast_accuracy", "Accuracy over the latest moves", labels=["model", "of"]
        )
        falling = Level("roamcast_accuracy_falling", "1 after a drop in accuracy", labels=["model"])
        for model, score in list(self._monitor.scores.models.items()):
            accuracy.add_metric([model, "place"], score.place.get())
            accuracy.add_metric([model, "decision"], score.decision.get())
            falling.add_metric([model], score.is_falling)
        yield from (rejections, corrections, accuracy, falling)
