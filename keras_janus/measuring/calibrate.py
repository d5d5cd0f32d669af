"""Calibrating a bundle on the user's images."""

import hashlib
import logging
import statistics
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from keras_janus import __version__
from keras_janus.bundle.calibration import recover_calibration, with_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.writing import updating
from keras_janus.core.network import Origin
from keras_janus.core.plan import Calibration, Level, Plan
from keras_janus.core.progress import track
from keras_janus.core.saved_work import SavedWork
from keras_janus.core.schedule import Schedule
from keras_janus.core.threads import single_blas_thread
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.image_lists import Sample, read_samples, spread_evenly
from keras_janus.measuring.bench import Bench, Score, Scores
from keras_janus.measuring.codec_trials import measured_routes, token_plans, worth_trying
from keras_janus.measuring.levels import (
    find_cascades,
    image_plans,
    measured,
    second_opinions,
    with_limits,
)
from keras_janus.measuring.resolutions import choose_resolutions
from keras_janus.runtime.profiles import edge_engine
from keras_janus.runtime.registry import usable_runtimes
from keras_janus.teaching.learning import learned

logger = logging.getLogger("keras_janus")

MIN_IMAGES = 4
_FEW_IMAGES = 100
_LEAST_MEASURED = 200  # With 100, one flipped image bars a lossy codec from promising 96%.
_FIRST_IMAGES = 48
_LEAST_CODEC_TRIALS = 48
_CODEC_TRIAL_COST = 0.6
_IMAGES_PER_STEP = 8
_MOST_READ_FOR_ONE = 10  # Distillation holds out a tenth.


def calibration_samples(
    bundle: BundleFolder,
    entries: Sequence[Entry],
    classes: Sequence[int | None],
    limit: int,
) -> tuple[list[Sample], int]:
    """Up to `limit` samples, and how many of them a student of version 0.2 was trained on.

    That version knew a photo by its pixels alone. Such photos are passed over if others remain.
    """
    manifest, trained_on = bundle.manifest, recover_calibration(bundle).trained_on
    if not (trained_on and bundle.has("distilled")):
        return read_samples(entries, classes, manifest, limit), 0

    def is_new(sample: Sample) -> bool:
        return zlib.crc32(sample.shot.pixels(manifest.model).tobytes()) not in trained_on

    read = read_samples(entries, classes, manifest, _MOST_READ_FOR_ONE * limit)
    if len(unseen := list(filter(is_new, read))) >= max(min(_FEW_IMAGES, limit // 2), MIN_IMAGES):
        if len(unseen) < len(read):
            logger.info("Using only the images that the bundle was not distilled on")
        read = unseen
    samples = [read[i] for i in spread_evenly(len(read), limit)]
    return samples, sum(not is_new(sample) for sample in samples)


def calibrate(
    bundle: BundleFolder,
    samples: Sequence[Sample],
    minutes: float = 4.5,
    threads: int | None = None,
    runtime: str = "auto",
    seen: int = 0,
) -> BundleFolder:
    """Measures the levels and the codecs on `samples`, and stores it all.

    The levels see as many images as `minutes` allows, and the codecs get the time that is left. A
    run that was stopped goes on from its last finished step. Training has `seen` some images.
    """
    deadline = time.monotonic() + 60 * minutes
    if len(samples) < MIN_IMAGES:
        raise ValueError(
            f"Calibration needs at least {MIN_IMAGES} images. Received: {len(samples)}"
        )
    if len(samples) < _FEW_IMAGES:
        logger.warning("With only %d images the figures are rough; 400 is ample", len(samples))
    manifest = (bundle := learned(bundle)).manifest
    names = usable_runtimes(bundle, runtime)
    runtime = edge_engine(bundle, runtime, threads, only=[None])[0].name if names[1:] else names[0]
    bench = Bench.for_batches(bundle, runtime, threads)
    before = recover_calibration(bundle)
    own = [level for level in before.levels if level.network.has_own_weights]
    spared = {x.network for x in own if seen and x.network.origin is not Origin.ADDED}
    if spared:
        logger.warning(
            "The distilled levels were trained on %d of these images, so they keep the figures "
            "that they have from others",
            seen,
        )
    own = [level for level in own if level.network not in spared]
    with SavedWork("calibration", _identity(bench, own, samples)) as work:
        samples = [samples[i] for i in np.random.default_rng(0).permutation(len(samples))]
        first = samples[: min(len(samples) // 2, _FIRST_IMAGES)]
        with single_blas_thread():
            if added := [level for level in own if level.network.origin is Origin.ADDED]:
                early = bench.scores(samples[:_FIRST_IMAGES], [bench.exported, *map(Plan, added)])
                for level in added:  # A wrong one is refused before the long work.
                    measured(bench, level, early)
            levels = [bench.exported.level, *_resolutions(bench, first, work), *own]
            plain = [level for level in levels if level.network == manifest.model]
            typical = min(plain, key=lambda level: abs(level.cost - _CODEC_TRIAL_COST)).schedule
            tokens = token_plans(bench, typical)
            always = [*map(Plan, levels), *second_opinions(bench)]
            trials = [
                x for x in image_plans(bench) + worth_trying(bench, tokens) if x not in always
            ]
            scores = _score(bench, samples, len(first), always, trials, deadline, work)
        levels = [measured(bench, level, scores) for level in levels]
        if seen:  # Those lie closer to their classes than fresh photos do.
            if bench.heads.by_role:
                logger.warning('The limits for "unknown" stay as they are: those take new photos')
            limits = {level.key: level.known for level in before.levels}
            levels = [replace(level, known=limits.get(level.key, ())) for level in levels]
        else:
            levels = [with_limits(bench, level, scores[Plan(level)]) for level in levels]
        routes = measured_routes(bench, tokens, scores)
        cascades = find_cascades(bench, levels, scores)
        with updating(bundle) as (writer, manifest):
            # Networks that were spared, or added meanwhile, keep what is known of them.
            now = recover_calibration(BundleFolder(bundle.folder, manifest))
            tried = {level.network for level in own}
            rest = [x for x in now.levels if x.network.has_own_weights and x.network not in tried]
            kept = [x for x in now.cascades if x.first.key in {level.key for level in rest}]
            after = Calibration(tuple(levels), routes, tuple(cascades), now.trained_on)
            manifest = with_calibration(writer, manifest, after.plus(rest, kept))
            bundle = writer.commit(manifest)
        work.discard()
    return bundle


def _resolutions(bench: Bench, samples: Sequence[Sample], work: SavedWork) -> list[Level]:
    def keys() -> object:
        return msgspec.to_builtins([x.key for x in choose_resolutions(bench, samples)])

    networks = {network.name: network for network in bench.manifest.networks}
    chosen = msgspec.convert(work.step("resolutions", keys), list[tuple[str | None, Schedule]])
    return [Level.unmeasured(networks[name], schedule) for name, schedule in chosen]


def _score(
    bench: Bench,
    samples: Sequence[Sample],
    first: int,
    always: list[Plan],
    trials: list[Plan],
    deadline: float,
    work: SavedWork,
) -> dict[Plan, Scores]:
    """Scores `always` until the deadline, and `trials` too if time is spare.

    The `first` images get no trials, and so tell how long `always` takes.
    """
    scores: dict[Plan, list[Score]] = defaultdict(list)
    seconds: list[float] = []

    def step(start: int, stop: int) -> list[list[Score]]:
        now = time.monotonic()
        spare = now + statistics.median(seconds or [0]) * (len(samples) - start) < deadline
        trying = start >= first and (spare or start < first + _LEAST_CODEC_TRIALS)
        plans = always + trials * trying
        rows = bench.pool.map(lambda x: bench.score(x, plans), samples[start:stop])
        if not trying:
            seconds.append((time.monotonic() - now) / len(rows))
        return rows

    starts = [*range(0, first, _IMAGES_PER_STEP), *range(first, len(samples), _IMAGES_PER_STEP)]
    for start, stop in track([*zip(starts, [*starts[1:], len(samples)], strict=True)], "Measuring"):
        if start >= _LEAST_MEASURED and time.monotonic() > deadline:
            logger.warning(
                "There was time for %d of %d images. With more --minutes the figures promise more",
                start,
                len(samples),
            )
            break
        for row in work.step(f"images from {start}", step, start, stop):
            for plan, found in zip(always + trials, row, strict=False):
                scores[plan].append(Score(*found))
    return {plan: Scores(rows) for plan, rows in scores.items()}


def _identity(bench: Bench, own: Sequence[Level], samples: Sequence[Sample]) -> str:
    setting = [
        __version__,
        bench.engine.name,
        bench.manifest,
        [x.key for x in own],
        image_plans(bench),
    ]
    digest = hashlib.sha256(repr(setting).encode())
    for sample in samples:
        digest.update(
            sample.shot.pixels(bench.manifest.model).tobytes() + repr(sample.label).encode()
        )
    return digest.hexdigest()
