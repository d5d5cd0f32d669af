"""`keras-janus watch`."""

import json
import logging
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keras_janus.cli import client_options as options
from keras_janus.cli import watch_output as output
from keras_janus.cli.common import AsJson, BundleArgument, Threads
from keras_janus.cli.regions import RegionOption, parse_regions
from keras_janus.cli.runtimes import Providers, Runtime
from keras_janus.core.terminal import say

if TYPE_CHECKING:
    from keras_janus.edge.client import Client
    from keras_janus.edge.outbox import Outbox, Receiver
    from keras_janus.edge.result import Result

logger = logging.getLogger("keras_janus")

_SOURCE = "A video, a camera's number or device, an RTSP or HTTP URL, or - for standard input."
_MQTT = "Publish events to mqtt://USER@HOST/TOPIC, with any $KERAS_JANUS_MQTT_PASSWORD."
_WEBHOOK = "Post events here as JSON, with any $KERAS_JANUS_WEBHOOK_TOKEN."


def watch(
    bundle: BundleArgument,
    source: Annotated[str, typer.Argument(help=_SOURCE)],
    fps: Annotated[float | None, typer.Option(help="The most frames to take a second.")] = None,
    skip_unchanged: Annotated[
        bool, typer.Option("--skip-unchanged", help="Reuse the last answer while nothing moves.")
    ] = False,
    smooth_seconds: Annotated[
        float, typer.Option(help="Average the scores over about this long.")
    ] = 0,
    changes: Annotated[
        bool, typer.Option("--changes", help="Print only when the label changes.")
    ] = False,
    live: Annotated[
        bool | None,
        typer.Option(
            "--live/--no-live",
            help="Take only the newest frame. Default: unless it is a recording.",
        ),
    ] = None,
    region: RegionOption = None,
    save_frame: Annotated[
        Path | None, typer.Option(help="Only save the first frame, with the regions drawn on it.")
    ] = None,
    events: Annotated[
        bool, typer.Option("--events", help="Print a start and an end for each item.")
    ] = False,
    hold_seconds: Annotated[
        float | None,
        typer.Option(help="How long a label must hold, or be gone, for an event. Default: 0.5."),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(help="A label that gives no event. May be repeated.")
    ] = None,
    mqtt: Annotated[str | None, typer.Option(metavar="URL", help=_MQTT)] = None,
    webhook: Annotated[str | None, typer.Option(metavar="URL", help=_WEBHOOK)] = None,
    name: Annotated[
        str | None, typer.Option(help="This device's name in events. Default: the host's.")
    ] = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve Prometheus metrics on this port.")
    ] = None,
    metrics_host: Annotated[
        str | None, typer.Option(help="The address of the metrics. Default: 127.0.0.1.")
    ] = None,
    server: options.Server = None,
    deadline_ms: options.Deadline = None,
    cost: options.Cost = None,
    mean_cost: options.MeanCost = None,
    offload: options.Offload = "auto",
    min_agreement: options.MinAgreement = None,
    known_share: options.KnownShare = None,
    point: Annotated[int | None, typer.Option(help="Force the split point.")] = None,
    alpha: options.Alpha = None,
    policy: options.Policy = "adaptive",
    fallback: options.Fallback = "race",
    allow_images: options.AllowImages = True,
    codec: options.Codec = None,
    ca_file: options.CaFile = None,
    runtime: Runtime = "auto",
    providers: Providers = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Follow a camera or a video. A server's bearer token comes from $KERAS_JANUS_TOKEN."""
    from keras_janus.bundle.folder import BundleFolder
    from keras_janus.core.files import check_output_file
    from keras_janus.edge.events import HOLD_SECONDS, payload
    from keras_janus.edge.options import Rules
    from keras_janus.edge.outbox import Outbox
    from keras_janus.media.streams import save_preview

    rules = Rules(
        policy, point, alpha, min_agreement, allow_images, codec, fallback, cost, offload, mean_cost
    )
    regions = parse_regions(region)
    if save_frame:
        check_output_file("--save-frame", save_frame, [Path(source)])
        save_preview(source, regions, save_frame)
        logger.info("Saved %s", save_frame)
        return
    delivery = {"mqtt": mqtt, "webhook": webhook, "name": name}
    _check_flags(events, changes, hold_seconds=hold_seconds, ignore=ignore, **delivery)
    if metrics_host is not None and metrics_port is None:
        raise ValueError("--metrics-host needs --metrics-port")
    if changes and BundleFolder.open(bundle).output_kind == "embedding":
        raise ValueError(f"{bundle} holds an embedding model, which has no label for --changes")
    device = name or socket.gethostname()
    receivers = _receivers(mqtt, webhook, device)
    looking: dict[str, Any] = {"regions": regions, "fps": fps, "live": live}
    looking |= {"skip_unchanged": skip_unchanged, "smooth_seconds": smooth_seconds}
    outboxes: list[Outbox] = []
    with ExitStack() as stack:
        count = stack.enter_context(_counting(metrics_host or "127.0.0.1", metrics_port, outboxes))
        client = options.open_client(
            bundle,
            server,
            rules,
            deadline_ms,
            ca_file,
            threads,
            runtime,
            providers,
            known_share=known_share,
            allow_other_model=True,
        )
        stack.enter_context(client)
        if not events:
            results = stack.enter_context(closing(client.stream(source, **looking)))
            show = stack.enter_context(output.printer(as_json, changes))
            for result in results:
                count(result)
                show(result)
            return
        hold = HOLD_SECONDS if hold_seconds is None else hold_seconds
        found = client.events(
            source, hold_seconds=hold, ignore=ignore or (), on_result=count, **looking
        )
        outboxes += [stack.enter_context(closing(Outbox(receiver))) for receiver in receivers]
        stack.enter_context(_closed_by_signals(client))
        for event in stack.enter_context(closing(found)):
            record = payload(event, device)
            for outbox in outboxes:
                outbox.put(record)
            say(json.dumps(record) if as_json else output.event_line(event))
    raise typer.Exit(int(any(outbox.lost for outbox in outboxes)))


def _check_flags(events: bool, changes: bool, **of_events: object) -> None:
    if events and changes:
        raise ValueError("Give --events or --changes. Received both")
    for name, value in of_events.items():
        if value is not None and not events:
            raise ValueError(f"--{name.replace('_', '-')} needs --events")


def _receivers(mqtt: str | None, webhook: str | None, device: str) -> list["Receiver"]:
    from keras_janus.edge.mqtt import Broker
    from keras_janus.edge.webhook import Webhook

    brokers: list[Receiver] = [] if mqtt is None else [Broker(mqtt, device)]
    return brokers if webhook is None else [*brokers, Webhook(webhook)]


@contextmanager
def _counting(host: str, port: int | None, outboxes: Sequence["Outbox"]) -> Iterator[output.Take]:
    """Takes each result, for the closing totals and for any metrics."""
    with output.totals() as add:
        if port is None:
            yield add
            return
        from keras_janus.edge.metrics import DeviceMetrics

        metrics = DeviceMetrics(outboxes)

        def count(result: "Result") -> None:
            add(result)
            metrics.count(result)

        with metrics.served(host, port):
            yield count


@contextmanager
def _closed_by_signals(client: "Client") -> Iterator[None]:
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
