"""Talking to the server in the background. What a probe finds waits in a queue for the caller."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from keras_janus.core.activations import Activations
from keras_janus.core.clock import now_ms
from keras_janus.edge.connection import Cancellation, ConfigurationError, OtherModelError
from keras_janus.edge.estimates import Exchange
from keras_janus.edge.planner import Strategy
from keras_janus.edge.remote import Remote, ServerInfo

logger = logging.getLogger("keras_janus")

T = TypeVar("T")


@dataclass(frozen=True)
class Probed:
    """`strategy` is set if the server is new, or has changed."""

    at_ms: float
    ping: Exchange
    padded: Exchange | None
    strategy: Strategy | None


@dataclass(frozen=True)
class ProbeFailed:
    at_ms: float
    error: Exception


@dataclass(frozen=True)
class Call:
    """A frame that is on its way."""

    future: Future[tuple[Activations, Exchange]]
    cancel: Callable[[], None]


class Uplink:
    """Safe across threads. `strategy_for` is a pure function, called off the frames' threads."""

    def __init__(self, remote: Remote, strategy_for: Callable[[ServerInfo], Strategy]) -> None:
        self._remote, self._strategy_for = remote, strategy_for
        self.news: deque[Probed | ProbeFailed] = deque()
        self._under_way: set[Cancellation] = set()
        self._known: ServerInfo | None = None
        self._reported: set[bool] = set()
        self._closed = False

    def probe(self, padding: int) -> Future[None]:
        """Measures the link, and adds to `news`."""

        def work(cancellation: Cancellation) -> None:
            try:
                ping = self._remote.probe(0, cancellation)
                padded = self._remote.probe(padding, cancellation) if padding else None
                at_ms, info = now_ms(), self._remote.info
                strategy = self._strategy_for(info) if info and info is not self._known else None
                self._known = info
                self.news.append(Probed(at_ms, ping, padded, strategy))
            except Exception as error:  # The planner starts no other probe until this one ends.
                self.news.append(ProbeFailed(now_ms(), error))

        return self._start(work, Cancellation())

    def send(self, packet: bytes, timeout_ms: float) -> Call:
        cancellation = Cancellation()
        future = self._start(lambda c: self._remote.infer(packet, timeout_ms, c), cancellation)
        return Call(future, cancellation.cancel)

    def report_failure(self, cause: BaseException | str) -> None:
        """Raises a `ConfigurationError`. Logs an outage, or a model's leaving, only once."""
        if isinstance(cause, ConfigurationError):
            raise cause
        kind = isinstance(cause, OtherModelError)
        if kind not in self._reported and not self._closed:
            self._reported |= {kind, False}
            url = self._remote.connections.url
            logger.warning("No answer from %s (%s). The edge answers meanwhile.", url, cause)

    def report_answer(self) -> None:
        reported, self._reported = self._reported, set()
        if reported:
            logger.info("%s answers again", self._remote.connections.url)

    def close(self) -> None:
        self._closed = True
        with suppress(KeyError):
            while True:
                self._under_way.pop().cancel()
        self._remote.connections.close()

    def _start(self, work: Callable[[Cancellation], T], cancellation: Cancellation) -> Future[T]:
        # An executor would refuse work once the main thread has returned, and hold up the exit.
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work(cancellation))
            except Exception as error:
                future.set_exception(error.with_traceback(None))  # A traceback holds the packet.
            finally:
                self._under_way.discard(cancellation)

        self._under_way.add(cancellation)
        if self._closed:
            cancellation.cancel()
        threading.Thread(target=run, name="keras-janus", daemon=True).start()
        return future
