"""Talking to the server in the background, and telling the controller what was learnt."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import TypeVar
from weakref import WeakSet

import numpy as np

from keras_janus.core.clock import now_ms
from keras_janus.edge.connection import Cancellation, ConfigurationError
from keras_janus.edge.remote import Remote, ServerInfo
from keras_janus.planning.controller import Controller, Exchange
from keras_janus.planning.scheduler import Choice, Scheduler

logger = logging.getLogger("keras_janus")

T = TypeVar("T")
Answer = tuple[np.ndarray, Exchange, float]


def _in_background(work: Callable[[], T]) -> Future[T]:
    # An executor would refuse work once the main thread has returned, and hold up the exit.
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="keras-janus", daemon=True).start()
    return future


class Call:
    """A frame that is on its way."""

    def __init__(self, future: "Future[Answer]", cancellation: Cancellation) -> None:
        self.future, self.cancel = future, cancellation.cancel

    def wait(self, limit_ms: float) -> bool:
        """Whether the call ended, well or badly, within the limit."""
        return bool(wait([self.future], limit_ms / 1e3).done)

    def succeeded(self) -> bool:
        return self.future.done() and self.future.exception() is None

    @property
    def error(self) -> BaseException | None:
        return self.future.exception() if self.future.done() else None


class Uplink:
    """`lock` guards `controller`. `scheduler_for` makes the scheduler for a newly met server."""

    def __init__(
        self,
        remote: Remote,
        controller: Controller,
        lock: threading.Lock,
        scheduler_for: Callable[[ServerInfo], Scheduler],
    ) -> None:
        self._remote, self._controller, self._lock = remote, controller, lock
        self._scheduler_for = scheduler_for
        self._sending: WeakSet[Cancellation] = WeakSet()
        self._probing = Cancellation()
        self._known: ServerInfo | None = None
        self._misconfigured: ConfigurationError | None = None
        self._reported = False

    def raise_if_misconfigured(self) -> None:
        """Raises what a probe has found out. The next probe finds it again if it still holds."""
        error, self._misconfigured = self._misconfigured, None
        if error:
            raise error

    def probe(self) -> None:
        """Measures the link, blocking."""
        try:
            ping_ms, padded = self._remote.probe(self._probing)
            self._adopt_server()
        except Exception as error:  # The controller allows no other probe until this one ends.
            if isinstance(error, ConfigurationError):
                self._misconfigured = error
            else:
                self._report(error)
            with self._lock:
                self._controller.probe_failed(now_ms())
        else:
            with self._lock:
                self._controller.probed(now_ms(), ping_ms, padded)

    def probe_if_due(self, choice: Choice, budget_ms: float | None) -> None:
        with self._lock:
            due = self._controller.start_probe(now_ms(), choice, budget_ms)
        if due:
            _in_background(self.probe)

    def send(self, packet: bytes, timeout_ms: float) -> Call:
        cancellation = Cancellation()
        with self._lock:
            self._sending.add(cancellation)
        infer = partial(self._remote.infer, packet, timeout_ms, cancellation)
        return Call(_in_background(infer), cancellation)

    def answered(self, choice: Choice, exchange: Exchange) -> None:
        with self._lock:
            self._controller.answered(now_ms(), choice, exchange)
            recovered, self._reported = self._reported, False
        if recovered:
            logger.info("%s answers again", self._remote.connections.url)

    def unanswered(self, cause: object) -> None:
        with self._lock:
            self._controller.unanswered(now_ms())
        self._report(cause)

    def close(self) -> None:
        with self._lock:
            for cancellation in (self._probing, *self._sending):
                cancellation.cancel()
        self._remote.connections.close()

    def _adopt_server(self) -> None:
        info = self._remote.info
        if info and info is not self._known:
            scheduler = self._scheduler_for(info)
            with self._lock:
                self._known, self._controller.scheduler = info, scheduler

    def _report(self, cause: object) -> None:
        with self._lock:
            reported, self._reported = self._reported, True
        if not reported and not self._probing.cancelled:
            url = self._remote.connections.url
            logger.warning("No answer from %s (%s). The edge answers meanwhile.", url, cause)
