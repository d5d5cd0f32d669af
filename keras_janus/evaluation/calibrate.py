"""Calibrating a bundle on the user's images."""

import hashlib
import logging
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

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
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.samples import Sample, read_samples, spread_evenly
from keras_janus.edge.options import DEFAULT_UNSURE_CODEC
from keras_janus.evaluation.evaluator import Evaluator, Score, Scores
from keras_janus.evaluation.levels import (
    choose_resolutions,
    find_cascades,
    image_plans,
    measured,
    measured_route,
    token_plans,
    with_unknown_thresholds,
)
from keras_janus.runtime.profiles import edge_engine
from keras_janus.runtime.registry import usable_runtimes

logger = logging.getLogger("keras_janus")

MIN_IMAGES = 4
CODEC_CHOICES = ("quick", "all", "none")
_FEW_IMAGES = 100
_LEAST_MEASURED = 200  # With 100, one flipped image puts a lower bound under 96%.
_FIRST_IMAGES = 48  # Enough to choose a resolution, rank the codecs and spot a wrong network.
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

    That version knew a photo by its pixels alone. Such photos are skipped if others remain.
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
    codecs: str = "quick",
) -> BundleFolder:
    """Measures the levels, their cascades and the `codecs` on `samples`, and stores it all.

    The levels see as many images as `minutes` allows. A run that was stopped goes on from its last
    finished step. Training has `seen` some images.
    """
    deadline = time.monotonic() + 60 * minutes
    if len(samples) < MIN_IMAGES:
        raise ValueError(
            f"Calibration needs at least {MIN_IMAGES} images. Received: {len(samples)}"
        )
    if len(samples) < _FEW_IMAGES:
        logger.warning("With only %d images the figures are rough; 400 is ample", len(samples))
    names = usable_runtimes(bundle, runtime)
    runtime = edge_engine(bundle, runtime, threads, only=[None])[0].name if names[1:] else names[0]
    evaluator, before = Evaluator.for_batches(bundle, runtime, threads), recover_calibration(bundle)
    trained = _trained_levels(before.only(evaluator.heads.may_answer), seen)
    with SavedWork("calibration", _identity(evaluator, trained, samples, codecs)) as work:
        samples = [samples[i] for i in np.random.default_rng(0).permutation(len(samples))]
        _refuse_wrong_networks(evaluator, trained, samples[:_FIRST_IMAGES])
        first = samples[: min(len(samples) // 2, _FIRST_IMAGES)]
        levels = [evaluator.exported.level, *_resolutions(evaluator, first, work), *trained]
        sent = [] if codecs == "none" else _codec_plans(evaluator, levels)
        # An unsure frame's threshold is set with its codec, so one codec must see every image.
        thorough = [x for x in sent if codecs == "all" or x.codec == DEFAULT_UNSURE_CODEC]
        brief = [x for x in sent if x not in thorough]
        scores = _score(evaluator, samples, [*map(Plan, levels), *thorough], brief, deadline, work)
        levels = [measured(evaluator, level, scores) for level in levels]
        levels = _with_thresholds(evaluator, levels, scores, before, seen)
        routes = tuple(measured_route(evaluator, plan, scores[plan]) for plan in sent)
        cascades = tuple(find_cascades(evaluator, levels, scores))
        bundle = _store(bundle, Calibration(tuple(levels), routes or before.routes, cascades))
        work.discard()
    return bundle


def _trained_levels(before: Calibration, seen: int) -> list[Level]:
    """The levels of networks with weights of their own, which these images can judge fairly."""
    levels = [level for level in before.levels if level.network.has_own_weights]
    fair = [x for x in levels if not seen or x.network.origin is Origin.ADDED]
    if len(fair) < len(levels):
        logger.warning(
            "The distilled levels were trained on %d of these images, so they keep the figures "
            "that they have from others",
            seen,
        )
    return fair


def _refuse_wrong_networks(
    evaluator: Evaluator, levels: Sequence[Level], samples: Sequence[Sample]
) -> None:
    """Raises before the long work if an added network hardly agrees with the model."""
    if added := [level for level in levels if level.network.origin is Origin.ADDED]:
        scores = evaluator.scores(samples, [evaluator.exported, *map(Plan, added)])
        for level in added:
            measured(evaluator, level, scores)


def _codec_plans(evaluator: Evaluator, levels: Sequence[Level]) -> list[Plan]:
    plain = [level for level in levels if level.network == evaluator.manifest.model]
    typical = min(plain, key=lambda level: abs(level.cost - _CODEC_TRIAL_COST))
    return [*image_plans(evaluator), *token_plans(evaluator, typical.schedule)]


def _with_thresholds(
    evaluator: Evaluator,
    levels: list[Level],
    scores: dict[Plan, Scores],
    before: Calibration,
    seen: int,
) -> list[Level]:
    """Photos that training has `seen` lie closer to their classes than fresh ones, and set none."""
    if not seen:
        return [with_unknown_thresholds(evaluator, level, scores[Plan(level)]) for level in levels]
    if evaluator.heads.by_role:
        logger.warning('The limits for "unknown" stay as they are: those take new photos')
    known = {level.key: level.known for level in before.levels}
    return [replace(level, known=known.get(level.key, ())) for level in levels]


def _store(bundle: BundleFolder, found: Calibration) -> BundleFolder:
    """Networks that were not measured, or were added meanwhile, keep what is known of them."""
    with updating(bundle) as (writer, manifest):
        now = recover_calibration(BundleFolder(bundle.folder, manifest))
        tried = {level.network for level in found.levels}
        rest = [x for x in now.levels if x.network.has_own_weights and x.network not in tried]
        kept = [x for x in now.cascades if x.first.key in {level.key for level in rest}]
        after = replace(found, trained_on=now.trained_on).plus(rest, kept)
        return writer.commit(with_calibration(writer, manifest, after))


def _resolutions(evaluator: Evaluator, samples: Sequence[Sample], work: SavedWork) -> list[Level]:
    def keys() -> object:
        return msgspec.to_builtins([x.key for x in choose_resolutions(evaluator, samples)])

    networks = {network.name: network for network in evaluator.manifest.networks}
    chosen = msgspec.convert(work.step("resolutions", keys), list[tuple[str | None, Schedule]])
    return [Level.unmeasured(networks[name], schedule) for name, schedule in chosen]


def _score(
    evaluator: Evaluator,
    samples: Sequence[Sample],
    always: list[Plan],
    brief: list[Plan],
    deadline: float,
    work: SavedWork,
) -> dict[Plan, Scores]:
    """Scores `always` until the deadline, and `brief` on the first images."""
    scores: dict[Plan, list[Score]] = defaultdict(list)
    for start in track(range(0, len(samples), _IMAGES_PER_STEP), "Measuring", "batches"):
        if start >= _LEAST_MEASURED and time.monotonic() > deadline:
            logger.warning(
                "There was time for %d of %d images. More --minutes give higher lower bounds",
                start,
                len(samples),
            )
            break
        plans = always + brief if start < _FIRST_IMAGES else always
        score, batch = (
            partial(evaluator.score, plans=plans),
            samples[start : start + _IMAGES_PER_STEP],
        )
        for row in work.step(f"images from {start}", evaluator.pool.map, score, batch):
            for plan, found in zip(plans, row, strict=True):
                scores[plan].append(Score(*found))
    return {plan: Scores(rows) for plan, rows in scores.items()}


def _identity(
    evaluator: Evaluator, own: Sequence[Level], samples: Sequence[Sample], codecs: str
) -> str:
    """All that a stopped run's saved steps depend on."""
    plans = [x.key for x in own], codecs, image_plans(evaluator)
    setting = __version__, evaluator.engine.name, evaluator.heads.model_id, plans
    digest = hashlib.sha256(repr(setting).encode())
    for sample in samples:
        digest.update(
            sample.shot.pixels(evaluator.manifest.model).tobytes() + repr(sample.label).encode()
        )
    return digest.hexdigest()
