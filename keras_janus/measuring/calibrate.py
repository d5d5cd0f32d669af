"""Calibrating a bundle on the user's images."""

import hashlib
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from keras_janus import __version__
from keras_janus.bundle.calibration import (
    distilled_levels,
    read_accuracy,
    with_accuracy,
    with_tables,
)
from keras_janus.bundle.folder import Bundle
from keras_janus.bundle.writing import updating
from keras_janus.codecs.quantizer import Tables
from keras_janus.core.plan import Plan
from keras_janus.core.progress import Journal, Track, untracked
from keras_janus.core.quality import Accuracy, fingerprint
from keras_janus.core.threads import single_blas_thread
from keras_janus.datasets.image_lists import Sample, spread_evenly
from keras_janus.measuring.codec_fit import fit_transforms
from keras_janus.measuring.codec_trials import codec_records, token_plans, worth_trying
from keras_janus.measuring.levels import (
    Score,
    Scores,
    image_plans,
    level_of,
    score,
    second_opinions,
)
from keras_janus.measuring.measure import Bench
from keras_janus.measuring.resolutions import choose_resolutions
from keras_janus.runtime.profiles import edge_engine
from keras_janus.runtime.registry import usable_runtimes
from keras_janus.wire.packet import Packets

logger = logging.getLogger("keras_janus")

MIN_IMAGES = 4
JOURNAL = "calibration-progress.json"
_FEW_IMAGES = 100
_LEAST_MEASURED = 200  # With 100, one flipped image bars a lossy codec from promising 96%.
_FITTING_IMAGES = 48
_LEAST_CODEC_TRIALS = 48
_CODEC_TRIAL_COST = 0.6
_IMAGES_PER_STEP = 8
_MOST_READ_FOR_ONE = 10  # Distillation holds out a tenth.


def unseen_if_enough(bundle: Bundle, load: Callable[..., list[Sample]], limit: int) -> list[Sample]:
    """Up to `limit` images by `load_samples`, passing over those that the bundle was distilled on.

    A fine-tuned original has usually learned from the same ones, and they flatter all its levels.
    """
    samples, trained_on = load(limit), _trained_on(bundle)
    unseen = sum(fingerprint(sample.pixels) not in trained_on for sample in samples)
    if unseen == len(samples):
        return samples
    wider = round(limit * min(len(samples) / max(unseen, 1), _MOST_READ_FOR_ONE))
    others = load(wider, without=trained_on)
    if len(others) < max(min(_FEW_IMAGES, limit // 2), MIN_IMAGES):
        return samples
    logger.info("Using only the images that the bundle was not distilled on")
    return [others[i] for i in spread_evenly(len(others), limit)]


def _trained_on(bundle: Bundle) -> frozenset[int]:
    return read_accuracy(bundle).trained_on if distilled_levels(bundle) else frozenset()


def calibrate(
    bundle: Bundle,
    samples: Sequence[Sample],
    minutes: float = 4.5,
    threads: int | None = None,
    track: Track = untracked,
    runtime: str = "auto",
) -> Bundle:
    """Measures the levels and the codecs on `samples`, fits the token codec, and stores it all.

    The levels see as many images as `minutes` allows, and the codecs get the time that is left. A
    run that was stopped goes on from its last finished step.
    """
    deadline = time.monotonic() + 60 * minutes
    if len(samples) < MIN_IMAGES:
        raise ValueError(
            f"Calibration needs at least {MIN_IMAGES} images. Received: {len(samples)}"
        )
    if len(samples) < _FEW_IMAGES:
        logger.warning("With only %d images the figures are rough; 400 is ample", len(samples))
    manifest = bundle.manifest
    names = usable_runtimes(bundle, runtime)
    runtime = edge_engine(bundle, runtime, threads, only=[None])[0].name if names[1:] else names[0]
    bench = Bench.for_batches(bundle, runtime, threads)
    students, trained_on = distilled_levels(bundle), _trained_on(bundle)
    if seen := sum(fingerprint(sample.pixels) in trained_on for sample in samples):
        logger.warning(
            "The distilled levels were trained on %d of these %d images, so they keep the figures "
            "that they have from others",
            seen,
            len(samples),
        )
    distilled = [] if seen else [bench.on_edge(x.schedule, x.variant) for x in students]
    journal = Journal(bundle.folder / JOURNAL, _journal_key(bench, distilled, samples))
    samples = [samples[i] for i in np.random.default_rng(0).permutation(len(samples))]
    fitting = samples[: min(len(samples) // 2, _FITTING_IMAGES)]

    with single_blas_thread():
        chosen = journal.step(
            "resolutions", lambda: msgspec.to_builtins(choose_resolutions(bench, fitting, track))
        )
        levels = [bench.exported, *msgspec.convert(chosen, list[Plan]), *distilled]
        splittable = [plan for plan in levels if not plan.variant]
        typical = min(splittable, key=lambda plan: abs(plan.cost - _CODEC_TRIAL_COST)).schedule
        transforms = fit_transforms(bench, fitting, [manifest.schedule, typical], track)
        bench.packets = Packets(manifest, Tables(transforms, "00" * 8))
        tokens = token_plans(bench, typical, transforms)
        always = [*levels, *second_opinions(bench)]
        trials = [
            p for p in image_plans(bench) + worth_trying(tokens, transforms) if p not in always
        ]
        scores = _score(bench, samples, len(fitting), always, trials, deadline, journal, track)
    own, *others = (level_of(bench, plan, scores) for plan in levels)
    others = sorted(others + (students if seen else []), key=lambda level: -level.cost)
    accuracy = Accuracy((own, *others), codec_records(bench, tokens, scores), trained_on)
    with updating(bundle) as (writer, manifest):
        manifest = with_tables(writer, with_accuracy(writer, manifest, accuracy), transforms)
        bundle = writer.commit(manifest)
    journal.discard()
    return bundle


def _score(
    bench: Bench,
    samples: Sequence[Sample],
    fitted: int,
    always: list[Plan],
    trials: list[Plan],
    deadline: float,
    journal: Journal,
    track: Track,
) -> Scores:
    """Scores `always` until the deadline, and `trials` on images not `fitted` if time is spare."""
    scores: dict[Plan, list[Score]] = defaultdict(list)
    seconds: list[float] = []

    def step(start: int, stop: int) -> list[list[Score]]:
        now = time.monotonic()
        spare = now + statistics.median(seconds or [0]) * (len(samples) - start) < deadline
        trying = start >= fitted and (spare or start < fitted + _LEAST_CODEC_TRIALS)
        rows = bench.map(lambda x: score(bench, x, always + trials * trying), samples[start:stop])
        if not trying:
            seconds.append((time.monotonic() - now) / len(rows))
        return rows

    starts = [*range(0, fitted, _IMAGES_PER_STEP), *range(fitted, len(samples), _IMAGES_PER_STEP)]
    for start, stop in track([*zip(starts, [*starts[1:], len(samples)], strict=True)], "Measuring"):
        if start >= _LEAST_MEASURED and time.monotonic() > deadline:
            logger.warning(
                "There was time for %d of %d images. With more --minutes the figures promise more",
                start,
                len(samples),
            )
            break
        for row in journal.step(f"images from {start}", step, start, stop):
            for plan, found in zip(always + trials, row, strict=False):
                scores[plan].append(Score(*found))
    return dict(scores)


def _journal_key(bench: Bench, distilled: Sequence[Plan], samples: Sequence[Sample]) -> str:
    setting = [__version__, bench.engine.name, bench.manifest, distilled, image_plans(bench)]
    digest = hashlib.sha256(repr(setting).encode())
    for sample in samples:
        digest.update(sample.pixels.tobytes() + repr(sample.label).encode())
    return digest.hexdigest()
