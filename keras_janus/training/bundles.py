"""Adding trained levels to a bundle, if they beat what it has."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from keras_janus.bundle.calibration import recover_calibration, with_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.writing import updating
from keras_janus.cnn.loading import Source
from keras_janus.core.calibration import Calibration, level_within
from keras_janus.core.defaults import least_cost, schedule_for_cost
from keras_janus.core.heap import trim_heap
from keras_janus.core.network import Network, Origin
from keras_janus.core.plan import Level, Plan
from keras_janus.core.quality import Quality
from keras_janus.datasets.data_set import DataSet
from keras_janus.datasets.image_lists import Sample, class_indices, read_samples
from keras_janus.datasets.selection import Selection
from keras_janus.export.bundles import load_model, model_hash
from keras_janus.export.networks import Model, network_of, with_networks
from keras_janus.measuring.bench import Bench
from keras_janus.measuring.levels import find_cascades, hardly_agrees, measured
from keras_janus.teaching.learning import with_heads
from keras_janus.teaching.own_classes import OwnPhoto, lacking_classes, with_classes
from keras_janus.training.adding import separate_network
from keras_janus.training.backbones import check_storable, under_new_head
from keras_janus.training.photos import Photos
from keras_janus.training.run import Run
from keras_janus.training.separate import answers_of, fingerprint, train_separate
from keras_janus.training.students import train_students
from keras_janus.training.trainer import require_tensorflow
from keras_janus.vit.model import ViT

logger = logging.getLogger("keras_janus")

# Writing the files takes as long as the model does for this many images, and measuring the levels
# that a bundle has by default this many times as long as the model does.
WRITING, MEASURING = 300, 9


@dataclass(frozen=True)
class Verdict:
    """A trained level, and the best that the bundle could do at its cost, on the same images.

    A `stranger` gives the model's answer hardly more often than chance would.
    """

    level: Level
    rival: Quality
    stranger: bool = False

    @property
    def kept(self) -> bool:
        return self.level.quality.loss < self.rival.loss and not self.stranger


def distill_bundle(
    bundle: BundleFolder,
    data: DataSet,
    costs: Sequence[float],
    minutes: float,
    started: float,
    milder: Sequence[float] = (),
    *,
    regardless: bool = False,
) -> tuple[BundleFolder, list[Verdict]]:
    """Trains a smaller copy of the model for each cost, and stores them as `store_if_better` does.

    The costliest is also tried with less merging, at each of the `milder` costs.
    """
    (model, chosen, photos), costs = _teacher(bundle, data), sorted(set(costs), reverse=True)
    ids = [chosen.ids[path] for path in photos.paths]
    identity = ["distill", model_hash(model), model.schedule.get_config(), costs, ids]
    with Run(identity, minutes, started) as run:
        each = 4 * sum([*costs, *milder]) + (3 if regardless else MEASURING)
        students = train_students(model, photos, costs, run, WRITING + each * len(chosen.held_out))
        models: dict[Network, Model] = {}
        levels = []
        for student in students:
            student.photo_record = chosen.record
            name = "distilled-{}x{}".format(*student.image_shape[-3:-1])
            known = next((x for x in models if x.name == name), None)
            network = known or network_of(bundle.manifest, name, Origin.DISTILLED, student)
            models.setdefault(network, student)
            levels.append(Level.unmeasured(network, student.schedule))
        del model, students, student
        gentler = filter(None, (level_within(levels[0].network, cost) for cost in milder))
        return store_if_better(bundle, models, [*gentler, *levels], chosen, run, regardless)


def distill_student(
    bundle: BundleFolder,
    data: DataSet,
    student: Model,
    source: Source,
    minutes: float,
    started: float,
) -> tuple[BundleFolder, list[Verdict]]:
    """Trains a copy of `student`, which `source` gave, and stores it as `store_if_better` does."""
    require_tensorflow("distill")
    manifest, usable = bundle.manifest, [x for x in data.photos if x.split not in ("test", "other")]
    try:
        indices = class_indices(usable, manifest.labels, manifest.num_outputs)
    except ValueError as error:
        raise ValueError(f"{data.source}: {error}. `--label-column none` ignores labels") from error
    classes = {x.path: index for x, index in zip(usable, indices, strict=True)}
    given, student = student, under_new_head(student, manifest)
    network = separate_network(manifest, Origin.STUDENT, student, source)
    check_storable(given)
    model, chosen, photos = _teacher(bundle, data)
    labels = [classes[path] for path in photos.paths]
    ids = [chosen.ids[path] for path in photos.paths]
    taught_by = [model_hash(model), model.schedule.get_config()]
    with Run(["student", taught_by, fingerprint(student), ids, labels], minutes, started) as run:
        answers = answers_of(model, photos, labels, run)
        del model
        _free_memory()
        afterwards = (WRITING + MEASURING * len(chosen.held_out)) * answers.seconds
        train_separate(student, photos, answers, run, afterwards)
        if isinstance(student, ViT):
            student.photo_record = chosen.record
        models, levels = {network: student}, [Level.unmeasured(network)]
        del student, answers
        return store_if_better(bundle, models, levels, chosen, run, classes=classes)


def store_if_better(
    bundle: BundleFolder,
    models: dict[Network, Model],
    levels: Sequence[Level],
    chosen: Selection,
    run: Run,
    regardless: bool = False,
    classes: Mapping[Path, int | None] | None = None,
) -> tuple[BundleFolder, list[Verdict]]:
    """Measures `levels` of `models` on the held-out photos, and empties `models` to save memory.

    Those that beat the bundle's best at their cost, or all if `regardless`, replace the networks
    of their role. If none does, the bundle stays as it is, and `run` can be resumed. `classes`
    holds the true class of the photos that have one.
    """
    role, levels = levels[0].network.role, list({x.key: x for x in levels}.values())
    with updating(bundle) as (writer, manifest):
        former = BundleFolder(bundle.folder, manifest)
        before = recover_calibration(former)
        manifest = with_networks(writer, manifest, models, chosen.record)
        models.clear()
        truths = [(classes or {}).get(entry.path) for entry in chosen.held_out]
        own = [
            OwnPhoto(entry.path, (classes or {}).get(entry.path), fresh)
            for entries, fresh in ((chosen.photos, False), (chosen.held_out, True))
            for entry in entries
        ]
        trained = [x for x in lacking_classes(manifest) if x.role == role]
        manifest = with_heads(writer, with_classes(writer, manifest, trained, own))
        trial = BundleFolder(bundle.folder, manifest)
        samples = read_samples(chosen.held_out, truths, trial.manifest, len(truths))
        rivals = _rivals(_bench(former), before, samples, levels)
        staying = before.only(lambda network: network.role != role)
        # A prior cannot be weighed against a measurement, so these photos settle the others too.
        unknown = [x for x in staying.levels if not (x.quality.known or regardless)]
        seconds = [x for x in staying.levels[1:] if levels[0].network.is_separate]
        bench = _bench(trial)
        others = list({x.key: x for x in (staying.levels[0], *unknown, *seconds)}.values())
        scores = bench.scores(samples, [Plan(x) for x in (*others, *levels)])
        verdicts = [
            Verdict(measured(bench, x, scores), rivals[x.key], hardly_agrees(bench, x, scores))
            for x in levels
        ]
        kept = [verdict.level for verdict in verdicts if verdict.kept or regardless]
        if not kept:
            logger.info("The training stays in %s, so that more minutes go on with it", run.folder)
            return former, verdicts
        if lost := [x for x in before.levels if x.network.role == role]:
            told = ", ".join(f"{x.network} at cost {x.cost:.2f}" for x in lost)
            logger.warning("The new levels replace the earlier ones: %s", told)
        found = [measured(bench, level, scores) for level in others]
        cascades = find_cascades(bench, [*found, *kept], scores)
        settled = [x for x, old in zip(found, others, strict=True) if not old.quality.known]
        new = {x.key for x in (*settled, *kept)}
        after = staying.plus([*settled, *kept], (x for x in cascades if x.first.key in new))
        used = {level.network for level in kept}
        manifest = trial.manifest.without(lambda x: x.role == role and x not in used)
        if role == "distilled":
            after = replace(after, trained_on=frozenset())
        bundle = writer.commit(with_calibration(writer, with_heads(writer, manifest), after))
    run.discard()
    return bundle, verdicts


def _teacher(bundle: BundleFolder, data: DataSet) -> tuple[ViT, Selection, Photos]:
    """The bundle's model, the photos to train on and to hold out, and the first as it sees them."""
    require_tensorflow("distill")
    model = load_model(str(bundle.folder))
    chosen = data.select("distilling", model.photo_record)
    photos = Photos([x.path for x in chosen.photos], model.preprocessing, model.image_shape)
    logger.info("%d images to train on, %d held out", len(photos), len(chosen.held_out))
    return model, chosen, photos


def _free_memory() -> None:
    """Models and engines are in cycles, and each holds a copy of the weights."""
    gc.collect()
    trim_heap()


def _bench(bundle: BundleFolder) -> Bench:
    _free_memory()
    return Bench.for_batches(bundle)


def _rivals(
    bench: Bench, before: Calibration, samples: Sequence[Sample], levels: Sequence[Level]
) -> dict[object, Quality]:
    """By each level's key, the best of the bundle's resolutions and networks at its cost."""
    sizes = [network for network in bench.manifest.networks if not network.has_own_weights]
    trained = [level for level in before.levels if level.network.has_own_weights]
    groups = {
        level.key: [Plan(_nearest(size, level.cost)) for size in sizes]
        + [Plan(x) for x in trained if x.cost < level.cost + 0.01]
        for level in levels
    }
    plans = list({plan: None for group in groups.values() for plan in group})
    scores = bench.scores(samples, plans, "Measuring what the bundle has")
    return {
        key: min((scores[x].quality(bench.manifest.task) for x in group), key=lambda x: x.loss)
        for key, group in groups.items()
    }


def _nearest(network: Network, cost: float) -> Level:
    """`network` at `cost`, or as cheap as it gets."""
    geometry = network.geometry
    assert geometry is not None
    least = schedule_for_cost(geometry, least_cost(geometry))
    return level_within(network, cost) or Level.unmeasured(network, least)
