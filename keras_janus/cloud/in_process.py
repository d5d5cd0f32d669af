"""A client whose server is the bundle's Keras model, in the same process."""

from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.clock import now_ms
from keras_janus.edge.client import Client
from keras_janus.edge.device import Link
from keras_janus.edge.estimates import Exchange
from keras_janus.edge.model import Model
from keras_janus.edge.result import Result
from keras_janus.edge.uplink import Call, Probed, Uplink
from keras_janus.runtime.packet import Packets

T = TypeVar("T")


class InProcessClient(Client):
    """For a forced point. The real packet crosses the cut, and a deadline only marks it late."""

    def _link(self, model: Model) -> Link:
        if model.rules.answers_first:
            raise ValueError(
                "With a point, `mean_cost` and offload='unsure' need a server. Received none"
            )
        model.manifest.geometry.check_point(model.rules.point or 0)
        model.bundle.require("cloud")
        return lambda _strategy_for: _KerasUplink(model.bundle)

    def _answer(
        self, shot: DecodedImage, started_ms: float, deadline_ms: float | None = None
    ) -> Result:
        result, limit = (
            self._current().answer(shot, started_ms, None),
            deadline_ms or self._deadline_ms,
        )
        return replace(result, late=limit is not None and result.latency_ms > limit)


class _KerasUplink(Uplink):
    """It answers before `send` returns, so there is nothing to probe or to fall back from."""

    def __init__(self, bundle: BundleFolder) -> None:
        from keras_janus.cloud.keras_stages import keras_engine  # Slow, so only for a valid plan.

        self.news, self._reported = deque(), set()
        self._packets = Packets(bundle.manifest)
        self._engine = keras_engine(bundle)

    def probe(self, padding: int) -> Future[None]:
        self.news.append(Probed(now_ms(), Exchange(0, 0.0), Exchange(padding, 0.0), None))
        return _done(None)

    def send(self, packet: bytes, timeout_ms: float) -> Call:
        started_ms, (cut, state) = now_ms(), self._packets.read(packet)
        outputs = self._engine.finish([state], cut.schedule)[0]
        took_ms = now_ms() - started_ms
        return Call(_done((outputs, Exchange(len(packet), 0.0, took_ms, took_ms))), lambda: None)

    def close(self) -> None:
        pass


def _done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future
