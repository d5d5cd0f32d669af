"""Whether a frame still shows an earlier scene, in spite of noise and of changes of light."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from keras_janus.edge.result import Result

REFRESH_SECONDS = 5.0
# Cells along the shorter side. At 224 pixels, a cell is 4 x 4.
_CELLS = 56
# The changes that count, in levels of 255: of the light, and of 2 x 2 cells in any one colour.
_LIGHT_LEVELS = 16.0
_SPOT_LEVELS = 24.0
# Motion counts from this many cells, if it changes the picture by this many levels, and explains
# this many times what noise would.
_MOTION_CELLS = 0.1
_MOTION_LEVELS = 1.0
_MOTION_OVER_NOISE = 25.0
# A new label that leads by less than this is computed once more before it is reused.
_NARROW_LOGITS = 0.5
# For `changed_share`, in logarithms of brightness: a cell's noise, its change that counts, and the
# most by which a lamp changes one colour more than another.
_NOISE_LOG, _CHANGED_LOG, _TINT_LOG = 0.01, 0.2, 0.7
_FLOOR_LEVELS = 24.0  # It is added first, or noise in the dark would be a large change.


class LastAnswer:
    """The last computed result, and the scene that it was for.

    Frames are compared as the model sees them, averaged over small cells, which removes most sensor
    noise. The part of their difference that a change of light explains is taken out. What is left
    is searched for a change in one place, and for a slight motion of the whole picture.
    """

    def __init__(self) -> None:
        self._result: Result | None = None
        self._cells: np.ndarray = np.zeros(0)
        self._model, self._seconds, self._unconfirmed = "", 0.0, False

    def answer(
        self, pixels: np.ndarray, seconds: float, model: str, compute: Callable[[], Result]
    ) -> tuple[Result, bool]:
        """The result for a frame or a clip, and whether it is the last one again."""
        cells = _cells(pixels)
        last = self._result if model == self._model else None
        still = (
            last is not None
            and seconds - self._seconds < REFRESH_SECONDS
            and not any(map(_differ, self._cells, cells))
        )
        if last and still and (not self._unconfirmed or np.array_equal(cells, self._cells)):
            return last, True
        self._result, self._cells, self._model, self._seconds = compute(), cells, model, seconds
        self._unconfirmed = not still and last is not None and _is_narrow_change(last, self._result)
        return self._result, False


def _is_narrow_change(last: Result, new: Result) -> bool:
    """Noise alone can give such an answer, which should not then stand for seconds."""
    if new.index == last.index:
        return False
    second, best = np.sort(new.logits)[-2:]
    return bool(best - second < _NARROW_LOGITS)


def _cells(pixels: np.ndarray) -> np.ndarray:
    """Shaped (frames, channels, rows, columns)."""
    height, width, channels = pixels.shape[-3:]
    side = max(min(height, width) // _CELLS, 2 if min(height, width) >= 16 else 1)
    frames = [
        np.asarray(Image.fromarray(frame if channels > 1 else frame[..., 0]).reduce(side))
        for frame in pixels.reshape(-1, height, width, channels)
    ]
    cells = np.reshape(frames, (len(frames), *frames[0].shape[:2], channels))
    return cells.transpose(0, 3, 1, 2).astype(np.float32, order="C")


def _differ(before: np.ndarray, after: np.ndarray) -> bool:
    change = after - before
    if min(change.shape[1:]) < 2:
        return bool(np.abs(change).max() > _SPOT_LEVELS)
    # Their mean has no noise in common with their difference, which would bias both fits.
    both = (before + after) / 2
    light = _light(both, change)
    if np.sqrt(np.square(light).mean(axis=(1, 2)).max()) > _LIGHT_LEVELS:
        return True
    change -= light
    spots = change[:, 1:] + change[:, :-1]
    spots = (spots[:, :, 1:] + spots[:, :, :-1]) / 4
    return bool(np.abs(spots).max() > _SPOT_LEVELS) or _has_moved(both, change)


def _light(both: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The part of `change` that a gain and an offset in each colour explain."""
    centred = both - both.mean(axis=(1, 2), keepdims=True)
    variance = np.square(centred).mean(axis=(1, 2), keepdims=True)
    gain = (centred * change).mean(axis=(1, 2), keepdims=True) / (variance + 1)
    return gain * centred + change.mean(axis=(1, 2), keepdims=True)


def _has_moved(both: np.ndarray, change: np.ndarray) -> bool:
    """Fits a shift, a zoom and a turn to `change`, by least squares on the picture's slopes."""
    down, right = np.gradient(both.mean(axis=0))
    y, x = np.meshgrid(*(np.linspace(-1.2, 1.2, n) for n in down.shape), indexing="ij")
    effects = np.stack([down, right, y * down + x * right, x * down - y * right]).reshape(4, -1)
    seen = change.mean(axis=0).ravel()
    moments = np.einsum("in,n->i", effects, seen)
    motion = np.linalg.solve(np.einsum("in,jn->ij", effects, effects) + np.eye(4), moments)
    least = max(_MOTION_LEVELS**2 * seen.size, _MOTION_OVER_NOISE * np.square(seen).mean())
    return bool(motion @ moments > least and np.linalg.norm(motion) > _MOTION_CELLS)


def changed_share(before: Image.Image, after: Image.Image) -> float:
    """The share of the picture whose change no light explains, however much brighter or darker.

    Light multiplies what it falls on, and varies smoothly across a scene. So in logarithms it adds
    a smooth surface. That is fitted, with a curve for the camera's tones, and the rest is change.
    """
    side = int(np.clip(min(before.size) // 4, 4, _CELLS))
    small = (x.resize((side, side), Image.Resampling.BOX, reducing_gap=4) for x in (before, after))
    levels = np.stack([np.asarray(x, np.float64).reshape(-1, 3).T for x in small])
    old, new = np.log(levels + _FLOOR_LEVELS)
    # The fit would also explain a plain item that fills the picture: by its colour, or as it hides
    # all detail. In the dark, detail fades into the floor anyway.
    colours = levels.mean(axis=2)
    gain = (colours[1].mean() + 1) / (colours[0].mean() + 1)
    tint = np.ptp(np.log((colours[1] + _FLOOR_LEVELS) / (gain * colours[0] + _FLOOR_LEVELS)))
    least_detail = min(gain, 1) * old.std(axis=1).mean() / 4 - _NOISE_LOG
    if tint > _TINT_LOG or new.std(axis=1).mean() < least_detail:
        return 1.0
    y, x = np.indices((side, side)).reshape(2, -1) / side
    surfaces, changed = [x**0, x, y, x * x, x * y, y * y], np.zeros(side * side, bool)
    for tones, seen in zip(old - old.mean(), new, strict=True):
        terms = np.stack([*surfaces, tones, tones**2, tones**3])
        moments = np.einsum("in,jn->ij", terms, terms) + 1e-3 * np.eye(len(terms))
        weights = np.linalg.solve(moments, np.einsum("in,n->i", terms, seen))
        changed |= np.abs(seen - np.einsum("i,in->n", weights, terms)) > _CHANGED_LOG
    return float(changed.mean())
