"""A device's Prometheus metrics."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Info,
    Metric,
    ProcessCollector,
    start_http_server,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from keras_janus.core.terminal import printable
from keras_janus.edge.delivery import Outbox
from keras_janus.edge.result import Result

logger = logging.getLogger("keras_janus")

# Up to this many classes have a series from the start, since `rate` misses a new one's first count.
_MOST_IDLE_CLASSES = 250
_TROUBLES = {
    "unsure": "Frames whose answer stayed under the cascade's threshold.",
    "late": "Frames answered after their deadline.",
    "dropped": "Frames passed over, and never answered.",
}


class DeviceMetrics(Collector):
    """What the bundle or the client's settings cannot tell has no series, and not a false 0."""

    def __init__(self, outboxes: Sequence[Outbox] = ()) -> None:
        self._outboxes, self._models = outboxes, dict[str, str]()  # By region.
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        by = ["region", "label"]
        self._frames = Counter("janus_device_frames", "Frames answered.", by, registry=registry)
        self._unknown = Counter(
            "janus_device_unknown_frames", "Frames like none of the classes.", by, registry=registry
        )
        self._troubles = {
            name: Counter(f"janus_device_{name}_frames", meaning, ["region"], registry=registry)
            for name, meaning in _TROUBLES.items()
        }
        self._model = Info("janus_device_model", "The model that last answered.", registry=registry)

    def count(self, result: Result) -> None:
        region, counts = printable(result.region or ""), {result.label or "": 1}
        if self._models.get(region) != result.model and len(result.logits) <= _MOST_IDLE_CLASSES:
            self._models[region] = result.model
            counts = {str(x["label"]): 0 for x in result.top(_MOST_IDLE_CLASSES)} | counts
        for label, count in counts.items():
            self._frames.labels(region, printable(label)).inc(count)
            if result.unknown is not None:
                self._unknown.labels(region, printable(label)).inc(count * result.unknown)
        self._model.info({"model": result.model})
        unsure = None if result.sure is None else not result.sure
        amounts = unsure, result.late, result.dropped
        for counter, amount in zip(self._troubles.values(), amounts, strict=True):
            if amount is not None:
                counter.labels(region).inc(amount)

    def collect(self) -> Iterator[Metric]:
        by = ["receiver"]
        waiting = GaugeMetricFamily("janus_device_waiting_events", "Not yet delivered.", labels=by)
        lost = CounterMetricFamily("janus_device_lost_events", "Never delivered.", labels=by)
        for outbox in self._outboxes:
            waiting.add_metric([outbox.receiver.kind], outbox.waiting)
            lost.add_metric([outbox.receiver.kind], outbox.lost)
        yield from (waiting, lost)

    @contextmanager
    def served(self, host: str, port: int) -> Iterator[int]:
        """Gives the port, which the system chooses if `port` is 0."""
        try:
            server, _ = start_http_server(port, host, self._registry)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ValueError(
                f"Cannot serve metrics: {cause}. Received: host={host!r:.100}, port={port}"
            ) from error
        with server:
            logger.info("Metrics are at /metrics on %s, port %d", host, server.server_port)
            try:
                yield server.server_port
            finally:
                server.shutdown()
