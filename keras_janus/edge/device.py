"""What a client holds in one process: its engine, its planner and its link to the server."""

import threading
import weakref
from collections.abc import Callable
from functools import partial

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.core.clock import now_ms
from keras_janus.core.profile import Profile
from keras_janus.edge import notices
from keras_janus.edge.connection import OtherModelError
from keras_janus.edge.driver import Driver
from keras_janus.edge.estimates import LEAST_PADDING
from keras_janus.edge.frame import Action, FrameMachine, Observation
from keras_janus.edge.model import Model
from keras_janus.edge.planner import Planner, Strategy
from keras_janus.edge.remote import ServerInfo
from keras_janus.edge.result import Result
from keras_janus.edge.uplink import ProbeFailed, Uplink
from keras_janus.runtime.engine import Engine

# Opens the way to the server, given what makes a strategy once the server is known.
Link = Callable[[Callable[[ServerInfo], Strategy]], Uplink]


class Device:
    """Safe across threads. The lock guards the planner, and is never held while working."""

    def __init__(self, model: Model, engine: Engine, profile: Profile, link: Link | None) -> None:
        self.model, self.engine, self.profile = model, engine, profile
        self._lock, self._planner = threading.Lock(), Planner()
        self._server: ServerInfo | None = None
        self._warned = False
        # Weakly, or a closed client's engine would wait for the garbage collector.
        strategy_for = partial(Device._strategy_for, weakref.proxy(self))
        self._uplink: Uplink | None = link(strategy_for) if link else None
        self.strategy = self._strategy_for(None)

    @property
    def has_link(self) -> bool:
        return self._uplink is not None

    def take(self, model: Model) -> bool:
        """Goes on with `model`, with the link as it is, if this engine can run it."""
        former = self.model
        if not former.has_networks_of(model.bundle):
            return False
        if former.calibration == model.calibration:
            self.model = model
            return True
        if not model.networks_alone() <= self.engine.models.keys():
            return False
        self.model = model
        self.strategy = self._strategy_for(self._server)
        return True

    def connect(self, *, strict: bool) -> None:
        """Meets the server, if it can be reached. With `strict`, another model there raises."""
        if self._uplink:
            self._uplink.probe(LEAST_PADDING).result()
            news = self._uplink.news[0]
            if strict and isinstance(news, ProbeFailed) and isinstance(news.error, OtherModelError):
                raise ValueError(str(news.error))
            self._take_news(self._uplink)

    def answer(self, shot: DecodedImage, started_ms: float, deadline_ms: float | None) -> Result:
        driver = Driver(self.model, self.engine, self._uplink, shot, started_ms)
        if self._uplink:
            self._take_news(self._uplink)
        due_ms = None if deadline_ms is None else started_ms + deadline_ms
        frame = FrameMachine(self._planner, self.strategy, due_ms)

        def handle(event: Observation) -> list[Action]:
            if self._uplink:  # So that a probe's news never overrides this frame's later outcome.
                self._take_news(self._uplink)
            with self._lock:
                return frame.handle(now_ms(), event)

        with self._lock:
            opening = frame.open(now_ms())
        answer = driver.drive(opening, handle)
        if deadline_ms is not None and not self._warned:
            self._warned = notices.warn_of_deadline(deadline_ms, answer.final, self.strategy)
        return driver.result(answer, deadline_ms)

    def close(self) -> None:
        if self._uplink:
            self._uplink.close()

    def _strategy_for(self, server: ServerInfo | None) -> Strategy:
        if self._uplink is None:
            return self.model.strategy(self.profile, self.profile, None)
        self._server = server
        return self.model.strategy_for(self.profile, server)

    def _take_news(self, uplink: Uplink) -> None:
        """Raises if a probe was refused. The next probe finds that again if it still holds."""
        with self._lock:
            while uplink.news:
                news = uplink.news.popleft()
                if isinstance(news, ProbeFailed):
                    self._planner.probe_failed(news.at_ms)
                    uplink.report_failure(news.error)
                else:
                    self._planner.probed(news.at_ms, news.ping, news.padded)
                    self.strategy = news.strategy or self.strategy
