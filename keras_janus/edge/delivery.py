"""Delivering events to an MQTT broker or a webhook, each behind a queue and a thread of its own."""

import json
import logging
import os
import re
import ssl
import sys
import threading
import uuid
from collections import deque
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from keras_janus.core.http import HttpClient, HttpError, without_secrets

logger = logging.getLogger("keras_janus")

PASSWORD_VARIABLE, TOKEN_VARIABLE = "KERAS_JANUS_MQTT_PASSWORD", "KERAS_JANUS_WEBHOOK_TOKEN"
MAX_WAITING = 10_000
PATIENCE_SECONDS = 10.0
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.25, 8.0
# These are about the event. Any other failure may be mended at the receiver, so it is tried again.
_REFUSALS = (400, 409, 413, 422)
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS, _GOODBYE_SECONDS = 15, 2.0
_TOPIC = re.compile(r"(?!\$)[^+#@\x00-\x1f\x7f-\x9f]{1,1000}")

Payload = dict[str, Any]


class Outbox:
    """`put` never waits. `lost` counts the events that overflowed, were refused or were left.

    A receiver's `send` returns once it has the event. Its `name` is safe to show.
    """

    def __init__(self, receiver: "Receiver") -> None:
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
            except OSError as error:
                if isinstance(error, HttpError) and error.status in _REFUSALS:
                    logger.warning("%s refused an event (%s), which is dropped", name, error)
                    return False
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


class Webhook:
    """Posts events as JSON."""

    kind = "webhook"

    def __init__(self, url: str) -> None:
        self._url, self.name = url, without_secrets(url)
        if _split_url("--webhook", url, ("http", "https"), TOKEN_VARIABLE).username is not None:
            raise ValueError(
                f"--webhook takes no user, but a bearer token in ${TOKEN_VARIABLE}. "
                f"Received a user before {self.name}"
            )
        self._http = HttpClient(PATIENCE_SECONDS)
        self._headers = {"Content-Type": "application/json"}
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            if not re.fullmatch(r"[ -~]+", token):
                raise ValueError(f"${TOKEN_VARIABLE} must be one line of ASCII")
            self._headers["Authorization"] = f"Bearer {token}"

    def open(self) -> None:
        """Each event has a connection of its own."""

    def send(self, payload: Payload) -> None:
        headers = self._headers | {"Idempotency-Key": f"{payload['id']}-{payload['kind']}"}
        self._http.post(self._url, json.dumps(payload).encode(), headers)

    def close(self) -> None:
        """Nothing stays open."""


class Broker:
    """Paho's thread connects, reconnects, and sends again what the broker has not confirmed."""

    kind = "mqtt"

    def __init__(self, url: str, device: str) -> None:
        parts = _split_url("--mqtt", url, tuple(_PORTS), PASSWORD_VARIABLE)
        topic = unquote(parts.path).strip("/") or f"keras-janus/{quote(os.fsencode(device), '')}"
        if not _TOPIC.fullmatch(topic) or re.search("[?#]", url):
            raise ValueError(
                "--mqtt's path is a topic of up to 1,000 characters, with no +, #, ? or @, and no "
                f"$ at its start. Received: --mqtt {without_secrets(url)}"
            )
        password = os.environ.get(PASSWORD_VARIABLE)
        if password and not parts.username:
            raise ValueError(
                f"${PASSWORD_VARIABLE} needs a user, as in mqtt://USER@HOST. "
                f"Received: --mqtt {without_secrets(url)}"
            )
        try:
            from paho.mqtt.client import Client
            from paho.mqtt.enums import CallbackAPIVersion
        except ImportError as error:
            raise ImportError("--mqtt needs the paho-mqtt package (the `mqtt` extra)") from error

        self.name = without_secrets(f"{parts.scheme}://{parts.netloc}")
        self._events, self._availability = f"{topic}/events", f"{topic}/availability"
        self._changed, self._confirmed = threading.Condition(), set[int]()
        self._closed = self._warned = False
        self._client = client = Client(CallbackAPIVersion.VERSION2, f"janus{uuid.uuid4().hex[:18]}")
        if parts.username:
            secret: Any = os.fsencode(password) if password else None
            client.username_pw_set(unquote(parts.username), secret)
        if parts.scheme == "mqtts":
            client.tls_set_context(ssl.create_default_context())
        client.will_set(self._availability, "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, int(LONGEST_WAIT_SECONDS))
        client.on_connect, client.on_message = self._on_connect, self._on_availability
        client.on_publish = self._on_publish
        client.on_connect_fail = lambda *_: self._warn(sys.exception())
        client.on_disconnect = lambda *_: self._warn("the connection was lost")
        port = parts.port or _PORTS[parts.scheme]
        client.connect_async(parts.hostname or "", port, _KEEPALIVE_SECONDS)

    def open(self) -> None:
        self._client.loop_start()

    def send(self, payload: Payload) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._client.is_connected() or self._closed)
            self._confirmed.clear()  # The numbers come round again.
        if not self._closed:
            number = self._client.publish(self._events, json.dumps(payload), qos=1).mid
            with self._changed:
                self._changed.wait_for(lambda: number in self._confirmed or self._closed)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        answers = False
        if self._client.is_connected():  # A broker sends no will after a proper goodbye.
            with suppress(RuntimeError):  # The connection has just been lost.
                (goodbye := self._announce("offline")).wait_for_publish(_GOODBYE_SECONDS)
                answers = goodbye.is_published()
        self._client.disconnect()
        if answers:  # A process that ends before the thread has disconnected sets off the will too.
            self._client.loop_stop()

    def _announce(self, state: str) -> Any:
        return self._client.publish(self._availability, state, qos=1, retain=True)

    def _on_connect(self, client: Any, _data: Any, _flags: Any, reason: Any, _more: Any) -> None:
        if reason.is_failure:
            self._warn(f"{reason}: see the URL's user and ${PASSWORD_VARIABLE}")
            return
        if self._warned:
            logger.info("%s takes events again", self.name)
        self._warned = False
        self._announce("online")
        client.subscribe(self._availability)
        with self._changed:
            self._changed.notify_all()

    def _on_availability(self, _client: Any, _data: Any, message: Any) -> None:
        # After a power cut, the former process's will may come later than our greeting.
        if message.payload == b"offline" and not self._closed:
            self._announce("online")

    def _on_publish(self, _client: Any, _data: Any, number: int, *_: Any) -> None:
        with self._changed:
            self._confirmed.add(number)
            self._changed.notify_all()

    def _warn(self, cause: object) -> None:
        if not (self._warned or self._closed):
            logger.warning("Cannot deliver to %s (%s). Events wait for it", self.name, cause)
        self._warned = True


Receiver = Broker | Webhook


def _split_url(flag: str, url: str, schemes: tuple[str, ...], variable: str) -> SplitResult:
    """`variable` is where the password belongs."""
    received = f"Received: {flag} {without_secrets(url):.200}"
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        usable = all([parts.scheme in schemes, host, parts.port != 0, re.fullmatch("[!-~]+", url)])
    except ValueError:  # Its message may quote a password.
        usable = False
    if not usable:
        raise ValueError(
            f"{flag} takes a URL that starts with {' or '.join(f'{x}://' for x in schemes)} and a "
            f"host, with no password, and with %XX for a space or what is not ASCII. {received}"
        )
    if parts.password is not None:
        raise ValueError(
            f"Other users of the machine can see {flag}'s URL, so put its secret in ${variable}. "
            + received
        )
    return parts
