"""Mahimahi's traces: a line for each packet that the link can carry, with its millisecond."""

import numpy as np

from keras_janus.datasets.numbers import is_number, parse_number
from keras_janus.simulation.traces.readings import Reading, Run, Units

_PACKET_BITS = 1500 * 8
_BIN_MS = 10
_MAX_MS = 10**8


def read(cells: list[str], units: Units) -> Reading | None:
    """The link, or None unless the cells are whole numbers that never fall."""
    if units.rate or "," in cells[0]:
        return None
    values = [parse_number(cell) for cell in cells]
    if len(values) > 1 and not is_number(cells[-1]):  # A remark, or a line cut short.
        values.pop()
    if None in values:
        return None
    times = np.array(values, float)
    if (
        (np.diff(times) < 0).any()
        or (times % 1).any()
        or times[0] < 0
        or not 0 < times[-1] <= _MAX_MS
    ):
        return None
    distinct, warnings = len(np.unique(times)), []
    # A steady link lists each millisecond. Long repeats of a few other values may be rates.
    if units.time is None and distinct < min(times[-1], 20) and len(times) >= 3 * distinct:
        raise ValueError(
            f"whole numbers that repeat, such as {times[-1]:.0f}, may be rates or Mahimahi's "
            "times. "
            "For rates give --rate-unit, and for Mahimahi --time-unit ms"
        )
    if units.time is None and len(times) < 100:
        warnings.append(
            "Rising whole numbers are read as Mahimahi times; --rate-unit makes them rates."
        )
    starts, packets = np.unique((times - 1).clip(0) // _BIN_MS * _BIN_MS, return_counts=True)
    edges = np.unique(np.concatenate([[0], starts, starts + _BIN_MS]).clip(max=times[-1]))
    spans, bits = np.diff(edges), np.zeros(len(edges) - 1)
    bits[np.searchsorted(edges, starts)] = packets * _PACKET_BITS
    run = Run(spans, bits / spans / 1e3)
    return Reading("Mahimahi, one 1500-byte packet at each time in ms", [run], warnings)
