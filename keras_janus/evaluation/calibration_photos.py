"""Which photos `calibrate` reads, which its figures rest on, and the thresholds that they set."""

import io
import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from keras_janus.bundle.calibration import recover_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.photo_record import unit
from keras_janus.core.plan import Level, Plan
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.samples import Sample, read_samples, spread_evenly
from keras_janus.datasets.selection import copy_groups, photo_ids
from keras_janus.evaluation.evaluator import Evaluator, Scores
from keras_janus.teaching.discriminant import DEFAULT_KNOWN_SHARE, ENOUGH_PHOTOS
from keras_janus.teaching.heads import Heads

logger = logging.getLogger("keras_janus")

MIN_IMAGES = 4
_COMPARED_FOR_ONE = 5  # Of a camera's photos, most may be near duplicates.
_ENOUGH_CLASSES = 10  # To stand for all others, when the thresholds for "unknown" are set.
_LEAST_OF_A_SCENE = 50


def calibration_samples(
    bundle: BundleFolder,
    entries: Sequence[Entry],
    classes: Sequence[int | None],
    limit: int,
) -> tuple[list[Sample], int]:
    """Up to `limit` different photos, and how many a student of version 0.2 was trained on.

    Near duplicates count once. Labelled photos may take half of the places, however many others
    there are. Version 0.2 knew a photo by its pixels alone; its student then keeps its figures.
    """
    manifest, trained_on = bundle.manifest, recover_calibration(bundle).trained_on
    labelled, others = (
        _distinct(entries, [i for i, x in enumerate(classes) if (x is None) == bare], limit)
        for bare in (False, True)
    )
    labelled = _spread(labelled, max(limit // 2, limit - len(others)))
    chosen = sorted(labelled + _spread(others, limit - len(labelled)))
    samples = read_samples(
        [entries[i] for i in chosen], [classes[i] for i in chosen], manifest, limit
    )
    pixels = (sample.shot.pixels(manifest.model).tobytes() for sample in samples)
    return samples, sum(zlib.crc32(x) in trained_on for x in pixels if bundle.has("distilled"))


def _distinct(entries: Sequence[Entry], places: list[int], limit: int) -> list[int]:
    """Of the entries at `places`, one of each group of near duplicates."""
    places = _spread(places, _COMPARED_FOR_ONE * limit)
    photos = [entries[place] for place in places]
    firsts = np.unique(copy_groups(photos, photo_ids(photos)), return_index=True)[1]
    if repeats := len(places) - len(firsts):
        logger.info("Skipping %d photos that are near duplicates of others", repeats)
    return [places[first] for first in sorted(firsts)]


def _spread(places: list[int], limit: int) -> list[int]:
    return [places[i] for i in spread_evenly(len(places), limit)]


def with_thresholds(
    bundle: BundleFolder,
    evaluator: Evaluator,
    levels: list[Level],
    samples: Sequence[Sample],
    scores: Mapping[Plan, Scores],
    seen: int,
) -> list[Level]:
    """Sets the thresholds for "unknown" by the labelled photos, with equal weight for each class.

    An unlabelled photo may show anything, and one that training has `seen` lies too near its class.
    """
    heads, samples = evaluator.heads, samples[: len(scores[evaluator.exported].distance)]
    labelled = np.array([sample.label is not None for sample in samples])
    photos = [sample for sample in samples if sample.label is not None]
    labels = np.array([photo.label for photo in photos], int)
    needed = min(evaluator.manifest.num_outputs // 2, _ENOUGH_CLASSES) + 1
    if seen or len(photos) < ENOUGH_PHOTOS or len(set(labels)) < needed:
        logger.warning(
            'The thresholds for "unknown" stay as they are. Setting them takes %d or more labelled '
            "photos that the bundle has not learned from, of at least %d of its classes",
            *(ENOUGH_PHOTOS, needed),
        )
        refitted = levels
    else:
        fresh, refitted = _fresh_by_role(bundle, evaluator, levels, photos), []
        for level in levels:
            distances = scores[Plan(level)].distance[labelled]
            refitted.append(_refitted(heads, level, distances, labels, fresh[level.network.role]))
    for level in {x.network.role: x for x in reversed(refitted)}.values():
        if (threshold := heads.threshold(level)) is not None:
            refused = scores[Plan(level)].distance > threshold
            kinds = {"labelled": refused[labelled], "unlabelled": refused[~labelled]}
            told = (f"{x.sum()} of {len(x)} {kind} photos" for kind, x in kinds.items() if len(x))
            name = level.network.name or "The model"
            logger.info('%s would answer "unknown" for %s', name, " and ".join(told))
    return refitted


def _refitted(
    heads: Heads, level: Level, distances: np.ndarray, labels: np.ndarray, fresh: np.ndarray
) -> Level:
    """Photos that are not `fresh` lie too near, so they can only show a threshold to be tight."""
    enough = fresh.sum() >= max(ENOUGH_PHOTOS, len(fresh) / 4)
    if enough:
        distances, labels = distances[fresh], labels[fresh]
    found = heads.refitted(level, distances, 1 / np.bincount(labels)[labels])
    if enough or not found.known:
        return found
    return replace(level, known=tuple(np.maximum(found.known, level.known or 1).tolist()))


def _fresh_by_role(
    bundle: BundleFolder, evaluator: Evaluator, levels: Sequence[Level], photos: Sequence[Sample]
) -> dict[str, np.ndarray]:
    """For each set of weights, which photos are not among those that it has its classes from.

    Only features are stored of those. A photo's own lie far nearer to it than any other photo's.
    """
    fresh = {level.network.role: np.ones(len(photos), bool) for level in levels}
    for network in filter(bundle.class_features_id, bundle.manifest.weight_sets):
        if network.role not in fresh:
            continue
        with np.load(io.BytesIO(bundle.class_features(network))) as stored:
            rows = np.unique(stored["rows"], axis=0).astype(np.float32)
        run = partial(evaluator.run, plans=[Plan(Level.unmeasured(network))])
        outcomes = evaluator.pool.map(run, [x.shot for x in photos], "Looking for learned photos")
        for index, (found,) in enumerate(outcomes):
            if found.features is not None:
                gaps = np.sort(np.linalg.norm(rows - unit(found.features), axis=1))[:2]
                fresh[network.role][index] = gaps[0] > gaps[-1] / 3
    return fresh


def typical_photos(
    exported: Scores, samples: Sequence[Sample], threshold: float | None
) -> np.ndarray:
    """Which photos the figures go by. A camera's unlabelled ones hold junk, and mostly one scene.

    Some known photos are refused too, and cost a second pass, so that many of the refused stay in.
    """
    bare = np.array([sample.label is None for sample in samples[: len(exported.distance)]])
    refused = np.flatnonzero(bare & (exported.distance > (threshold or np.inf)))
    expected = round((bare.sum() - len(refused)) * (1 / DEFAULT_KNOWN_SHARE - 1))
    junk = refused[np.argsort(exported.distance[refused])][expected:]
    typical = ~np.isin(np.arange(len(bare)), junk)
    answers = np.where(bare & typical, exported.answer, -1)
    counts = np.bincount(answers[answers >= 0], minlength=2)
    most = max(2 * np.sort(counts)[-2], _LEAST_OF_A_SCENE)
    has_choice = exported.answer.any()  # A model with one output always answers 0.
    surplus = np.flatnonzero(has_choice & (answers == counts.argmax()))[most:]
    typical[surplus] = False
    if typical.sum() < MIN_IMAGES:
        logger.warning("Hardly a photo is like one of the classes, so the figures say little")
        return np.ones_like(typical)
    if len(junk):
        logger.info("The figures leave out %d photos that are like no class", len(junk))
    if len(surplus):
        logger.info("The figures leave out %d photos of the commonest class", len(surplus))
    return typical
