"""The model labels photos from the place of use, and a small frozen network learns from them.

An embedding model also refits its own discriminant to them. The figures of a cascade between the
two come from doing all of this again without each eighth of the photos.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.unlabelled import LOGITS
from keras_janus.core.task import SIGMOID, SOFTMAX, TASKS, Task
from keras_janus.teaching.discriminant import (
    DEFAULT_KNOWN_SHARE,
    SHARES,
    Discriminant,
    Figures,
    Prototypes,
    SmallDiscriminant,
    thresholds_of,
)
from keras_janus.teaching.fitting import (
    best_inverse_temperature,
    folds_of,
    known_thresholds,
    with_weak_lessons,
)
from keras_janus.teaching.labelling import Fit, fit_to_all

_FOLDS = 8
# Two photos are near duplicates under this share of the usual squared distance within a class.
_DUPLICATE = 0.15
_CLASS_CAP, _LEAST_CAP = 3, 30  # Times the photos of the median class, and so many at least.
_ENOUGH_UNLABELLED = 50  # With fewer, the labelled photos count for the agreement too.
# A frame beyond the small network's threshold gets a second pass. Junk lies far beyond it.
_WIDER_GATE = 1.15
_DECIDED = 3.0  # A logit whose sigmoid is 95%.
# What the default cascade must agree on. Lessons that are left out have near twins among the
# others, so without unlabelled photos it takes the second figure to keep the first.
_AGREEMENT, _AGREEMENT_ON_LESSONS = 0.95, 0.98
_SHARES_PASSED_ON = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class TrainingSet:
    """The labelled photos, and then the unlabelled ones, with both networks' features.

    Attributes:
        labels: Each photo's class. For an unlabelled one, that which the model gave it.
        labelled: How many come first.
        typical: Whether each may set a threshold of "unknown". A correction is not typical.
        logits: A classifier's, for the unlabelled photos. An embedding model has none.
    """

    large: np.ndarray
    small: np.ndarray
    labels: np.ndarray
    labelled: int
    typical: np.ndarray
    logits: np.ndarray | None
    num_classes: int

    @property
    def is_labelled(self) -> np.ndarray:
        return np.arange(len(self.labels)) < self.labelled


def photos_of(
    bundle: BundleFolder,
    first: Discriminant | None,
    large: np.ndarray,
    small: np.ndarray,
) -> TrainingSet:
    """The bundle's lessons, whose features are `large` and `small`, and its useful other photos.

    `first` is the model's discriminant from the lessons alone, if it has one.
    """
    manifest, lessons = bundle.manifest, bundle.lessons.lessons
    labels, typical = bundle.lesson_classes, np.array([not x.correction for x in lessons], bool)
    if not len(bundle.unlabelled):
        return TrainingSet(large, small, labels, len(labels), typical, None, len(bundle.classes))
    assert manifest.frozen is not None
    columns = bundle.unlabelled.columns
    rows, small_rows = columns[manifest.model_hash], columns[bundle.weights_id(manifest.frozen)]
    logits, unknown = columns.get(LOGITS), np.zeros(len(rows), bool)
    answers = logits
    if first:
        own = [None] * len(rows) if logits is None else logits.astype(np.float32)
        task = TASKS[bundle.output_kind]
        answers, distances, _ = zip(*map(partial(first.answer, task=task), rows, own), strict=True)
        unknown = np.array(distances, float) > first.threshold(DEFAULT_KNOWN_SHARE)
    answers = np.array(answers, np.float32)
    large, small = (large, small) if lessons else (rows[:0], small_rows[:0])
    # An old classifier's file gives no features, so the small network's tell the duplicates.
    known, others = (large, rows) if rows.shape[1] else (small, small_rows)
    kept = _useful(known, labels, others, answers.argmax(axis=1), unknown)
    return TrainingSet(
        np.concatenate([large, rows[kept]]),
        np.concatenate([small, small_rows[kept]]),
        np.concatenate([labels, answers[kept].argmax(axis=1)]),
        len(labels),
        np.concatenate([typical, np.ones(len(kept), bool)]),
        None if logits is None else answers[kept],
        len(bundle.classes),
    )


def _useful(
    labelled: np.ndarray,
    labels: np.ndarray,
    rows: np.ndarray,
    guesses: np.ndarray,
    unknown: np.ndarray,
) -> np.ndarray:
    """The places of the unlabelled `rows` to learn from, whose classes the model `guesses`.

    A camera's photos are mostly one scene, with junk among them. Those that the model calls
    `unknown` go, as do near duplicates, and no class may swamp the others.
    """
    candidates = np.flatnonzero(~unknown)
    classes = np.concatenate([labels, guesses[candidates]])
    firsts = _first_alike(np.concatenate([labelled, rows[candidates]]), classes)
    distinct = candidates[(firsts == np.arange(len(firsts)))[len(labelled) :]]
    members = [distinct[guesses[distinct] == each] for each in np.unique(guesses[distinct])]
    if not members:
        return distinct
    cap = max(_CLASS_CAP * int(np.median(list(map(len, members)))), _LEAST_CAP)
    return np.unique([x[np.linspace(0, len(x) - 1, cap).astype(int)] for x in members])


class _Answers(NamedTuple):
    """One network's, to each photo while it was left out. If it never was, it is infinitely far."""

    scores: np.ndarray
    distances: np.ndarray


def cross_validate(photos: TrainingSet, task: Task) -> Figures:
    """How the model and the small network answer photos that neither has learned from."""
    labelled, labels = photos.is_labelled, photos.labels
    originals = _originals(photos)
    large, small = _left_out(photos, originals)

    # A lesson is a test if its class has another, which is no near duplicate of it.
    counted = (originals == np.arange(len(labels))) & np.isfinite(small.distances)
    tests = counted & labelled
    tests &= np.bincount(labels[tests], minlength=photos.num_classes)[labels] > 1
    judged = counted & ~labelled
    if judged.sum() < _ENOUGH_UNLABELLED:
        judged |= tests

    large_scale, large_thresholds = 0.0, np.empty(0)
    if photos.logits is None:
        large_scale = best_inverse_temperature(large.scores[tests], labels[tests])
        typical, photos_a_class = tests & photos.typical, photos.labelled / photos.num_classes
        large_thresholds = known_thresholds(
            large.distances[typical], labels[typical], photos_a_class
        )
        wanted, truths = _logits(large.scores, large_scale or 1, 0), np.where(tests, labels, -1)
    else:  # A classifier's lessons hold, and its other answers are what it gave.
        lessons = _DECIDED * (2 * np.eye(photos.num_classes)[labels[labelled]] - 1)
        wanted, truths = np.concatenate([lessons, photos.logits]), np.full(len(labels), -1)

    small_scale = best_inverse_temperature(small.scores[judged], wanted[judged].argmax(axis=1)) or 1
    top = float(np.median(wanted[judged].max(axis=1))) if judged.any() else 0.0
    if task is SIGMOID:  # Well to one side of a half, so that the margin is between two classes.
        top = np.copysign(max(abs(top), _DECIDED), top)
    given = _logits(small.scores, small_scale, top)
    small_thresholds = _WIDER_GATE * thresholds_of(small.distances[judged & photos.typical])
    margins = np.where(_beyond(small.distances, small_thresholds), -1, task.margin(given))
    return Figures(
        large_inverse_temperature=np.array(large_scale),
        small_inverse_temperature=np.array(small_scale),
        large_thresholds=large_thresholds,
        small_thresholds=small_thresholds,
        top=np.array(top),
        cascades=np.reshape(list(_cascades(task, given, wanted, margins, judged, truths)), (-1, 4)),
        target=np.array(_AGREEMENT_ON_LESSONS if (judged & labelled).any() else _AGREEMENT),
        loss=np.array(task.loss(given[judged], wanted[judged]).sum() / max(judged.sum(), 1)),
        judged=judged.sum(),
        tests=(truths >= 0).sum(),
    )


def _left_out(photos: TrainingSet, originals: np.ndarray) -> tuple[_Answers, _Answers]:
    """The model's answers, if it is an embedding model, and the small network's.

    Neighbours in a class are left out together, since they are often of one capture session.
    """
    count, labelled = len(photos.labels), photos.is_labelled
    large, small = (
        _Answers(np.zeros((count, photos.num_classes), np.float32), np.full(count, np.inf))
        for _ in range(2)
    )
    large_rows, small_rows = _centred(photos.large)[0], _standardised(photos)[0]
    distinct, places = np.unique(originals, return_inverse=True)
    folds = folds_of((photos.labels + photos.num_classes * ~labelled)[distinct], _FOLDS)[places]
    for fold in np.unique(folds):
        out, kept = folds == fold, folds != fold
        labels = photos.labels[kept]
        if not (kept & labelled if photos.logits is None else kept).any():
            continue
        if photos.logits is None:
            fit, labels = fit_to_all(large_rows[kept], small_rows[kept], labels, labelled[kept])
            large.scores[out], large.distances[out] = fit.answers(
                large_rows[out], photos.num_classes
            )
        fit = Fit.of(small_rows[kept], labels)
        small.scores[out], small.distances[out] = fit.answers(small_rows[out], photos.num_classes)
    return large, small


def _originals(photos: TrainingSet) -> np.ndarray:
    """Each photo's own place, or that of an earlier lesson which it nearly duplicates."""
    rows = photos.large if photos.large.shape[1] else photos.small
    lessons = _first_alike(rows[: photos.labelled], photos.labels[: photos.labelled])
    return np.concatenate([lessons, np.arange(photos.labelled, len(rows))])


def _logits(scores: np.ndarray, inverse_temperature: float, top: float) -> np.ndarray:
    return inverse_temperature * (scores - scores.max(axis=1, keepdims=True)) + top


def _beyond(distances: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Whether each would be unknown by default."""
    if not thresholds.size:
        return np.zeros(len(distances), bool)
    return distances > np.interp(DEFAULT_KNOWN_SHARE, SHARES, thresholds)


def refit(
    photos: TrainingSet, first: Discriminant, figures: Figures
) -> tuple[Discriminant, TrainingSet]:
    """An embedding model's discriminant from all the photos, and their labels by it.

    `first` is the one from the lessons alone, whose report of each class stays.
    """
    rows, centre = _centred(photos.large)
    fit, labels = fit_to_all(rows, _standardised(photos)[0], photos.labels, photos.is_labelled)
    scale = figures.large_inverse_temperature or first.inverse_temperature
    thresholds = figures.large_thresholds
    prototypes = _holding_lessons(fit, rows, photos, float(scale), thresholds)
    scale = np.array(scale, np.float32)
    fitted = {"centre": centre, "inverse_temperature": scale, "known": thresholds}
    return replace(first, **vars(prototypes), **fitted), replace(photos, labels=labels)


def fit_small(photos: TrainingSet, figures: Figures) -> SmallDiscriminant:
    rows, centre, scale = _standardised(photos)
    inverse_temperature = float(figures.small_inverse_temperature)
    thresholds = figures.small_thresholds
    fit = Fit.of(rows, photos.labels)
    return SmallDiscriminant(
        **vars(_holding_lessons(fit, rows, photos, inverse_temperature, thresholds)),
        **vars(figures),
        centre=centre,
        inverse_temperature=np.array(inverse_temperature, np.float32),
        known=thresholds,
        bands=np.zeros(photos.num_classes),
        truths=photos.labels,
        guesses=np.empty(0, int),
        contradicts=np.empty(0, bool),
        scale=scale,
    )


def _centred(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = features.astype(np.float32)
    centre = rows.mean(axis=0)
    return rows - centre, centre


def _standardised(photos: TrainingSet) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The small network's rows, their centre and their scale. Its stages differ much in size."""
    rows, centre = _centred(photos.small)
    deviations = rows.std(axis=0)
    scale = 1 / (deviations + 0.1 * deviations.mean() + 1e-6) / np.sqrt(np.float32(len(centre)))
    return rows * scale, centre, scale


def _cascades(
    task: Task,
    small: np.ndarray,
    large: np.ndarray,
    margins: np.ndarray,
    judged: np.ndarray,
    truths: np.ndarray,
) -> Iterator[tuple[float, float, float, float]]:
    """The threshold, share of second passes, agreement and top-1 of each, the cheapest first.

    The first passes nothing on. The second passes on only the frames that may be unknown.
    Top-1 is on the lessons, or else what the model's own probabilities expect, if that is less.
    """
    if not judged.any():
        return
    # Prompts give one label, whatever its sigmoid. A model that gives several must match in each.
    several = np.mean((large[judged] > 0).sum(axis=1) > 1) > 1 - _AGREEMENT
    same, told = (task if several else SOFTMAX).agreement(small, large), truths >= 0
    answers = [each.argmax(axis=1) for each in (large, small)]
    right = [each == truths for each in answers]
    likely = [SOFTMAX.scores(large)[np.arange(len(large)), each] for each in answers]
    thresholds = np.quantile(margins[judged], _SHARES_PASSED_ON, method="higher").clip(0)
    for threshold in (-np.inf, *np.unique([0, *thresholds]), 1.01):
        passed = margins < threshold
        top1 = np.where(passed, *right)[told].mean() if told.any() else np.nan
        if not (judged & told).any():  # Lessons are often easier than photos of the place of use.
            top1 = np.minimum(top1, np.where(passed, *likely)[judged].mean())
        yield (
            max(threshold, 0),
            passed[judged].mean(),
            np.maximum(same, passed)[judged].mean(),
            top1,
        )


def _holding_lessons(
    fit: Fit,
    rows: np.ndarray,
    photos: TrainingSet,
    inverse_temperature: float,
    thresholds: np.ndarray,
) -> Prototypes:
    """The fit, in which each lesson gets its own label and is not unknown."""
    rows, labels = rows[: photos.labelled], photos.labels[: photos.labelled]
    if not len(rows):
        return fit.prototypes
    scores, distances = fit.answers(rows, photos.num_classes)
    weak = (scores.argmax(axis=1) != labels) | (SOFTMAX.margin(inverse_temperature * scores) < 0.25)
    weak |= _beyond(distances, thresholds)
    return with_weak_lessons(fit.prototypes, rows, labels, weak, fit.precision, noise=0)


def _first_alike(rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """For each row, the place of the first in its class that it nearly duplicates, or its own."""
    rows, firsts = rows.astype(np.float32), np.arange(len(rows))
    members = [np.flatnonzero(classes == each) for each in np.unique(classes)]
    spreads = [2 * rows[places].var(axis=0, ddof=1).sum() for places in members if len(places) > 1]
    radius = _DUPLICATE * np.median(spreads or 0)
    for places in members:
        own, kept = rows[places] - rows[places].mean(axis=0), list[int]()
        lengths = np.vecdot(own, own)
        for index, row in enumerate(own):
            near = np.flatnonzero(lengths[kept] + lengths[index] - 2 * own[kept] @ row <= radius)
            if near.size:
                firsts[places[index]] = places[kept[near[0]]]
            else:
                kept.append(index)
    return firsts
