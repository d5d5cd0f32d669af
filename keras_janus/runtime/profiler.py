"""Timing a real engine and the codecs, to fit a latency model."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from keras_janus.bundle.manifest import Manifest
from keras_janus.codecs.quantizer import Transform
from keras_janus.codecs.registry import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.core.clock import now_ms
from keras_janus.core.defaults import (
    default_levels,
    least_cost,
    resolve_schedule,
    schedule_for_cost,
)
from keras_janus.core.profile import CodecCost, Line, Profile
from keras_janus.core.schedule import Schedule, alpha_grid
from keras_janus.core.threads import single_blas_thread
from keras_janus.runtime.engine import Engine
from keras_janus.wire.packet import overhead_bytes

_ROUNDS = 5
_SECONDS = 4.0  # A slow machine stops after the round that passes this.
_LONG_MS = 30.0  # Timing is not repeated past this.


def warm_up(engine: Engine, manifest: Manifest) -> None:
    """Makes the first runs, which pack weights and size buffers, so that no frame pays for it."""
    blank = np.zeros(manifest.image_shape, np.uint8)
    warm: list[object] = []
    for variant, (stages, geometry) in engine.models.items():
        stop = 1 if stages in warm else None  # A lower resolution adds only an embedding.
        schedule = Schedule([0] * geometry.num_layers)
        engine.run(manifest.frame(blank, variant), schedule, stop, variant=variant)
        warm.append(stages)


def sketch(engine: Engine, manifest: Manifest) -> Profile:
    """A rough profile of a warm engine, from two runs and without the codecs."""
    timed = next(iter(engine.models))  # A variant's stages are the model's, on fewer tokens.
    timer = _Timer(engine, manifest, _schedules_near(manifest, timed, 0.7, 0.3))
    timer.time_model(timed)
    return Profile(engine.name, timer.lines(), {}, {})


def measure(engine: Engine, manifest: Manifest) -> Profile:
    """The whole profile of a warm engine. It takes a few seconds."""
    geometry, pixels = manifest.geometry, sample_pixels(manifest.image_shape)
    schedules = [level.schedule for level in default_levels(geometry)]
    timer = _Timer(engine, manifest, list(dict.fromkeys([*schedules[::2], schedules[-1]])))
    steepest = resolve_schedule(geometry, alpha_grid(geometry)[-1], None, schedules[0])
    unseen, started = [], time.perf_counter()
    for _ in range(_ROUNDS):
        timer.time_model()
        timer.time_variants()
        for schedule in (steepest, *schedules[1:-1:4]):
            unseen.append(
                (schedule, _time(engine.run, manifest.frame(pixels), schedule, runs=1)[0])
            )
        if time.perf_counter() - started > _SECONDS:
            break
    stages = timer.lines() | {"preprocess": Line(_time(_preprocess, manifest, pixels)[0])}
    with single_blas_thread():
        costs = _image_costs(manifest, pixels), _token_costs(manifest)
    profile = Profile(engine.name, stages, *costs)
    errors = [abs(profile.cumulative_ms(s, geometry)[-1] / actual - 1) for s, actual in unseen]
    return replace(profile, error=float(np.median(errors)))


def sample_pixels(shape: tuple[int, ...]) -> np.ndarray:
    """Seeded noise with detail at every scale, which compresses about as a photo does."""
    rng, size = np.random.default_rng(0), (shape[-2], int(np.prod(shape[:-2])))
    picture = np.full((size[1], size[0], shape[-1]), 128.0)
    for cell in (1, 2, 4, 8, 16, 32):
        grid = rng.normal(0, 6 * cell**0.45, (size[1] // cell + 1, size[0] // cell + 1))
        layer = Image.fromarray(grid.astype(np.float32)).resize(size, Image.Resampling.BICUBIC)
        picture += np.asarray(layer)[..., None] * rng.uniform(0.6, 1.4, shape[-1])
    return picture.clip(0, 255).astype(np.uint8).reshape(shape)


class _Timer:
    """Times each stage of the model under `schedules`, and each variant as a whole."""

    def __init__(self, engine: Engine, manifest: Manifest, schedules: list[Schedule]) -> None:
        self._engine, self._manifest, self._schedules = engine, manifest, schedules
        self._pixels = sample_pixels(manifest.image_shape)
        self._samples: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._wholes: list[tuple[str, Schedule, float]] = []

    def time_model(self, variant: str | None = None) -> None:
        engine, manifest = self._engine, self._manifest
        for schedule in self._schedules:
            self._clock = now_ms()
            frame = manifest.frame(self._pixels, variant)
            engine.run(frame, schedule, variant=variant, on_stage=self._lap)

    def time_variants(self) -> None:
        engine, manifest = self._engine, self._manifest
        for variant in filter(None, engine.models):
            for schedule in _typical_schedules(manifest, variant):
                started = now_ms()
                engine.run(manifest.frame(self._pixels, variant), schedule, variant=variant)
                self._wholes.append((variant, schedule, now_ms() - started))

    def lines(self) -> dict[str, Line]:
        stages = {
            kind: Line.fit(list(times), [float(np.median(each)) for each in times.values()])
            for kind, times in self._samples.items()
        }
        return stages | variant_lines(self._manifest, stages, self._wholes)

    def _lap(self, kind: str, amount: float) -> None:
        self._samples[kind][amount].append(now_ms() - self._clock)
        self._clock = now_ms()


def variant_lines(
    manifest: Manifest, stages: dict[str, Line], wholes: list[tuple[str, Schedule, float]]
) -> dict[str, Line]:
    """Each variant's time by its cost: what `stages` predict, scaled to the times of `wholes`.

    A few runs are too noisy to rank variants by, so those of one file share a scale.
    """
    profile, variants, lines = Profile("", stages, {}, {}), manifest.variants, {}

    def predicted(name: str, schedule: Schedule) -> float:
        return max(profile.cumulative_ms(schedule, variants[name].geometry)[-1], 1e-3)

    for name, variant in variants.items():
        alike = [x for x in wholes if variants[x[0]].distilled == variant.distilled]
        scale = float(np.median([ms / predicted(x, used) for x, used, ms in alike] or 1))
        schedules = _typical_schedules(manifest, name)
        costs = [manifest.cost(schedule, name) for schedule in schedules]
        lines[f"variant {name}"] = Line.fit(costs, [scale * predicted(name, x) for x in schedules])
    return lines


def _typical_schedules(manifest: Manifest, variant: str) -> list[Schedule]:
    return _schedules_near(manifest, variant, 1, 0.45)


def _schedules_near(manifest: Manifest, variant: str | None, *costs: float) -> list[Schedule]:
    geometry = manifest.geometry_of(variant)
    return [schedule_for_cost(geometry, max(cost, least_cost(geometry))) for cost in costs]


def _preprocess(manifest: Manifest, pixels: np.ndarray) -> None:
    for frame in pixels.reshape(-1, *pixels.shape[-3:]):
        manifest.preprocessing.pixels(frame.repeat(2, axis=0).repeat(2, axis=1))


def _image_costs(manifest: Manifest, pixels: np.ndarray) -> dict[str, CodecCost]:
    costs = {}
    for name, codec in IMAGE_CODECS.items():
        if codec.fits(pixels.shape):
            codec.coder.encode(pixels[..., :8, :8, :])  # Pillow loads its plugins on first use.
            encoding, payload = _time(codec.coder.encode, pixels)
            decoding, _ = _time(codec.coder.decode, payload, pixels.shape)
            size = len(payload) + overhead_bytes(manifest.geometry.num_layers, 0)
            costs[name] = CodecCost(Line(encoding), Line(decoding), Line(size))
    return costs


def _token_costs(manifest: Manifest) -> dict[str, CodecCost]:
    geometry, rng = manifest.geometry, np.random.default_rng(0)
    width = geometry.hidden_dim
    # Any rotation takes as long as a fitted one.
    identity = Transform(np.zeros(width, "f4"), np.eye(width, dtype="f4"), np.ones(width, "f4"))
    counts = [geometry.num_special + 1, min(geometry.num_tokens, 256)]
    costs = {}
    for name, codec in TOKEN_CODECS.items():
        rows, coder = [], codec.coder(geometry.num_special, identity if codec.fitted else None)
        for count in counts:
            tokens, sizes = rng.standard_t(5, (count, width)).astype("f4"), np.ones(count, "f4")
            encoding, payload = _time(coder.encode, tokens, sizes)
            decoding, _ = _time(coder.decode, payload, count, width)
            size = len(payload) + overhead_bytes(geometry.num_layers, count, geometry.rotary)
            rows.append((encoding, decoding, size))
        costs[name] = CodecCost(*(Line.fit(counts, column) for column in zip(*rows, strict=True)))
    return costs


def _time(function: Callable[..., Any], *args: Any, runs: int = 3) -> tuple[float, Any]:
    times: list[float] = []
    while len(times) < runs and sum(times) < _LONG_MS:
        start = now_ms()
        result = function(*args)
        times.append(now_ms() - start)
    return float(np.median(times)), result
