"""A bounded queue before one receiver, emptied in order by a thread of its own."""

import logging
import threading
from collections import deque
from typing import Any, Protocol

logger = logging.getLogger("keras_janus")

MAX_WAITING = 10_000
PATIENCE_SECONDS = 10.0
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.25, 8.0

Payload = dict[str, Any]


class RefusedError(Exception):
    """The receiver will never take this event, though it may take the next."""


class Receiver(Protocol):
    """`name` is safe to show, and `kind` labels metrics."""

    kind: str
    name: str

    def open(self) -> None:
        """Never waits for the network."""

    def send(self, payload: Payload) -> None:
        """Returns once the receiver has it. An `OSError` asks for another try."""

    def close(self) -> None: ...


class Outbox:
    """`put` never waits. `lost` counts the events that overflowed, were refused or were left."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver, self.lost = receiver, 0
        self._queue: deque[Payload] = deque()  # The first is being sent.
        self._changed, self._closed = threading.Condition(), False
        self._overflowing = False
        receiver.open()
        threading.Thread(target=self._run, name="keras-janus-outbox", daemon=True).start()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def put(self, payload: Payload) -> None:
        with self._changed:
            self._queue.append(payload)
            if len(self._queue) > MAX_WAITING:
                del self._queue[1]
                self.lost += 1
                if not self._overflowing:
                    self._overflowing, told = True, (MAX_WAITING, self.receiver.name)
                    logger.warning("%d events wait for %s, so the oldest are dropped", *told)
            self._changed.notify_all()

    def close(self) -> None:
        """Goes on delivering until none has gone for `PATIENCE_SECONDS`."""
        try:
            with self._changed:
                while self._queue and self._changed.wait(PATIENCE_SECONDS):
                    pass
        finally:  # Also if Ctrl-C cuts the wait short.
            self._give_up()

    def _give_up(self) -> None:
        with self._changed:
            self.lost += len(self._queue)
            self._queue.clear()
            self._closed = True
            self._changed.notify_all()
        self.receiver.close()
        if self.lost:
            logger.warning("Events that never reached %s: %d", self.receiver.name, self.lost)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if self._closed:
                    return
                payload = self._queue[0]
            taken = self._deliver(payload)
            with self._changed:
                if self._closed:
                    return
                self._queue.popleft()
                self.lost += not taken
                if self._overflowing and not self._queue:
                    self._overflowing, told = False, (self.receiver.name, self.lost)
                    logger.warning("%s has caught up. Events lost so far: %d", *told)
                self._changed.notify_all()

    def _deliver(self, payload: Payload) -> bool:
        wait, name = 0.0, self.receiver.name
        while True:
            try:
                self.receiver.send(payload)
            except RefusedError as error:
                logger.warning("%s refused an event (%s), which is dropped", name, error)
                return False
            except OSError as error:
                if not (wait or self._closed):
                    logger.warning("Cannot deliver to %s (%s). Events wait for it", name, error)
                wait = min(2 * wait or FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS)
                with self._changed:
                    if self._changed.wait_for(lambda: self._closed, wait):
                        return False
            else:
                if wait:
                    logger.info("%s takes events again", name)
                return True
