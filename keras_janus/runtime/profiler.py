"""Timing a real engine to fit its latency model, and keeping the result for this machine."""

import hashlib
import json
import logging
import os
import platform
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from keras_janus.bundle.folder import Bundle
from keras_janus.bundle.manifest import Manifest
from keras_janus.codecs import registry as codecs
from keras_janus.codecs.quantizer import Transform
from keras_janus.core.activations import Activations
from keras_janus.core.defaults import default_accuracy, resolve_schedule
from keras_janus.core.files import cache_folder, write_atomically
from keras_janus.core.profile import CodecCost, Line, Profile
from keras_janus.core.schedule import Schedule, alpha_grid
from keras_janus.core.threads import single_blas_thread
from keras_janus.runtime.engine import EdgeEngine
from keras_janus.wire.packet import overhead_bytes

logger = logging.getLogger("keras_janus")

_ROUNDS = 5
_SECONDS = 4.0  # A slow machine stops after the round that passes this.


class Engine(Protocol):
    """What the LiteRT and Keras engines share."""

    name: str

    def finish(
        self,
        states: Sequence[Activations],
        schedule: Schedule,
        on_stage: Callable[[str, int], None] | None = None,
    ) -> np.ndarray: ...


def profile_path(bundle: Bundle, engine: str, threads: int) -> Path:
    """Where this machine keeps the profile. Weights do not matter to it; shapes and versions do."""
    manifest = bundle.manifest
    runtime = version("tensorflow" if engine == "keras" else "ai-edge-litert")
    machine = [platform.node(), platform.machine(), os.cpu_count(), runtime, threads]
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    key = json.dumps([manifest.architecture, manifest.quantize, machine, gpus], sort_keys=True)
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    return cache_folder() / "profiles" / f"{engine}-{digest}.json"


def read_profile(path: Path) -> Profile | None:
    """The stored profile, or None if there is no usable one."""
    try:
        return Profile.from_json(json.loads(path.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def make_profile(path: Path, engine: Engine, manifest: Manifest) -> Profile:
    """Measures `engine`, and stores the profile if the cache can be written."""
    logger.info("Profiling the %s engine on this machine", engine.name)
    profile = _measure(engine, manifest)
    try:
        write_atomically(path, json.dumps(profile.to_json(), indent=1).encode())
    except OSError as error:
        logger.warning("The profile could not be kept, and will be measured again: %s", error)
    return profile


def edge_profile(bundle: Bundle, engine: EdgeEngine) -> Profile:
    """This machine's profile of `engine`, made on first use. The engine is warm afterwards."""
    path = profile_path(bundle, engine.name, engine.threads)
    if profile := read_profile(path):
        warm_up(engine, bundle.manifest)
        return profile
    return make_profile(path, engine, bundle.manifest)


def warm_up(engine: Engine, manifest: Manifest) -> None:
    """Makes the first run, which packs weights and sizes buffers, so that no frame pays for it."""
    blank = Activations(0, np.zeros(manifest.image_shape, np.float32))
    engine.finish([blank], Schedule([0] * manifest.geometry.num_layers))


def sample_pixels(shape: tuple[int, ...]) -> np.ndarray:
    """Seeded noise with detail at every scale, which compresses about as a photo does."""
    rng, size = np.random.default_rng(0), (shape[-2], int(np.prod(shape[:-2])))
    picture = np.full((size[1], size[0], shape[-1]), 128.0)
    for cell in (1, 2, 4, 8, 16, 32):
        grid = rng.normal(0, 6 * cell**0.45, (size[1] // cell + 1, size[0] // cell + 1))
        layer = Image.fromarray(grid.astype(np.float32)).resize(size, Image.Resampling.BICUBIC)
        picture += np.asarray(layer)[..., None] * rng.uniform(0.6, 1.4, shape[-1])
    return picture.clip(0, 255).astype(np.uint8).reshape(shape)


def _measure(engine: Engine, manifest: Manifest) -> Profile:
    geometry, pixels = manifest.geometry, sample_pixels(manifest.image_shape)
    frame = [Activations(0, manifest.preprocessing.normalize(pixels))]
    ladder = [rung.schedule for rung in default_accuracy(geometry).ladder]
    fitted = list(dict.fromkeys([*ladder[::2], ladder[-1]]))
    steepest = resolve_schedule(geometry, alpha_grid(geometry)[-1], None, ladder[0])
    unseen = [steepest, *ladder[1:-1:2]]
    samples: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    totals: dict[Schedule, list[float]] = defaultdict(list)
    clock = 0.0

    def on_stage(kind: str, tokens: int) -> None:
        nonlocal clock
        samples[kind][tokens].append((time.perf_counter() - clock) * 1e3)
        clock = time.perf_counter()

    warm_up(engine, manifest)
    started = time.perf_counter()
    for _ in range(_ROUNDS):
        for schedule in fitted:
            clock = time.perf_counter()
            engine.finish(frame, schedule, on_stage)
        for schedule in unseen:
            totals[schedule].append(_time(engine.finish, frame, schedule, runs=1)[0])
        if time.perf_counter() - started > _SECONDS:
            break
    stages = {
        kind: Line.fit(list(times), [float(np.median(each)) for each in times.values()])
        for kind, times in samples.items()
    }
    stages["preprocess"] = Line(_time(_preprocess, manifest, pixels)[0])
    with single_blas_thread():
        profile = Profile(
            engine.name, stages, _image_costs(manifest, pixels), _token_costs(manifest)
        )
    errors = [
        abs(profile.cumulative_ms(schedule, geometry)[-1] / actual - 1)
        for schedule, times in totals.items()
        for actual in times
    ]
    return replace(profile, error=float(np.median(errors)))


def _preprocess(manifest: Manifest, pixels: np.ndarray) -> None:
    for frame in pixels.reshape(-1, *pixels.shape[-3:]):
        manifest.preprocessing.batch(frame.repeat(2, axis=0).repeat(2, axis=1))


def _image_costs(manifest: Manifest, pixels: np.ndarray) -> dict[str, CodecCost]:
    costs = {}
    for codec in codecs.IMAGE_CODECS:
        encoding, payload = _time(codecs.encode_pixels, codec, pixels)
        decoding, _ = _time(codecs.decode_pixels, codec, payload, pixels.shape)
        size = len(payload) + overhead_bytes(manifest.geometry.num_layers, 0)
        costs[codec] = CodecCost(Line(encoding), Line(decoding), Line(size))
    return costs


def _token_costs(manifest: Manifest) -> dict[str, CodecCost]:
    geometry, rng = manifest.geometry, np.random.default_rng(0)
    width = geometry.hidden_dim
    # Any rotation takes as long as a fitted one.
    identity = Transform(np.zeros(width, "f4"), np.eye(width, dtype="f4"), np.ones(width, "f4"))
    coder = codecs.TokenCodecs(geometry.num_special, {1: identity})
    counts = [geometry.num_special + 1, min(geometry.num_tokens, 256)]
    costs = {}
    for codec in codecs.TOKEN_CODECS:
        rows = []
        for count in counts:
            tokens, sizes = rng.standard_t(5, (count, width)).astype("f4"), np.ones(count, "f4")
            encoding, payload = _time(coder.encode, codec, 1, tokens, sizes)
            decoding, _ = _time(coder.decode, codec, 1, payload, tokens.shape)
            size = len(payload) + overhead_bytes(geometry.num_layers, count)
            rows.append((encoding, decoding, size))
        costs[codec] = CodecCost(*(Line.fit(counts, column) for column in zip(*rows, strict=True)))
    return costs


def _time(function: Callable[..., Any], *args: Any, runs: int = 3) -> tuple[float, Any]:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        result = function(*args)
        times.append((time.perf_counter() - start) * 1e3)
    return float(np.median(times)), result
