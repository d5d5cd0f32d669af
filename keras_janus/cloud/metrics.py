"""The server's Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)


class Metrics(Collector):
    """One server's metrics, in a registry of their own. `labels` go on every sample."""

    def __init__(self, depth: Callable[[], float], delay_ms: Callable[[], float]) -> None:
        self.labels: dict[str, str] = {}
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("janus_requests", "Inference requests.", registry=registry)
        self.errors = Counter(
            "janus_errors", "Refused or failed requests.", ["status"], registry=registry
        )
        self.frames = Counter("janus_frames", "Frames computed.", ["model_hash"], registry=registry)
        self.reloads = Counter("janus_reloads", "Reloads ended.", ["outcome"], registry=registry)
        self.latency = Histogram(
            "janus_latency_seconds", "Whole body to answer.", buckets=_SECONDS, registry=registry
        )
        self.batch_size = Histogram(
            "janus_batch_size", "Frames a run.", buckets=(1, 2, 4, 8, 16, 32), registry=registry
        )
        queued = Gauge("janus_queue_depth", "Frames admitted, not answered.", registry=registry)
        queued.set_function(depth)
        delay = Gauge("janus_queue_seconds", "A new request's predicted wait.", registry=registry)
        delay.set_function(lambda: delay_ms() / 1e3)

    def collect(self) -> Iterator[Metric]:
        for metric in self._registry.collect():
            metric.samples = [s._replace(labels=s.labels | self.labels) for s in metric.samples]
            yield metric

    def exposition(self) -> bytes:
        """The text that Prometheus scrapes."""
        return generate_latest(self)
