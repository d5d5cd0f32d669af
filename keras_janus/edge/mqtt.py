"""Publishing to an MQTT broker: events, availability, present labels, and their discovery."""

import json
import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from keras_janus import __version__
from keras_janus.core.http import tls_context, without_secrets
from keras_janus.edge import delivery
from keras_janus.edge.delivery import Payload, Receiver, short_hash, split_url

try:
    from paho.mqtt.client import Client
    from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
except ImportError as error:
    raise ImportError("--mqtt needs the paho-mqtt package (the `mqtt` extra)") from error

logger = logging.getLogger("keras_janus")

PASSWORD_VARIABLE = "KERAS_JANUS_MQTT_PASSWORD"
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS, _POLL_SECONDS = 15, 0.1
_TOPIC = re.compile(r"(?!\$)[^+#@\x00-\x1f\x7f-\x9f]{1,1000}")
# Home Assistant takes a state of up to 255 characters, and "unknown" is its word for none.
_SENSOR_TEMPLATE = (
    "{{ (value_json.labels | map('default', 'unknown item', true) | join(', '))[:255] "
    "or 'nothing' }}"
)
_EVENT_TEMPLATE = "{{ dict(value_json, event_type=value_json.kind) | tojson }}"


class Broker(Receiver):
    """Publishes at QoS 1, by MQTT 5 if the broker can: only that reports a topic that is denied.

    Args:
        name: Gives the topic, if the URL has none.
        regions: The names of those that have a present label.
    """

    kind = "mqtt"

    def __init__(
        self,
        url: str,
        name: str,
        regions: Iterable[str | None] = (None,),
        ca_file: Path | None = None,
        home_assistant: bool = False,
    ) -> None:
        self._url = parts = split_url("--mqtt", url, tuple(_PORTS), PASSWORD_VARIABLE)
        self._topic = unquote(parts.path).strip("/") or f"keras-janus/{_level(name)}"
        if not _TOPIC.fullmatch(self._topic) or re.search("[?#]", url):
            raise ValueError(
                "--mqtt's path is a topic of up to 1,000 characters, with no +, #, ? or @, and no "
                f"$ at its start. Received: --mqtt {without_secrets(url)}"
            )
        self._password: Any = os.fsencode(os.environ.get(PASSWORD_VARIABLE, "")) or None
        if self._password and not parts.username:
            raise ValueError(
                f"${PASSWORD_VARIABLE} needs a user, as in mqtt://USER@HOST. "
                f"Received: --mqtt {without_secrets(url)}"
            )
        self.name = without_secrets(f"{parts.scheme}://{parts.netloc}")
        self.key, self._device = f"{self.name}/{self._topic}", name
        self._availability, self._events = f"{self._topic}/availability", f"{self._topic}/events"
        self._tls = tls_context(ca_file, also_system=True) if parts.scheme == "mqtts" else None
        self._labels: dict[str | None, dict[str, str | None]] = {x: {} for x in regions}  # By id.
        self._discovery = self._discovery_messages() if home_assistant else {}
        self._client: Any = None
        self._greeting: Any = None  # The broker's answer to the connection.
        self._unconfirmed: dict[int, str] = {}  # The topic, by the message's number.
        self._denied: dict[str, str] = {}  # The reason, by topic.

    def open(self, slot: int) -> None:
        # With the id of the last start, the broker ends a session that a power cut has left, and
        # sends its will, before our greeting.
        address = uuid.getnode()  # It tells cloned boards apart. With bit 40 set, it is random.
        board = "" if address >> 40 & 1 else str(address)
        self._id = "janus" + short_hash(self.key, self._device, board, str(slot))
        if slot:
            logger.warning("Another `watch` publishes to %s: give each its own topic", self._topic)

    def keep_alive(self) -> None:
        if self._client is None:
            self._connect()
        self._run_until(lambda: True)

    def send(self, payload: Payload) -> None:
        self._denied.pop(self._events, None)
        number = self._publish(self._events, json.dumps(payload), retain=False)
        self._run_until(lambda: number not in self._unconfirmed)
        if reason := self._denied.get(self._events):
            raise OSError(f"it denies the topic {self._events}: {reason}")
        labels = self._labels.setdefault(region := payload["region"], {})
        if payload["kind"] == "start":
            labels[payload["id"]] = payload["label"]
        else:
            labels.pop(payload["id"], None)
        self._publish_state(region)

    def close(self) -> None:
        if self._client is not None:  # A broker sends no will after a proper goodbye.
            self._client.on_message = None
            number = self._publish(self._availability, "offline")
            with suppress(OSError):
                self._run_until(lambda: number not in self._unconfirmed)
                self._client.disconnect()

    def _connect(self) -> None:
        for protocol in (MQTTProtocolVersion.MQTTv5, MQTTProtocolVersion.MQTTv311):
            client, self._greeting = self._new_client(protocol), None
            port = self._url.port or _PORTS[self._url.scheme]
            client.connect(self._url.hostname or "", port, _KEEPALIVE_SECONDS)
            self._client, self._unconfirmed = client, {}
            with suppress(OSError):  # Some older brokers just hang up.
                self._run_until(lambda: self._greeting is not None)
            if self._greeting not in (None, "Unsupported protocol version"):
                break
        if self._client is None:
            refusal = f"{self._greeting}: see the URL's user and ${PASSWORD_VARIABLE}"
            raise OSError("it gave no MQTT reply" if self._greeting is None else refusal)
        if client.protocol != MQTTProtocolVersion.MQTTv5:
            logger.info("%s speaks MQTT 3.1.1, which cannot report a denied topic", self.name)
        for topic, config in self._discovery.items():
            self._publish(topic, json.dumps(config))
        for region in self._labels:
            self._publish_state(region)
        self._publish(self._availability, "online")
        client.subscribe(self._availability)

    def _new_client(self, protocol: MQTTProtocolVersion) -> Client:
        version = CallbackAPIVersion.VERSION2
        client = _Client(version, self._id, protocol=protocol, reconnect_on_failure=False)
        if self._url.username:
            client.username_pw_set(unquote(self._url.username), self._password)
        if self._tls:
            client.tls_set_context(self._tls)
        client.will_set(self._availability, "offline", qos=1, retain=True)
        client.on_connect, client.on_publish = self._on_connect, self._on_publish
        client.on_message = self._on_availability
        return client

    def _run_until(self, done: Callable[[], bool]) -> None:
        """Paho has no thread here. On a failure the connection is dropped, for a new one."""
        give_up = time.monotonic() + delivery.PATIENCE_SECONDS
        with suppress(Exception):  # Paho's parser raises many kinds of error on foreign bytes.
            while time.monotonic() < give_up:
                if self._client.loop(0 if done() else _POLL_SECONDS):
                    break
                if done():
                    return
        if connection := self._client.socket():
            connection.close()
        self._client = None
        raise OSError("the connection was lost")

    def _publish(self, topic: str, text: str, *, retain: bool = True) -> int:
        number: int = self._client.publish(topic, text, qos=1, retain=retain).mid
        self._unconfirmed[number] = topic
        return number

    def _publish_state(self, region: str | None) -> None:
        labels = list(self._labels[region].values())
        state = {"region": region, "label": labels[-1] if labels else None, "labels": labels}
        self._publish(self._state_topic(region), json.dumps(state))

    def _state_topic(self, region: str | None) -> str:
        return f"{self._topic}/state" + (f"/{_level(region)}" if region else "")

    def _discovery_messages(self) -> dict[str, Payload]:
        """For Home Assistant, by topic: an entity for the events, and a sensor for each region."""
        device = f"keras_janus_{short_hash(self._topic)}"
        shared = {
            "device": {"identifiers": [device], "name": self._topic, "sw_version": __version__},
            "origin": {"name": "keras-janus"},
            "availability_topic": self._availability,
            "qos": 1,
        }
        events = {"name": "Events", "state_topic": self._events, "event_types": ["start", "end"]}
        entities = {("event", device): events | {"value_template": _EVENT_TEMPLATE}}
        for region in self._labels:
            entities["sensor", f"{device}_{short_hash(region or '')}"] = {
                "name": region or "Label",
                "state_topic": self._state_topic(region),
                "value_template": _SENSOR_TEMPLATE,
            }
        return {
            f"homeassistant/{component}/{unique}/config": config | shared | {"unique_id": unique}
            for (component, unique), config in entities.items()
        }

    def _on_connect(self, _client: Any, _data: Any, _flags: Any, reason: Any, _more: Any) -> None:
        self._greeting = reason

    def _on_publish(self, _client: Any, _data: Any, number: int, reason: Any, _more: Any) -> None:
        topic = self._unconfirmed.pop(number, None)
        if topic and reason.is_failure:
            if topic not in (self._events, *self._denied):
                logger.warning("%s denies the topic %s: %s", self.name, topic, reason)
            self._denied[topic] = str(reason)

    def _on_availability(self, _client: Any, _data: Any, message: Any) -> None:
        # Another process on this topic has stopped, and this one still runs.
        if message.payload == b"offline" and self._availability not in self._denied:
            self._publish(self._availability, "online")


class _Client(Client):
    def _handle_connack(self) -> Any:
        """A broker that does not look at the version accepts MQTT 5 in 3.1.1, and speaks that."""
        if self._in_packet["packet"] == b"\0\0":
            self._protocol = MQTTProtocolVersion.MQTTv311
        return super()._handle_connack()


def _level(name: str) -> str:
    """As one level of a topic."""
    return quote(os.fsencode(name), "")
