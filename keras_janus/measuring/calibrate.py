"""Calibrating a bundle on the user's images."""

import hashlib
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from keras_janus import __version__
from keras_janus.bundle.calibration import write_calibration
from keras_janus.bundle.folder import Bundle
from keras_janus.codecs.registry import FITTED_STEPS, JPEG_QUALITIES
from keras_janus.core.geometry import Geometry
from keras_janus.core.plan import DEFAULT_TOKEN_CODEC, Plan
from keras_janus.core.progress import Journal, Track, untracked
from keras_janus.core.quality import Accuracy, CodecRecord, Quality, Rung
from keras_janus.core.schedule import Schedule, engine_token_counts, relative_cost
from keras_janus.core.threads import single_blas_thread
from keras_janus.datasets.image_lists import Sample
from keras_janus.measuring import search
from keras_janus.measuring.codec_fit import fit_transforms
from keras_janus.measuring.measure import Bench, quality_of
from keras_janus.runtime.engine import EdgeEngine
from keras_janus.wire.packet import Packets

logger = logging.getLogger("keras_janus")

MIN_IMAGES = 4
JOURNAL = "calibration-progress.json"
_FEW_IMAGES = 100
_IMAGES_PER_STEP = (4, 96)
_LEAST_CODEC_TRIALS = 32
_CODEC_SHARE = 0.35
_CODEC_TRIAL_COST = 0.6


@dataclass(frozen=True)
class Calibrated:
    """`top1` is each rung's accuracy on the held-out images that have labels, if any do."""

    bundle: Bundle
    accuracy: Accuracy
    held_out: int
    top1: list[float | None]


def calibrate(
    bundle: Bundle,
    samples: Sequence[Sample],
    minutes: float = 16.0,
    threads: int | None = None,
    track: Track = untracked,
) -> Calibrated:
    """Fits a ladder and a codec on half of `samples`, measures them on the rest, and stores both.

    The reference is the model under its own schedule. Where `minutes` is short for the machine,
    the search and the codecs' trials see fewer images. A run that was stopped goes on from its
    last finished step.
    """
    if len(samples) < MIN_IMAGES:
        raise ValueError(
            f"Calibration needs at least {MIN_IMAGES} images. Received: {len(samples)}"
        )
    if len(samples) < _FEW_IMAGES:
        logger.warning("With only %d images the figures are rough; 400 is ample", len(samples))
    manifest = bundle.manifest
    bench = Bench(manifest, EdgeEngine(bundle.file("edge"), manifest.geometry, threads))
    journal = Journal(bundle.folder / JOURNAL, _journal_key(bundle, samples))
    shuffled = [samples[i] for i in np.random.default_rng(0).permutation(len(samples))]
    half, own = len(samples) // 2, manifest.schedule
    fitting, held_out = shuffled[:half], shuffled[half:]

    with single_blas_thread():
        started = time.perf_counter()
        reference = np.vstack([bench.logits([s], own) for s in track(shuffled, "Reference")])
        runs = 60 * minutes * len(samples) / (time.perf_counter() - started)
        per_step, trials = journal.step("effort", _share_out, runs, len(samples), manifest.geometry)
        found = search.search_ladder(bench, fitting, reference[:half], per_step, journal, track)
        ladder, top1 = [], []
        for index, schedule in enumerate(track([own, *found], "Measuring schedules")):
            args = (bench, held_out, reference[half:], schedule)
            score = journal.step(f"rung {index}", _score_schedule, *args)
            ladder.append(Rung(schedule, Quality(**score["quality"])))
            top1.append(score["top1"])
        typical = min(
            (rung.schedule for rung in ladder),
            key=lambda s: abs(relative_cost(s, manifest.geometry) - _CODEC_TRIAL_COST),
        )
        transforms = fit_transforms(bench, fitting, [own, typical], track)
        packets, codecs = Packets(manifest, transforms, "00" * 8), []
        uncompressed = bench.logits(held_out[:trials], typical)
        for point in track(manifest.geometry.candidate_points()[:-1], "Measuring codecs"):
            names = [DEFAULT_TOKEN_CODEC, *(FITTED_STEPS if point in transforms else ())]
            plans = [Plan(point, typical, name) for name in names]
            wanted = uncompressed
            if point == 0:
                plans = [Plan(0, own, name) for name in JPEG_QUALITIES]
                wanted = reference[half:][:trials]
            trial = (bench, held_out[:trials], wanted, packets, plans)
            scores = journal.step(f"point {point}", _score_codecs, *trial)
            for plan, score in zip(plans, scores, strict=True):
                quality = Quality(**score["quality"])
                codecs.append(CodecRecord(point, str(plan.codec), quality, score["size"]))
    accuracy = Accuracy(tuple(ladder), tuple(codecs))
    bundle = write_calibration(bundle, accuracy, transforms, len(held_out))
    journal.discard()
    return Calibrated(bundle, accuracy, len(held_out), top1)


def _share_out(runs: float, images: int, geometry: Geometry) -> tuple[int, int]:
    """The images for a step of the search, and for a codec's trial, given time for `runs` runs."""
    spare = runs - images * (1 + (sum(search.RUNG_COSTS) + _CODEC_TRIAL_COST) / 2)
    each_trial = len(JPEG_QUALITIES) + 1.3 * len(geometry.candidate_points())
    trials = min(max(int(_CODEC_SHARE * spare / each_trial), _LEAST_CODEC_TRIALS), images)
    per_step = (spare - min(trials, images / 2) * each_trial) / search.runs_per_image(geometry)
    return int(np.clip(per_step, *_IMAGES_PER_STEP)), trials


def _score_schedule(
    bench: Bench, samples: Sequence[Sample], reference: np.ndarray, schedule: Schedule
) -> dict[str, Any]:
    logits = bench.logits(samples, schedule) if schedule != bench.manifest.schedule else reference
    answers = zip(samples, logits.argmax(axis=1), strict=True)
    hits = [sample.label == answer for sample, answer in answers if sample.label is not None]
    top1 = float(np.mean(hits)) if hits else None
    return {"quality": asdict(quality_of(logits, reference)), "top1": top1}


def _score_codecs(
    bench: Bench,
    samples: Sequence[Sample],
    reference: np.ndarray,
    packets: Packets,
    plans: Sequence[Plan],
) -> list[dict[str, Any]]:
    point = plans[0].point
    tokens = engine_token_counts(plans[0].schedule, bench.geometry)[point] if point else 1
    return [
        {"quality": asdict(quality_of(logits, reference)), "size": float(size) / tokens}
        for logits, size in zip(*bench.through_codecs(samples, packets, plans), strict=True)
    ]


def _journal_key(bundle: Bundle, samples: Sequence[Sample]) -> str:
    digest = hashlib.sha256(f"{__version__} {bundle.manifest.files['edge'].sha256}".encode())
    for sample in samples:
        digest.update(sample.pixels.tobytes() + repr(sample.label).encode())
    return digest.hexdigest()
