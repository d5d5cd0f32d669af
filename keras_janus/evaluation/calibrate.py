"""Calibrating a bundle on the user's images: its levels, its codecs and its cascades."""

import copy
import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from keras_janus import __version__
from keras_janus.bundle.calibration import recover_calibration, with_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.writing import updating
from keras_janus.core.network import Origin
from keras_janus.core.plan import (
    Calibration,
    Cascade,
    Level,
    Plan,
    Route,
    default_levels,
    level_within,
    lower_resolutions,
)
from keras_janus.core.quality import EXACT
from keras_janus.core.saved_work import SavedWork
from keras_janus.core.schedule import Schedule, engine_token_counts
from keras_janus.core.terminal import track_batches
from keras_janus.datasets.samples import Sample
from keras_janus.edge.options import DEFAULT_UNSURE_CODEC
from keras_janus.evaluation.calibration_photos import MIN_IMAGES, typical_photos, with_thresholds
from keras_janus.evaluation.evaluator import Evaluator, Score, Scores
from keras_janus.media.codecs import IMAGE_CODECS, TOKEN_CODECS, codec_at
from keras_janus.runtime.profiles import edge_engine
from keras_janus.runtime.registry import usable_runtimes
from keras_janus.teaching.heads import NO_MARGIN

logger = logging.getLogger("keras_janus")

CODEC_CHOICES = ("quick", "all", "none")
_FEW_IMAGES = 100
_LEAST_MEASURED = 200  # With 100, one flipped image puts a lower bound under 96%.
_FIRST_IMAGES = 48  # Enough to choose a resolution, rank the codecs and spot a wrong network.
_CODEC_TRIAL_COST = 0.6
_IMAGES_PER_STEP = 4
# The shares of frames whose second opinion is tried through each codec, and on the edge.
_SENT_SHARES, _PASSED_SHARES = np.arange(26) * 0.02, np.arange(81) * 0.01
# A network is refused if it agrees on no more images than this, and closes no more than this share
# of the gap between chance and full agreement (Cohen's kappa).
_POOR_AGREEMENT, _POOR_KAPPA = 0.6, 0.25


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
            f"Calibration needs at least {MIN_IMAGES} images that differ. Received: {len(samples)}"
        )
    if len(samples) < _FEW_IMAGES:
        logger.warning("With only %d images the figures are rough; 400 is ample", len(samples))
    names = usable_runtimes(bundle, runtime)
    runtime = edge_engine(bundle, runtime, threads, only=[None])[0].name if names[1:] else names[0]
    evaluator, before = Evaluator.for_batches(bundle, runtime, threads), recover_calibration(bundle)
    trained = _trained_levels(before.only(evaluator.heads.may_answer), seen)
    with SavedWork("calibration", _identity(evaluator, trained, samples, codecs)) as work:
        samples = [samples[i] for i in np.random.default_rng(0).permutation(len(samples))]
        for level in (x for x in trained if x.network.origin is Origin.ADDED):
            plans = [evaluator.exported, Plan(level)]  # A wrong network is refused before the work.
            measured(evaluator, level, evaluator.scores(samples[:_FIRST_IMAGES], plans))
        first = samples[: min(len(samples) // 2, _FIRST_IMAGES)]
        levels = [evaluator.exported.level, *_resolutions(evaluator, first, work), *trained]
        sent = [] if codecs == "none" else _codec_plans(evaluator, levels)
        # An unsure frame's threshold is set with its codec, so one codec must see every image.
        thorough = [x for x in sent if codecs == "all" or x.codec == DEFAULT_UNSURE_CODEC]
        brief = [x for x in sent if x not in thorough]
        scores = _score(evaluator, samples, [*map(Plan, levels), *thorough], brief, deadline, work)
        known = {level.key: level.known for level in before.levels}
        levels = [replace(level, known=known.get(level.key, ())) for level in levels]
        if evaluator.heads.threshold(levels[0]) is not None:
            levels = with_thresholds(bundle, evaluator, levels, samples, scores, seen)
        threshold = evaluator.heads.threshold(levels[0])
        typical = typical_photos(scores[evaluator.exported], samples, threshold)
        scores = {plan: own.only(typical) for plan, own in scores.items()}
        levels = [measured(evaluator, level, scores) for level in levels]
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


def _codec_plans(evaluator: Evaluator, levels: Sequence[Level]) -> list[Plan]:
    plain = [level for level in levels if level.network == evaluator.manifest.model]
    typical = min(plain, key=lambda level: abs(level.cost - _CODEC_TRIAL_COST))
    return [*image_plans(evaluator), *token_plans(evaluator, typical.schedule)]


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
    for start in track_batches(len(samples), _IMAGES_PER_STEP, "Measuring"):
        if start >= _LEAST_MEASURED and time.monotonic() > deadline:
            logger.warning(
                "There was time for %d of %d images. More --minutes give higher lower bounds",
                start,
                len(samples),
            )
            break
        plans = always + brief if start < _FIRST_IMAGES else always
        score, stop = partial(evaluator.score, plans=plans), start + _IMAGES_PER_STEP
        for row in work.step(f"from {start}", evaluator.pool.map, score, samples[start:stop]):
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
        digest.update(sample.shot.pixels(evaluator.manifest.model).tobytes())
        digest.update(repr(sample.label).encode())
    return digest.hexdigest()


def image_plans(evaluator: Evaluator) -> list[Plan]:
    """A plan for each codec in which the model's images can go to the server."""
    shape = evaluator.manifest.image_shape
    return [evaluator.sent(0, name) for name, codec in IMAGE_CODECS.items() if codec.fits(shape)]


def measured(evaluator: Evaluator, level: Level, scores: Mapping[Plan, Scores]) -> Level:
    """`level` with its figures. `scores` holds it and the exported model, on the same images."""
    own = scores[Plan(level)]
    if Plan(level) == evaluator.exported:
        return replace(level, quality=EXACT, top1=own.top1)
    if level.network.origin is Origin.ADDED and hardly_agrees(evaluator, level, scores):
        raise ValueError(
            f"The network {level.network} gives the model's answer for only "
            f"{own.agreement.mean():.0%} of {len(own.agreement)} images, hardly more than chance "
            "would. Its classes may be in another order, or its preprocessing wrong: add it again "
            "with `labels` or `preprocessing`, or take it out with `remove`"
        )
    return replace(level, quality=own.quality(evaluator.manifest.task), top1=own.top1)


def find_cascades(
    evaluator: Evaluator, levels: Sequence[Level], scores: Mapping[Plan, Scores]
) -> list[Cascade]:
    """For measured `levels`, of which the first is the exported model's.

    Each other gets cascades to the exported model, through each codec that is lossless or was
    scored on all images, and those on the edge that no cheaper one matches.
    """
    if not evaluator.manifest.task.has_classes:
        return []
    whole, found = Plan(levels[0]), list[Cascade]()
    sent = {whole: scores[whole]}
    for plan in image_plans(evaluator):
        codec = IMAGE_CODECS[str(plan.codec)]
        if codec.lossless:
            sent[replace(plan, level=levels[0])] = scores[whole]
        elif codec.fine and plan in scores and len(scores[plan].loss) == len(scores[whole].loss):
            sent[replace(plan, level=levels[0])] = scores[plan]
    for first in levels[1:]:
        own = copy.copy(scores[Plan(first)])
        if (limit := evaluator.heads.threshold(first)) is not None:
            own.margin = np.where(own.distance > limit, NO_MARGIN, own.margin)
        for second, theirs in sent.items():
            found += sweep(first, own, second, theirs, _SENT_SHARES)
        seconds = [Plan(level) for level in levels if level.cost > 1.5 * first.cost]
        passes = [x for y in seconds for x in sweep(first, own, y, scores[y], _PASSED_SHARES)]
        best = first.quality.agreement
        for cascade in sorted(passes, key=lambda x: x.mean_cost):
            if (cascade.agreement or 0) > best:
                best = cascade.agreement or 0
                found.append(cascade)
    return found


def sweep(
    first: Level, own: Scores, second: Plan, theirs: Scores, shares: np.ndarray
) -> Iterator[Cascade]:
    """A cascade for each of `shares` that can be told apart. Equal margins stay together.

    Unknown and doubtful frames get a second pass at any threshold, so a share of 0 gives theirs.
    """
    ranked, seen = np.sort(own.margin), {0}
    labelled = own.rank >= 0
    for count in np.rint(shares * len(ranked)).astype(int):
        if count >= len(ranked):
            continue
        threshold = max(float(ranked[count - 1 : count + 1].mean()), 0.0) if count else 0.0
        unsure = own.margin < threshold
        if unsure.sum() not in seen:
            seen.add(unsure.sum())
            agreement = float(np.where(unsure, theirs.agreement, own.agreement).mean())
            right = np.where(unsure, theirs.rank, own.rank)[labelled] == 0
            top1 = float(right.mean()) if len(right) else None
            share = float(unsure.mean())
            yield Cascade(first, threshold, second, share, agreement, top1, len(ranked))


def hardly_agrees(evaluator: Evaluator, level: Level, scores: Mapping[Plan, Scores]) -> bool:
    """Whether a separate network's answers are little closer to the model's than chance is."""
    if not level.network.is_separate:
        return False
    both, single = (Plan(level), evaluator.exported), evaluator.manifest.num_outputs == 1
    answers, wanted = (
        np.rint(scores[x].probability).astype(int) if single else scores[x].answer for x in both
    )
    classes = max(*answers, *wanted) + 1
    ours, theirs = (np.bincount(x, minlength=classes) / len(x) for x in (answers, wanted))
    chance = float(ours @ theirs)
    poor = min(_POOR_AGREEMENT, chance + _POOR_KAPPA * (1 - chance))
    return bool(np.mean(answers == wanted) <= poor)


def choose_resolutions(evaluator: Evaluator, samples: Sequence[Sample]) -> list[Level]:
    """For each default level below the first, the resolution that loses least at its cost.

    A low resolution pays only at low costs. So the costs are tried from the lowest, and a
    resolution that has lost to a higher one is not tried again.
    """
    networks, chosen = evaluator.manifest.networks, {}
    sizes = lower_resolutions(networks)
    for level in default_levels(networks[:1])[:0:-1]:
        rivals = [level, *filter(None, (level_within(size, level.cost) for size in sizes))]
        if len(rivals) > 1:
            title = f"Trying lower resolutions at cost {level.cost:.2f}"
            scores = evaluator.scores(samples, list(map(Plan, rivals)), title)
            # Without the root, one or two of so few images would decide.
            level = min(rivals, key=lambda x: np.sqrt(scores[Plan(x)].loss.clip(0)).mean())
            sizes = sizes[: sizes.index(level.network) + 1] if level.network in sizes else []
        chosen[level.key] = level
    return list(chosen.values())[::-1]


def token_plans(evaluator: Evaluator, schedule: Schedule) -> list[Plan]:
    """Each lossy token codec at each candidate point."""
    return [
        evaluator.sent(point, name, schedule)
        for point in evaluator.geometry.candidate_points()[1:-1]
        for name, codec in TOKEN_CODECS.items()
        if not codec.lossless
    ]


def measured_route(evaluator: Evaluator, plan: Plan, scores: Scores) -> Route:
    point, name = plan.point, str(plan.codec)
    tokens = engine_token_counts(plan.schedule, evaluator.geometry)[point] if point else 1
    quality = EXACT if codec_at(point, name).lossless else scores.quality(evaluator.manifest.task)
    return Route(point, name, quality, float(scores.size.mean()) / tokens)
