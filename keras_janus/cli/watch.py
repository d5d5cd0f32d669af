"""`keras-janus watch`."""

import json
import logging
import re
import signal
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from keras_janus.cli.classify import DEFAULT_CLIENT, ClientOptions, record, summary
from keras_janus.cli.common import (
    AsJson,
    BundlePath,
    Positional,
    Regions,
    option,
    parse_regions,
    task_of,
)
from keras_janus.core.files import check_output_file
from keras_janus.core.terminal import printable, say
from keras_janus.edge.client import Client
from keras_janus.edge.delivery import Outbox, Receiver, Webhook, short_hash
from keras_janus.edge.events import HOLD_SECONDS, Event, payload
from keras_janus.edge.result import Result
from keras_janus.media.streams import save_preview

logger = logging.getLogger("keras_janus")

Take = Callable[[Result], None]


@option(name="*", group="Frames")
@dataclass(frozen=True)
class FrameOptions:
    """The arguments that `Client.stream` and `Client.events` share.

    Args:
        fps: The most frames to take a second.
        live: Take only the newest frame. Default: unless it is a recording.
        skip_unchanged: Reuse the last answer while nothing moves.
        smooth_seconds: Average the scores over about this long.
        collect: Save distinct frames in this folder, to teach later: up to 1,000, the hardest.
    """

    fps: float | None = None
    live: Annotated[bool | None, option(negative="--no-live")] = None
    skip_unchanged: bool = False
    smooth_seconds: float = 0
    collect: Path | None = None


@option(name="*", group="Events")
@dataclass(frozen=True)
class EventOptions:
    """The flags that need `--events`. Each is None or False unless it was given.

    Args:
        hold_seconds: How long a label must hold, or be gone, for an event. Default: 0.5.
        ignore: A label that gives no event. May be repeated.
        mqtt: Publish events to mqtt://USER@HOST/TOPIC, with any $KERAS_JANUS_MQTT_PASSWORD.
        home_assistant: Also publish what lets Home Assistant find the events and the labels.
        webhook: Post events to this URL as JSON, with any $KERAS_JANUS_WEBHOOK_TOKEN.
        name: This camera's name in events, and in the default topic. Default: the host's.
    """

    hold_seconds: float | None = None
    ignore: Annotated[list[str] | None, option(metavar="LABEL")] = None
    mqtt: str | None = None
    home_assistant: bool = False
    webhook: str | None = None
    name: str | None = None

    def check(self, events: bool) -> None:
        for name, value in vars(self).items():
            if value is not None and value is not False and not events:
                raise ValueError(f"--{name.replace('_', '-')} needs --events")
        if self.home_assistant and self.mqtt is None:
            raise ValueError("--home-assistant needs --mqtt")

    def receivers(
        self, source: str, regions: Sequence[str | None], ca_file: Path | None
    ) -> list[Receiver]:
        receivers: list[Receiver] = []
        if self.mqtt is not None:
            from keras_janus.edge.mqtt import Broker

            # Each camera of a host has a topic of its own, which outlasts a change of password.
            camera = short_hash(re.sub("//.*@", "//", source))[:6]
            name = self.name or f"{socket.gethostname()}-{camera}"
            receivers.append(Broker(self.mqtt, name, regions, ca_file, self.home_assistant))
        if self.webhook is not None:
            receivers.append(Webhook(self.webhook, ca_file))
        return receivers


_DEFAULT_FRAMES, _DEFAULT_EVENTS = FrameOptions(), EventOptions()


def watch(
    bundle: BundlePath,
    source: Positional[str],
    /,
    *,
    region: Regions = (),
    save_frame: Path | None = None,
    changes: bool = False,
    frames: FrameOptions = _DEFAULT_FRAMES,
    events: Annotated[bool, option(group="Events")] = False,
    of_events: EventOptions = _DEFAULT_EVENTS,
    metrics_port: Annotated[int | None, option(least=0, most=65535, group="Metrics")] = None,
    metrics_host: Annotated[str | None, option(group="Metrics")] = None,
    options: ClientOptions = DEFAULT_CLIENT,
    as_json: AsJson = False,
) -> int:
    """The exit status is 1 if an event could not be delivered.

    Args:
        source: A video, a camera's number or device, an RTSP or HTTP URL, or - for standard input.
            The password for rtsp://USER@HOST comes from $KERAS_JANUS_CAMERA_PASSWORD.
        save_frame: Only save the first frame, with the regions drawn on it.
        changes: Print only when the label changes.
        events: Print a start and an end for each item.
        metrics_port: Serve Prometheus metrics on this port.
        metrics_host: The address of the metrics. Default: 127.0.0.1.
    """
    regions = parse_regions(region)
    if save_frame:
        check_output_file("--save-frame", save_frame, [Path(source)])
        save_preview(source, regions, save_frame)
        logger.info("Saved %s", save_frame)
        return 0
    if events and changes:
        raise ValueError("Give --events or --changes. Received both")
    of_events.check(events)
    if metrics_host is not None and metrics_port is None:
        raise ValueError("--metrics-host needs --metrics-port")
    if changes and not task_of(bundle).has_classes:
        raise ValueError(f"{bundle} holds an embedding model, which has no label for --changes")
    device = of_events.name or socket.gethostname()
    receivers = of_events.receivers(source, list(regions) or [None], options.ca_file)
    looking: dict[str, Any] = vars(frames) | {"regions": regions}
    outboxes: list[Outbox] = []
    with ExitStack() as stack:
        count = stack.enter_context(_counting(metrics_host or "127.0.0.1", metrics_port, outboxes))
        client = stack.enter_context(Client(bundle, **vars(options), allow_other_model=True))
        if not events:
            results = stack.enter_context(closing(client.stream(source, **looking)))
            show = stack.enter_context(_printer(as_json, changes))
            for result in results:
                count(result)
                show(result)
            return 0
        hold = HOLD_SECONDS if of_events.hold_seconds is None else of_events.hold_seconds
        found = client.events(
            source, hold_seconds=hold, ignore=of_events.ignore or (), on_result=count, **looking
        )
        outboxes += [stack.enter_context(closing(Outbox(receiver))) for receiver in receivers]
        stack.enter_context(_closed_by_signals(client))
        for event in stack.enter_context(closing(found)):
            message = payload(event, device)
            for outbox in outboxes:
                outbox.put(message)
            say(json.dumps(message) if as_json else _event_line(event))
    return int(any(outbox.lost or outbox.waiting for outbox in outboxes))


@contextmanager
def _counting(host: str, port: int | None, outboxes: Sequence[Outbox]) -> Iterator[Take]:
    """Takes each result, for the closing totals and for any metrics."""
    sums: Counter[str] = Counter()
    metrics = None

    def count(result: Result) -> None:
        sums.update(frames=1, reused=result.reused, dropped=result.dropped, sent=result.bytes_sent)
        if metrics is not None:
            metrics.count(result)

    with ExitStack() as stack:
        stack.callback(_log_totals, sums)
        if port is not None:
            from keras_janus.edge.metrics import DeviceMetrics

            metrics = DeviceMetrics(outboxes)
            stack.enter_context(metrics.served(host, port))
        yield count


def _log_totals(sums: Counter[str]) -> None:
    if sums:
        line = "{frames:,} answered, {reused:,} reused, {dropped:,} dropped, {sent:,} bytes sent"
        logger.info("Frames: %s", line.format_map(sums))


@contextmanager
def _closed_by_signals(client: Client) -> Iterator[None]:
    """SIGTERM and Ctrl-C end the stream between two frames, so that each start gets its end."""
    received = []

    def restore() -> None:
        for number, handler in former.items():
            signal.signal(number, handler)

    def stop(number: int, _frame: object) -> None:
        received.append(number)
        restore()
        threading.Thread(target=client.close).start()  # This thread may hold the client's lock.

    former = {number: signal.signal(number, stop) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        restore()
    if signal.SIGINT in received:
        raise KeyboardInterrupt


@contextmanager
def _printer(as_json: bool, changes: bool) -> Iterator[Take]:
    """On a terminal, a line a region is drawn again and again, unless each is worth keeping."""
    if as_json or changes or not sys.stdout.isatty():
        show: Take = (lambda x: print(json.dumps(_record(x)))) if as_json else _say
        yield _on_change(show) if changes else show
        return
    from rich.live import Live
    from rich.text import Text

    lines: dict[str | None, str] = {}

    def draw(result: Result) -> None:
        lines[result.region] = printable(_line(result))
        screen.update(Text("\n".join(lines.values())))

    with Live(redirect_stderr=sys.stderr.isatty()) as screen:
        yield draw


def _event_line(event: Event) -> str:
    what = f"{event.kind} {'unknown' if event.label is None else event.label}"
    if event.kind == "end":
        what += f" ({event.reason})"
    elif event.label is None:
        what += f", nearest {event.top[0]['label']}"
    elif own := [x for x in event.top if x["label"] == event.label]:
        what += f" {own[0]['probability']:.1%}"
    return f"{_place(event)}: {what}"


def _on_change(show: Take) -> Take:
    shown: dict[str | None, object] = {}

    def take(result: Result) -> None:
        # A sigmoid model's answer also changes when an output crosses one half.
        sides = (result.logits > 0).tolist() if result.output_kind == "sigmoid" else []
        answer = -1 if result.unknown else result.label, sides
        if answer != shown.get(result.region):
            shown[result.region] = answer
            show(result)

    return take


def _say(result: Result) -> None:
    say(_line(result))


def _place(item: Result | Event) -> str:
    return f"{item.seconds:.2f} s" + (f", {item.region}" if item.region else "")


def _line(result: Result) -> str:
    notes = ", reused" * result.reused + f", {result.dropped} dropped" * bool(result.dropped)
    return f"{_place(result)}: {summary(result)}{notes}"


def _record(result: Result) -> dict[str, object]:
    return {
        "seconds": round(result.seconds or 0, 4),
        **record(result),
        "reused": result.reused,
        "dropped": result.dropped,
        "age_ms": result.age_ms and round(result.age_ms, 2),
    }
