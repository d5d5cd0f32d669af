"""Timing a real engine and the codecs, to fit a latency model."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from keras_janus.bundle.manifest import Manifest
from keras_janus.codecs.registry import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.core.calibration import default_levels
from keras_janus.core.clock import now_ms
from keras_janus.core.defaults import least_cost, resolve_schedule, schedule_for_cost
from keras_janus.core.network import Network
from keras_janus.core.profile import CodecCost, Line, Profile
from keras_janus.core.schedule import Schedule, alpha_grid
from keras_janus.runtime.engine import Engine, OnStage
from keras_janus.wire.packet import overhead_bytes

_ROUNDS = 5
_SECONDS = 4.0  # A slow machine stops after the round that passes this.
_LONG_MS = 30.0  # Timing is not repeated past this.


def warm_up(engine: Engine, manifest: Manifest) -> None:
    """Makes the first runs, which pack weights and size buffers, so that no frame pays for it."""
    warm: list[object] = []
    for network in _loaded(engine, manifest):
        stages, blank = engine.models[network.name][0], np.zeros(_pixels_shape(network), np.uint8)
        stop = 1 if stages in warm else None  # A lower resolution adds only an embedding.
        engine.run(network.frame(blank), network.unpruned, stop, network=network.name)
        warm.append(stages)


def feature_width(engine: Engine, network: Network) -> int:
    """How many features the network gives beside its logits, found by running it once."""
    blank = network.frame(np.zeros(_pixels_shape(network), np.uint8))
    features = engine.run(blank, network.schedule, network=network.name).features
    return 0 if features is None else len(features)


def sketch(engine: Engine, manifest: Manifest) -> Profile:
    """A rough profile of a warm engine, from two runs of each shape, and without the codecs."""
    timer, loaded = _Timer(engine, manifest), _loaded(engine, manifest)
    # A lower resolution's stages, and a distilled one's, are the model's on fewer tokens.
    for network in [x for x in loaded if not x.is_separate][:1]:
        timer.time_stages(network, _schedules_near(network, 0.7, 0.3))
    timer.time_wholes([network for network in loaded if network.is_separate])
    return Profile(engine.name, timer.lines(), {}, {})


def measure(engine: Engine, manifest: Manifest) -> Profile:
    """The whole profile of a warm engine. It takes a few seconds."""
    model, geometry = manifest.model, manifest.geometry
    pixels = sample_pixels(manifest.image_shape)
    schedules = [
        level.schedule for level in default_levels([replace(model, schedule=model.unpruned)])
    ]
    timer = _Timer(engine, manifest)
    steepest = resolve_schedule(geometry, alpha_grid(geometry)[-1], None, schedules[0])
    unseen, started = [], time.perf_counter()
    for _ in range(_ROUNDS):
        timer.time_stages(model, list(dict.fromkeys([*schedules[::2], schedules[-1]])))
        timer.time_wholes(_loaded(engine, manifest)[1:])
        for schedule in (steepest, *schedules[1:-1:4]):
            unseen.append((schedule, _time(engine.run, model.frame(pixels), schedule, runs=1)[0]))
        if time.perf_counter() - started > _SECONDS:
            break
    stages = timer.lines() | {"preprocess": Line(_time(_preprocess, manifest, pixels)[0])}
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
    """Times the model stage by stage, and other networks as a whole."""

    def __init__(self, engine: Engine, manifest: Manifest) -> None:
        self._engine, self._manifest = engine, manifest
        self._pixels = functools.cache(sample_pixels)
        self._samples: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._wholes: list[tuple[Network, Schedule, float]] = []

    def time_stages(self, network: Network, schedules: list[Schedule]) -> None:
        for schedule in schedules:
            self._run(network, schedule, self._lap)

    def time_wholes(self, networks: list[Network]) -> None:
        for network in networks:
            for schedule in _typical_schedules(network):
                self._run(network, schedule)
                self._wholes.append((network, schedule, now_ms() - self._clock))

    def lines(self) -> dict[str, Line]:
        stages = {
            kind: Line.fit(list(times), [float(np.median(each)) for each in times.values()])
            for kind, times in self._samples.items()
        }
        return stages | network_lines(self._manifest, stages, self._wholes)

    def _run(self, network: Network, schedule: Schedule, on_stage: OnStage | None = None) -> None:
        pixels, self._clock = self._pixels(_pixels_shape(network)), now_ms()
        self._engine.run(network.frame(pixels), schedule, network=network.name, on_stage=on_stage)

    def _lap(self, kind: str, amount: float) -> None:
        self._samples[kind][amount].append(now_ms() - self._clock)
        self._clock = now_ms()


def network_lines(
    manifest: Manifest, stages: dict[str, Line], wholes: list[tuple[Network, Schedule, float]]
) -> dict[str, Line]:
    """Each other network's time by its cost: a prediction, scaled to the times of `wholes`.

    `stages` predict for those with the model's blocks, and the cost for the rest. A few runs are
    too noisy to rank networks by, so those of one file share a scale.
    """
    profile, lines = Profile("", stages, {}, {}), {}

    def predicted(network: Network, schedule: Schedule) -> float:
        if network.is_separate or network.geometry is None:
            return network.cost(schedule)
        return max(profile.cumulative_ms(schedule, network.geometry)[-1], 1e-3)

    for network in manifest.networks[1:]:
        ratios = [ms / predicted(x, used) for x, used, ms in wholes if x.role == network.role]
        scale, schedules = float(np.median(ratios or 1)), _typical_schedules(network)
        times = [scale * predicted(network, schedule) for schedule in schedules]
        lines[f"variant {network}"] = Line.fit(list(map(network.cost, schedules)), times)
    return lines


def _loaded(engine: Engine, manifest: Manifest) -> list[Network]:
    return [network for network in manifest.networks if network.name in engine.models]


def _pixels_shape(network: Network) -> tuple[int, ...]:
    return (*network.image_shape[:-3], *network.preprocessing.size, network.image_shape[-1])


def _typical_schedules(network: Network) -> list[Schedule]:
    return [network.schedule] * 2 if network.is_separate else _schedules_near(network, 1, 0.45)


def _schedules_near(network: Network, *shares: float) -> list[Schedule]:
    geometry = network.geometry
    assert geometry is not None
    return [schedule_for_cost(geometry, max(share, least_cost(geometry))) for share in shares]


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
    counts = [geometry.num_special + 1, min(geometry.num_tokens, 256)]
    costs = {}
    for name, codec in TOKEN_CODECS.items():
        rows, coder = [], codec.coder(geometry.num_special)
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
