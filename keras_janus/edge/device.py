"""What a client holds in one process: its engine, its planner and its link to the server."""

import functools
import threading
from collections.abc import Callable, Collection

from keras_janus.bundle.calibration import read_calibration, read_tables
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import Manifest
from keras_janus.bundle.shot import Shot
from keras_janus.codecs.registry import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.core.clock import now_ms
from keras_janus.core.profile import Profile
from keras_janus.edge import notices
from keras_janus.edge.connection import OtherModelError
from keras_janus.edge.driver import Driver
from keras_janus.edge.remote import ServerInfo
from keras_janus.edge.result import Result
from keras_janus.edge.uplink import ProbeFailed, Uplink
from keras_janus.planning.cascades import cascade_plans
from keras_janus.planning.events import Action, Event
from keras_janus.planning.frame import FrameMachine
from keras_janus.planning.options import Rules, allowed_plans
from keras_janus.planning.planner import Planner, Strategy
from keras_janus.planning.probing import LEAST_PADDING
from keras_janus.runtime.engine import Engine
from keras_janus.wire.packet import Packets

# Opens the way to the server, given what makes a strategy once the server is known.
Link = Callable[[Callable[[ServerInfo], Strategy]], Uplink]


class Model:
    """A bundle's description, read once, since calibrating the folder replaces its files."""

    def __init__(self, bundle: BundleFolder, rules: Rules) -> None:
        if rules.answers_first and not bundle.manifest.task.has_classes:
            raise ValueError(
                f"{bundle.folder} holds an embedding model, which has no margin to be unsure by. "
                f"Received: offload={rules.offload!r}, mean_cost={rules.mean_cost}"
            )
        self.manifest: Manifest = bundle.manifest
        self.calibration = read_calibration(bundle)
        self.packets, self.rules = Packets(bundle.manifest, read_tables(bundle)), rules

    def strategy(self, edge: Profile, cloud: Profile, codecs: Collection[str] | None) -> Strategy:
        return Strategy.of(self.calibration, self.rules, edge, cloud, codecs)

    def networks_alone(self) -> set[str | None]:
        """The names of those that a device without a server can come to run."""
        if self.rules.answers_first:
            allowed = cascade_plans(self.calibration, self.rules)[0]
        else:
            allowed = allowed_plans(self.calibration, self.rules, None)
        return {plan.variant for plan in (*allowed.local, *allowed.fallbacks)}

    def strategy_for(self, edge: Profile, server: ServerInfo | None) -> Strategy:
        """Until the server is known, the edge's profile and the oldest codecs stand in."""
        codecs = {name for name, codec in TOKEN_CODECS.items() if not codec.fitted}
        if server is None:
            codecs |= {name for name, codec in IMAGE_CODECS.items() if codec.usual}
            return self.strategy(edge, edge, codecs)
        if self.packets.tables_hash == server.tables_hash:
            codecs |= set(TOKEN_CODECS)
        else:
            notices.warn_of_other_tables(self.packets.tables_hash, server.tables_hash)
        codecs |= set(IMAGE_CODECS)
        return self.strategy(edge, server.profile, codecs & set(server.codecs or codecs))


class Device:
    """Safe across threads. The lock guards the planner, and is never held while working."""

    def __init__(self, model: Model, engine: Engine, profile: Profile, link: Link | None) -> None:
        self._model, self._engine = model, engine
        self._lock, self._planner = threading.Lock(), Planner()
        self._uplink: Uplink | None = None
        self._warned = False
        if link is None:
            self.strategy = model.strategy(profile, profile, None)
            return
        self.strategy = model.strategy_for(profile, None)
        self._uplink = link(functools.partial(model.strategy_for, profile))

    def connect(self, *, strict: bool) -> None:
        """Meets the server, if it can be reached. With `strict`, another model there raises."""
        if self._uplink:
            self._uplink.probe(LEAST_PADDING).result()
            news = self._uplink.news[0]
            if strict and isinstance(news, ProbeFailed) and isinstance(news.error, OtherModelError):
                raise ValueError(str(news.error))
            self._take_news(self._uplink)

    def answer(self, shot: Shot, started_ms: float, deadline_ms: float | None) -> Result:
        model = self._model
        driver = Driver(model.manifest, self._engine, model.packets, self._uplink, shot, started_ms)
        if self._uplink:
            self._take_news(self._uplink)
        due_ms = None if deadline_ms is None else started_ms + deadline_ms
        frame = FrameMachine(self._planner, self.strategy, due_ms)

        def handle(event: Event) -> list[Action]:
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
