"""The server's Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)


class Metrics:
    """One server's metrics, in a registry of their own."""

    def __init__(self, depth: Callable[[], float], delay_ms: Callable[[], float]) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("janus_requests", "Inference requests.", registry=registry)
        self.errors = Counter(
            "janus_errors", "Refused or failed requests.", ["status"], registry=registry
        )
        self.latency = Histogram(
            "janus_latency_seconds", "Whole body to answer.", buckets=_SECONDS, registry=registry
        )
        self.batch_size = Histogram(
            "janus_batch_size", "Frames a run.", buckets=(1, 2, 4, 8, 16, 32), registry=registry
        )
        queued = Gauge("janus_queue_depth", "Requests admitted, not answered.", registry=registry)
        queued.set_function(depth)
        delay = Gauge("janus_queue_seconds", "A new request's predicted wait.", registry=registry)
        delay.set_function(lambda: delay_ms() / 1e3)
