"""A client's transport to the bundle's Keras model, in the same process."""

from concurrent.futures import Future
from typing import Any

from keras_janus.core.clock import now_ms
from keras_janus.edge.connection import Cancellation
from keras_janus.edge.device import Model
from keras_janus.edge.estimates import Exchange
from keras_janus.edge.remote import Inference, Measurement
from keras_janus.runtime.packet import Packets


class InProcess:
    """For a forced point. The real packet crosses the cut, and a deadline only marks it late.

    It answers before `send` returns, so there is nothing to measure or to fall back from.
    """

    url, timed = "this process", False

    def __init__(self, model: Model) -> None:
        if model.rules.answers_first:
            raise ValueError(
                "With a point, `mean_cost` and offload='unsure' need a server. Received none"
            )
        model.manifest.geometry.check_point(model.rules.point or 0)
        model.bundle.require("cloud")
        self._bundle = model.bundle

    def measure(self, padding: int) -> Future[Measurement]:
        if not hasattr(self, "_engine"):  # Slow, so only once the client has found a valid plan.
            from keras_janus.cloud.keras_stages import keras_engine

            self._engine = keras_engine(self._bundle)
        return _done((Exchange(0, 0.0), Exchange(padding, 0.0), None))

    def send(self, packet: bytes, timeout_ms: float, cancel: Cancellation) -> Future[Inference]:
        started_ms, (cut, state) = now_ms(), Packets(self._bundle.manifest).read(packet)
        outputs = self._engine.finish([state], cut.schedule)[0]
        took_ms = now_ms() - started_ms
        return _done((outputs, Exchange(len(packet), 0.0, took_ms, took_ms)))

    def close(self) -> None:
        pass


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
