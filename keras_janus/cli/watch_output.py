"""What `watch` prints."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from keras_janus.cli import client_options as options
from keras_janus.core.terminal import printable, say

if TYPE_CHECKING:
    from keras_janus.edge.events import Event
    from keras_janus.edge.result import Result

logger = logging.getLogger("keras_janus")

Take = Callable[["Result"], None]


@contextmanager
def totals() -> Iterator[Take]:
    sums: Counter[str] = Counter()
    try:
        yield lambda x: sums.update(frames=1, reused=x.reused, dropped=x.dropped, sent=x.bytes_sent)
    finally:
        if sums:
            line = (
                "{frames:,} answered, {reused:,} reused, {dropped:,} dropped, {sent:,} bytes sent"
            )
            logger.info("Frames: %s", line.format_map(sums))


@contextmanager
def printer(as_json: bool, changes: bool) -> Iterator[Take]:
    """On a terminal, a line a region is drawn again and again, unless each is worth keeping."""
    if as_json or changes or not sys.stdout.isatty():
        show: Take = (lambda x: print(json.dumps(_record(x)))) if as_json else _say
        yield _on_change(show) if changes else show
        return
    from rich.live import Live
    from rich.text import Text

    lines: dict[str | None, str] = {}

    def draw(result: "Result") -> None:
        lines[result.region] = printable(_line(result))
        screen.update(Text("\n".join(lines.values())))

    with Live(redirect_stderr=sys.stderr.isatty()) as screen:
        yield draw


def event_line(event: "Event") -> str:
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

    def take(result: "Result") -> None:
        # A sigmoid model's answer also changes when an output crosses one half.
        sides = (result.logits > 0).tolist() if result.output_kind == "sigmoid" else []
        answer = -1 if result.unknown else result.label, sides
        if answer != shown.get(result.region):
            shown[result.region] = answer
            show(result)

    return take


def _say(result: "Result") -> None:
    say(_line(result))


def _place(item: "Result | Event") -> str:
    return f"{item.seconds:.2f} s" + (f", {item.region}" if item.region else "")


def _line(result: "Result") -> str:
    notes = ", reused" * result.reused + f", {result.dropped} dropped" * bool(result.dropped)
    return f"{_place(result)}: {options.summary(result)}{notes}"


def _record(result: "Result") -> dict[str, object]:
    return {
        "seconds": round(result.seconds or 0, 4),
        **({"region": result.region} if result.region else {}),
        **options.record(result),
        "reused": result.reused,
        "dropped": result.dropped,
        "age_ms": result.age_ms and round(result.age_ms, 2),
    }
