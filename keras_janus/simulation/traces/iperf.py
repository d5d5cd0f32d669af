"""From what iperf measured, in any of its formats, to the uplink as the receiver saw it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from keras_janus.simulation.traces.readings import Reading, Run

# A sender's total this near the receiver's needs no remark.
_CLOSE = 0.03


class Interval(NamedTuple):
    start: float
    end: float
    mbps: float


@dataclass
class Measurement:
    """One run of iperf, as one end logged it. The uplink is from the client to the server."""

    intervals: list[Interval] = field(default_factory=list)
    by_receiver: bool = False
    reverse: bool = False
    udp: bool = False
    received_mbps: float | None = None
    error: str | None = None


def to_reading(format_name: str, measurements: list[Measurement], warnings: list[str]) -> Reading:
    """Joins a log's measurements of the uplink. One that was written twice counts once."""
    distinct = [m for i, m in enumerate(measurements) if i == 0 or m != measurements[i - 1]]
    uplinks = [m for m in distinct if not m.reverse and any(i.end > i.start for i in m.intervals)]
    reverse, errors = sum(m.reverse for m in distinct), [m.error for m in distinct if m.error]
    if not uplinks:
        if reverse:
            raise ValueError(
                "iperf ran in reverse (-R), which measures the downlink. Run it without -R"
            )
        raise ValueError(
            "the iperf report has no intervals"
            + (f". It says {errors[0][:200]!r}" if errors else "")
        )
    if reverse:
        warnings.append(f"Of its tests, {reverse} measured the downlink (-R), and are left out.")
    warnings += [f"iperf says {error[:200]!r}." for error in errors]
    runs = [_run(m, number, warnings) for number, m in enumerate(uplinks, 1)]
    ends = sorted({"receiver" if m.by_receiver else "sender" for m in uplinks})
    count = f", {len(runs)} tests one after another" * (len(runs) > 1)
    layout = f"{format_name}{count}, the {' and '.join(ends)}'s intervals"
    return Reading(layout, runs, list(dict.fromkeys(warnings)))


def _run(measurement: Measurement, number: int, warnings: list[str]) -> Run:
    starts, ends, mbps = np.array([i for i in measurement.intervals if i.end > i.start]).T
    spans, received = 1e3 * (ends - starts), measurement.received_mbps
    if measurement.by_receiver:
        return Run(spans, mbps, number)
    if measurement.udp and not received:
        raise ValueError(
            "a UDP sender logs what it offered, not what arrived. Use the receiver's log, or run "
            "iperf3 with --get-server-output"
        )
    # A sender counts what its buffer took. After an interruption the receiver's total is 0.
    sent = np.average(mbps, weights=spans)
    if received and sent > 0 and abs(received / sent - 1) > _CLOSE:
        warnings.append(
            f"The sender's intervals average {sent:.3g} Mbit/s, and are scaled to the receiver's "
            f"{received:.3g}. Run iperf3 with --get-server-output for the receiver's own."
        )
        mbps = mbps * (received / sent)
    return Run(spans, mbps, number)
