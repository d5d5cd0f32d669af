"""Measuring a network that was added or trained, and storing it in a bundle."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from keras_janus.bundle.calibration import recover_calibration, with_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import Manifest
from keras_janus.bundle.writing import Writer, updating
from keras_janus.core.defaults import least_cost, schedule_for_cost
from keras_janus.core.network import Network, Origin
from keras_janus.core.photo_record import PhotoRecord
from keras_janus.core.plan import Calibration, Level, Plan, level_within
from keras_janus.core.quality import Quality
from keras_janus.core.threads import trim_heap
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.samples import Sample, read_samples
from keras_janus.datasets.selection import ENOUGH_MEASURED, Selection
from keras_janus.evaluation.calibrate import find_cascades, hardly_agrees, measured
from keras_janus.evaluation.evaluator import Evaluator, Scores
from keras_janus.export.networks import Model, network_of, with_networks
from keras_janus.models.loading import Source
from keras_janus.models.vit import ViT
from keras_janus.teaching.known_classes import KnownPhoto, class_features, lacking_class_features
from keras_janus.teaching.learning import commit
from keras_janus.training.heads import in_class_order
from keras_janus.training.planning import network_name, source_name

logger = logging.getLogger("keras_janus")

_MOST_CHECKED = 100

# The true class of each photo that has one.
Classes = Mapping[Path, int | None]


@dataclass(frozen=True)
class Verdict:
    """A trained level, and the best that the bundle could do at its cost, on the same images.

    One that is `near_chance` gives the model's answer hardly more often than chance would.
    """

    level: Level
    rival: Quality
    near_chance: bool = False

    @property
    def kept(self) -> bool:
        return self.level.quality.loss < self.rival.loss and not self.near_chance


def add_network(
    bundle: BundleFolder,
    model: Model,
    source: Source,
    images: tuple[Sequence[Entry], Sequence[int | None]] | None = None,
) -> tuple[BundleFolder, Level]:
    """Stores `model`, which was loaded from `source`. It is measured on `images`, if given."""
    model = in_class_order(model, bundle.manifest)
    level = separate_level(bundle.manifest, Origin.ADDED, model, source)
    role, record = level.network.role, getattr(model, "photo_record", None)
    photos = [KnownPhoto(x.path, label) for x, label in zip(*images, strict=True)] if images else []
    with updating(bundle) as (writer, manifest):
        if replaced := next((x for x in manifest.networks if x.role == role), None):
            logger.warning("This replaces the bundle's network %s, and its figures", replaced)
        before = recover_calibration(BundleFolder(bundle.folder, manifest))
        trial = _with_files(writer, manifest, {level: model}, record, photos)
        if images:
            evaluator = _evaluator(trial)
            samples = read_samples(*images, trial.manifest, _MOST_CHECKED)
            level = measured(
                evaluator, level, evaluator.scores(samples, [evaluator.exported, Plan(level)])
            )
        after = before.only(lambda network: network.role != role).plus([level])
        return commit(writer, with_calibration(writer, trial.manifest, after)), level


def store_if_better(
    bundle: BundleFolder,
    models: dict[Level, Model],
    levels: Sequence[Level],
    chosen: Selection,
    classes: Classes,
    regardless: bool = False,
) -> tuple[BundleFolder, list[Verdict]]:
    """Measures `levels` of `models` on the held-out photos, and empties `models` to save memory.

    Those that beat the bundle's best at their cost, or all if `regardless`, replace the networks
    of their role. If none does, the bundle stays as it is.
    """
    network, levels = levels[0].network, _distinct(levels)
    photos = [KnownPhoto(x.path, classes.get(x.path), fresh=False) for x in chosen.photos]
    photos += [KnownPhoto(x.path, classes.get(x.path), fresh=True) for x in chosen.held_out]
    truths = [classes.get(entry.path) for entry in chosen.held_out]
    with updating(bundle) as (writer, manifest):
        former = BundleFolder(bundle.folder, manifest)
        before = recover_calibration(former)
        trial = _with_files(writer, manifest, models, chosen.record, photos)
        samples = read_samples(chosen.held_out, truths, trial.manifest, len(truths))
        rivals = _rivals(_evaluator(former), before, samples, levels)

        others = _measured_alongside(before, network, regardless)
        evaluator = _evaluator(trial)
        scores = evaluator.scores(samples, [Plan(x) for x in (*others, *levels)])
        verdicts = [
            Verdict(
                measured(evaluator, x, scores), rivals[x.key], hardly_agrees(evaluator, x, scores)
            )
            for x in levels
        ]
        kept = [verdict.level for verdict in verdicts if verdict.kept or regardless]
        if not kept:
            return former, verdicts
        after = _recalibrated(before, kept, others, evaluator, scores, chosen)
        unused = {level.network for level in levels} - {level.network for level in kept}
        manifest = trial.manifest.without(unused.__contains__)
        return commit(writer, with_calibration(writer, manifest, after)), verdicts


def free_memory() -> None:
    """Models and engines are in cycles, and each holds a copy of the weights."""
    gc.collect()
    trim_heap()


def separate_level(manifest: Manifest, origin: Origin, model: Model, source: Source) -> Level:
    """Its network is named after `source`. Raises unless it is cheaper than the bundle's model."""
    name, told = network_name(manifest.networks, origin, source), source_name(source)
    network = network_of(manifest, name, origin, model, told)
    video, own = len(network.image_shape) != 3, manifest.model.own_cost
    if video or (cost := network.own_cost) >= own:
        found = "a video model" if video else f"{cost / own:.2f} times that"
        raise ValueError(
            "The network must take single images, and do less work than the bundle's model. "
            f"Received: {told}, {found}"
        )
    return Level.unmeasured(network)


def _with_files(
    writer: Writer,
    manifest: Manifest,
    models: dict[Level, Model],
    record: PhotoRecord | None,
    photos: Sequence[KnownPhoto],
) -> BundleFolder:
    """The bundle as it would be with `models`, which is emptied. Nothing is committed.

    The new networks answer with the bundle's lessons, which are weighed against `photos`.
    """
    role, by_network = next(iter(models)).network.role, dict[Network, Model]()
    for level, model in models.items():
        by_network.setdefault(level.network, model)
        if isinstance(model, ViT):
            model.photo_record = record
    manifest = with_networks(writer, manifest, by_network, record)
    del by_network, model
    models.clear()
    if photos:
        trial = BundleFolder(writer.folder, manifest)
        lacking = [network for network in lacking_class_features(trial) if network.role == role]
        for network, content in class_features(trial, lacking, photos).items():
            manifest = manifest.plus((), writer.store_bytes(network.classes_role, ".npz", content))
    return BundleFolder(writer.folder, manifest)


def _measured_alongside(before: Calibration, new: Network, regardless: bool) -> list[Level]:
    """The levels that stay and need figures from the same photos, the exported model's first."""
    exported, *staying = before.only(lambda network: network.role != new.role).levels
    # An estimate cannot be weighed against a measurement, so these photos settle the others too.
    unmeasured = [level for level in staying if not (level.quality.known or regardless)]
    second_passes = staying if new.is_separate else []
    return _distinct([exported, *unmeasured, *second_passes])


def _recalibrated(
    before: Calibration,
    kept: Sequence[Level],
    others: Sequence[Level],
    evaluator: Evaluator,
    scores: Mapping[Plan, Scores],
    chosen: Selection,
) -> Calibration:
    """`before` with `kept` in the place of their role, and figures for `others` that had none.

    Photos that the model was trained on give only estimates. So do few photos, for `others`.
    """
    new = kept[0].network
    if lost := [level for level in before.levels if level.network.role == new.role]:
        told = ", ".join(f"{level.network} at cost {level.cost:.2f}" for level in lost)
        logger.warning("The new levels replace the earlier ones: %s", told)
    found = [measured(evaluator, level, scores) for level in others]
    settled = [level for level, old in zip(found, others, strict=True) if not old.quality.known]
    if chosen.seen or len(chosen.held_out) < ENOUGH_MEASURED:
        logger.warning(
            "The %d held-out images are too few, or not new to the model, to calibrate the "
            "bundle. Run `calibrate` on %d or more that it has not seen",
            len(chosen.held_out),
            ENOUGH_MEASURED,
        )
        settled = list(map(_as_estimate, settled))
        kept = list(map(_as_estimate, kept)) if chosen.seen else kept
    keys = {level.key for level in (*settled, *kept) if level.quality.known}
    cascades = [x for x in find_cascades(evaluator, [*found, *kept], scores) if x.first.key in keys]
    after = before.only(lambda network: network.role != new.role).plus([*settled, *kept], cascades)
    return replace(after, trained_on=frozenset()) if new.origin is Origin.DISTILLED else after


def _as_estimate(level: Level) -> Level:
    """Its figures still rank it, but are never reported, and set no cascade."""
    return replace(level, quality=replace(level.quality, borrowed=True), top1=None)


def _distinct(levels: Sequence[Level]) -> list[Level]:
    return list({level.key: level for level in levels}.values())


def _evaluator(bundle: BundleFolder) -> Evaluator:
    free_memory()
    return Evaluator.for_batches(bundle)


def _rivals(
    evaluator: Evaluator, before: Calibration, samples: Sequence[Sample], levels: Sequence[Level]
) -> dict[object, Quality]:
    """By each level's key, the best of the bundle's resolutions and networks at its cost."""
    sizes = [network for network in evaluator.manifest.networks if not network.has_own_weights]
    trained = [level for level in before.levels if level.network.has_own_weights]
    groups = {
        level.key: [Plan(_nearest(size, level.cost)) for size in sizes]
        + [Plan(x) for x in trained if x.cost < level.cost + 0.01]
        for level in levels
    }
    plans = list({plan: None for group in groups.values() for plan in group})
    scores = evaluator.scores(samples, plans, "Measuring what the bundle has")
    return {
        key: min((scores[x].quality(evaluator.manifest.task) for x in group), key=lambda x: x.loss)
        for key, group in groups.items()
    }


def _nearest(network: Network, cost: float) -> Level:
    """`network` at `cost`, or as cheap as it gets."""
    geometry = network.geometry
    assert geometry is not None
    least = schedule_for_cost(geometry, least_cost(geometry))
    return level_within(network, cost) or Level.unmeasured(network, least)
