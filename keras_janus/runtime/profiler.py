"""Timing a real engine and the codecs, to fit a latency model.

Other programs can only add to a time, so of several timings of the same work the shortest counts.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.clock import now_ms
from keras_janus.core.defaults import least_cost, resolve_schedule, schedule_for_cost
from keras_janus.core.geometry import Activations
from keras_janus.core.network import Network
from keras_janus.core.plan import default_levels
from keras_janus.core.profile import BLOCK_STAGES, LEAST_R2, CodecCost, Line, Profile
from keras_janus.core.schedule import Schedule, alpha_grid
from keras_janus.media.codecs import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.packet import overhead_bytes

_ROUNDS = 5
_USUAL_MS = 4_000  # A slow machine stops after the round that passes this.
# While the fit is bad, the rounds go on: at least the first number, and then within both limits.
_LEAST_TRIES, _MOST_ROUNDS, _PATIENCE_MS = 3, 35, 12_000
_LONG_MS = 30.0  # A codec's timing is not repeated past this.
# A tiny model's or a GPU's times hardly depend on the tokens, so R² says nothing of them. A line
# that is this close to the times is good whatever its R².
_CLOSE_MS, _CLOSE_SHARE = 0.04, 0.05

_Run = tuple[Network, Schedule]
_Lap = tuple[float, str, int]  # A stage's milliseconds, kind and input tokens.


def warm_up(engine: Engine, manifest: Manifest) -> Engine:
    """Makes the first runs, which pack weights and size buffers, so that no frame pays for it."""
    warm: list[object] = []
    for network in _loaded(engine, manifest):
        stages = engine.models[network.name][0]
        stop = 1 if stages in warm else None  # A lower resolution adds only an embedding.
        engine.run(_blank(network), network.unpruned, stop, network=network.name)
        warm.append(stages)
    return engine


def feature_width(engine: Engine, network: Network) -> int:
    """How many features the network gives beside its logits, found by running it once."""
    features = engine.run(_blank(network), network.schedule, network=network.name).features
    return 0 if features is None else len(features)


def sketch(engine: Engine, manifest: Manifest) -> tuple[Profile, dict[str, float]]:
    """As `measure`, but rough: from two runs of each shape, and without the codecs."""
    loaded = _loaded(engine, manifest)
    # A lower resolution's stages, and a distilled one's, are the model's on fewer tokens.
    first = [network for network in loaded if not network.is_separate][:1]
    staged = [(x, schedule) for x in first for schedule in _schedules_near(x, 0.7, 0.3)]
    timer = _Timer(engine, manifest, staged, [x for x in loaded if x.is_separate])
    timer.run_round()
    return timer.fit()


def measure(engine: Engine, manifest: Manifest) -> tuple[Profile, dict[str, float]]:
    """The whole profile of a warm engine, and its `bad_fits`. It takes a few seconds.

    If there are any, the machine is too busy, and the profile is an estimate in place of the fit.
    """
    model, geometry, started = manifest.model, manifest.geometry, now_ms()
    schedules = [x.schedule for x in default_levels([replace(model, schedule=model.unpruned)])]
    steepest = resolve_schedule(geometry, alpha_grid(geometry)[-1], None, schedules[0])
    staged = [(model, x) for x in dict.fromkeys([*schedules[::2], schedules[-1]])]
    held_out = [(model, x) for x in (steepest, *schedules[1:-1:4])]
    timer = _Timer(engine, manifest, staged, _loaded(engine, manifest)[1:])
    for done in range(1, _MOST_ROUNDS + 1):
        timer.run_round(*held_out)
        (profile, bad_fits), spent_ms = timer.fit(), now_ms() - started
        rounds, limit_ms = (_MOST_ROUNDS, _PATIENCE_MS) if bad_fits else (_ROUNDS, _USUAL_MS)
        if done >= rounds or (spent_ms > limit_ms and (done >= _LEAST_TRIES or not bad_fits)):
            break
    errors = [profile.cumulative_ms(x, geometry)[-1] / timer.ms(model, x) - 1 for _, x in held_out]
    pixels = sample_pixels(manifest.image_shape)
    stages = profile.stages | {"preprocess": Line(_time(_preprocess, manifest, pixels)[0])}
    costs = _image_costs(manifest, pixels), _token_costs(manifest)
    return Profile(engine.name, stages, *costs, float(np.median(np.abs(errors)))), bad_fits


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
    """Repeats some runs, and keeps the shortest time of each of their stages.

    A stage often escapes other programs where a whole frame never does. The `staged` runs give the
    stages' lines. Each of the `others` gets one line for all of it.
    """

    def __init__(
        self, engine: Engine, manifest: Manifest, staged: list[_Run], others: list[Network]
    ) -> None:
        self._engine, self._manifest, self._staged = engine, manifest, staged
        self._wholes = [(x, schedule) for x in others for schedule in _typical_schedules(x)]
        self._pixels = functools.cache(sample_pixels)
        self._laps: dict[_Run, list[_Lap]] = {}

    def run_round(self, *more: _Run) -> None:
        for run in (*self._staged, *self._wholes, *more):
            laps = self._time_stages(*run)
            self._laps[run] = list(map(min, laps, self._laps.get(run, laps)))

    def ms(self, network: Network, schedule: Schedule) -> float:
        return sum(ms for ms, _, _ in self._laps[network, schedule])

    def fit(self) -> tuple[Profile, dict[str, float]]:
        """With any bad fits, a block's time is only taken to be in proportion to its tokens."""
        samples: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for run in self._staged:
            for ms, kind, tokens in self._laps[run]:
                samples[kind][tokens].append(ms)
        stages, estimates = {}, {}
        for kind, by_tokens in samples.items():
            counts, times = list(by_tokens), [float(np.median(x)) for x in by_tokens.values()]
            stages[kind] = (_block_line if kind in BLOCK_STAGES else Line.fit)(counts, times)
            if kind in BLOCK_STAGES:
                estimates[kind] = Line(0.0, float(np.median(np.divide(times, counts))))
        if bad_fits := Profile("", stages, {}, {}).bad_fits:
            stages |= estimates
        wholes = [(*run, self.ms(*run)) for run in self._wholes]
        stages |= network_lines(self._manifest, stages, wholes)
        return Profile(self._engine.name, stages, {}, {}), bad_fits

    def _time_stages(self, network: Network, schedule: Schedule) -> list[_Lap]:
        pixels, laps = self._pixels(_pixels_shape(network)), list[_Lap]()
        started = now_ms()

        def lap(kind: str, tokens: int) -> None:
            nonlocal started
            laps.append((now_ms() - started, kind, tokens))
            started = now_ms()

        self._engine.run(network.frame(pixels), schedule, network=network.name, on_stage=lap)
        return laps


def _block_line(tokens: Sequence[float], times: Sequence[float]) -> Line:
    line = Line.fit(tokens, times)
    r2 = line.r2 or 0.0
    scatter_ms = np.std(times) * np.sqrt(max(1 - r2, 0))
    is_close = scatter_ms < max(_CLOSE_MS, _CLOSE_SHARE * float(np.mean(times)))
    return replace(line, r2=None if is_close and r2 < LEAST_R2 else r2)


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


def _blank(network: Network) -> Activations:
    return network.frame(np.zeros(_pixels_shape(network), np.uint8))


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
        rows, coder = [], codec.coder
        for count in counts:
            tokens, sizes = rng.standard_t(5, (count, width)).astype("f4"), np.ones(count, "f4")
            encoding, payload = _time(coder.encode, tokens, sizes, geometry.num_special)
            decoding, _ = _time(coder.decode, payload, count, width)
            size = len(payload) + overhead_bytes(geometry.num_layers, count, geometry.rotary)
            rows.append((encoding, decoding, size))
        costs[name] = CodecCost(*(Line.fit(counts, column) for column in zip(*rows, strict=True)))
    return costs


def _time(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    times: list[float] = []
    while len(times) < 3 and sum(times) < _LONG_MS:
        start = now_ms()
        result = function(*args)
        times.append(now_ms() - start)
    return min(times), result
