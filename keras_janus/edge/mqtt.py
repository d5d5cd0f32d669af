"""Publishing events to an MQTT broker, at QoS 1, with an availability topic."""

import json
import logging
import os
import re
import ssl
import sys
import threading
import uuid
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from keras_janus.core.http import without_secrets
from keras_janus.edge.outbox import LONGEST_WAIT_SECONDS, Payload
from keras_janus.edge.urls import split_url

logger = logging.getLogger("keras_janus")

PASSWORD_VARIABLE = "KERAS_JANUS_MQTT_PASSWORD"
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS, _GOODBYE_SECONDS = 15, 2.0
_TOPIC = re.compile(r"(?!\$)[^+#@\x00-\x1f\x7f-\x9f]{1,1000}")


class Broker:
    """Paho's thread connects, reconnects, and sends again what the broker has not confirmed."""

    kind = "mqtt"

    def __init__(self, url: str, device: str) -> None:
        parts = split_url("--mqtt", url, tuple(_PORTS), PASSWORD_VARIABLE)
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
