"""`distill`: from a teacher and photos to students that are measured and stored."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import numpy as np

from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.checks import positive_number
from keras_janus.core.network import Network, Origin
from keras_janus.core.plan import Level, level_within
from keras_janus.core.saved_work import Run
from keras_janus.datasets.data_set import DataSet, read_data_set
from keras_janus.datasets.samples import class_indices
from keras_janus.export.bundles import export_bundle
from keras_janus.export.conversion import serialize_whole
from keras_janus.export.networks import Model, keras_model, network_of, weights_hash
from keras_janus.models.classifier import Classifier, save_classifier
from keras_janus.models.loading import Source
from keras_janus.models.variants import as_vit
from keras_janus.models.vit import ViT
from keras_janus.training.heads import head_of, under_new_head
from keras_janus.training.loop import require_tensorflow
from keras_janus.training.photos import Photos, cached_features
from keras_janus.training.planning import check_cost
from keras_janus.training.storing import (
    Classes,
    Verdict,
    free_memory,
    separate_level,
    store_if_better,
)
from keras_janus.training.students import Answers, smaller_copies, train_copies, train_separate

logger = logging.getLogger("keras_janus")

# In units of the teacher's time for one image: writing the files, and for each held-out image
# measuring the levels that a bundle has by default, those of a temporary one, and one of cost 1.
_WRITING, _MEASURING, _MEASURING_TEMPORARY, _MEASURING_LEVEL = 300, 9, 3, 4
# The teacher's share of the time, its most views, and its most of one photo. With a fifth of the
# time for the teacher, a copy sees each view two to four times. For another network it sees each
# photo once, since that takes as long as training on several crops.
_FOR_COPIES, _FOR_SEPARATE = (0.2, 100_000, 64), (0.4, 50_000, 1)


def distill(
    model: keras.Model, images: str | os.PathLike[str], cost: float = 0.3, *, minutes: float = 45
) -> ViT:
    """Returns a ViT that imitates `model` with at most `cost` of its work. It needs no labels.

    The copy takes smaller images and merges tokens. `model` does not change.
    Called again with the same arguments, a stopped run goes on.

    Args:
        model: A classifier or an embedding model. A Keras model that is not a `ViT` is first
            copied by `ViT.from_keras`.
        images: A folder or a list of images like those that the model will see. Its validation
            split, or those that `finetune` held out, or else a tenth, up to 300, are held out to
            compare the copy with the untrained model at that cost.
        cost: The most work to do, as a share of the unpruned model's.
        minutes: How long to take.

    >>> model = ViT.from_preset("google/vit-base-patch16-224")
    >>> small = distill(model, "photos/", cost=0.3, minutes=45)
    >>> small.labels == model.labels, small.image_shape < model.image_shape
    (True, True)
    """
    started, minutes = time.monotonic(), positive_number("minutes", minutes)
    require_tensorflow("distill")
    vit = as_vit(model)
    cost = check_cost(vit.config, cost)
    data = read_data_set(images, videos=len(vit.image_shape) == 4, label_column="none")
    with tempfile.TemporaryDirectory(prefix="keras-janus-", ignore_cleanup_errors=True) as folder:
        bundle = BundleFolder.open(export_bundle(vit, folder, quantize=None))
        bundle, (verdict,) = distill_bundle(bundle, data, [cost], minutes, started, regardless=True)
        student = keras_model(bundle, verdict.level.network)
    quality = verdict.level.quality
    logger.info(
        "Agreement on %d held-out images: %.3f, against %.3f without training",
        *(quality.images, quality.agreement, verdict.rival.agreement),
    )
    if not verdict.kept:
        logger.warning(
            "The distilled model is no closer to the original than an untrained one at cost %g. "
            "Use `prune`, or distil for more minutes or on more images",
            cost,
        )
    return student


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
    require_tensorflow("distill")
    students = _copies(bundle, sorted(set(costs), reverse=True))
    free_memory()  # Of the model that they were copied from.
    untrained = filter(None, (level_within(next(iter(students)).network, x) for x in milder))
    levels = [*untrained, *students]
    return _distill(bundle, data, students, levels, {}, minutes, started, regardless)


def _copies(bundle: BundleFolder, costs: Sequence[float]) -> dict[Level, Model]:
    """Untrained smaller copies. Those of one size are one network, under two schedules."""
    networks: dict[str, Network] = {}
    copies: dict[Level, Model] = {}
    for copy in smaller_copies(keras_model(bundle, bundle.manifest.model), costs):
        name = "distilled-{}x{}".format(*copy.image_shape[-3:-1])
        networks.setdefault(name, network_of(bundle.manifest, name, Origin.DISTILLED, copy))
        copies[Level.unmeasured(networks[name], copy.schedule)] = copy
    return copies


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
    classes = {entry.path: index for entry, index in zip(usable, indices, strict=True)}
    copy = under_new_head(student, manifest)
    students = {separate_level(manifest, Origin.STUDENT, copy, source): copy}
    del copy
    if isinstance(student, Classifier):  # Raises what storing it would, before any training.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            save_classifier(student, Path(folder, "student.keras"))
        serialize_whole(student, None)
    return _distill(bundle, data, students, list(students), classes, minutes, started)


def _distill(
    bundle: BundleFolder,
    data: DataSet,
    students: dict[Level, Model],
    levels: Sequence[Level],
    classes: Classes,
    minutes: float,
    started: float,
    regardless: bool = False,
) -> tuple[BundleFolder, list[Verdict]]:
    """Trains `students` and measures `levels`. If none is kept, the run stays for more minutes."""
    separate, teacher = levels[0].network.is_separate, keras_model(bundle, bundle.manifest.model)
    chosen = data.select("distilling", teacher.photo_record)
    photos = Photos([x.path for x in chosen.photos], teacher.preprocessing, teacher.image_shape)
    logger.info("%d images to train on, %d held out", len(photos), len(chosen.held_out))
    labels = [-1 if (label := classes.get(path)) is None else label for path in photos.paths]
    identity = [
        [bundle.manifest.model_hash, teacher.schedule.get_config()],
        [(weights_hash(students[x]), x.schedule.get_config(), x.cost) for x in students],
        [chosen.ids[path] for path in photos.paths],
        labels,
    ]
    with Run(identity, minutes, started) as run:
        share, most, views = _FOR_SEPARATE if separate else _FOR_COPIES
        features = cached_features(teacher, photos, min(most, views * len(photos)), run, share)
        head = head_of(teacher).get_weights() if teacher.num_classes else []
        answers = Answers(features, np.array(labels)[features.numbers % len(photos)], head)
        del teacher
        free_memory()

        measuring: float = _MEASURING_TEMPORARY if regardless else _MEASURING
        measuring += _MEASURING_LEVEL * sum(level.cost for level in levels)
        afterwards = (_WRITING + measuring * len(chosen.held_out)) * features.seconds
        train: Callable[..., None] = train_separate if separate else train_copies
        train(list(students.values()), photos, answers, run, afterwards)
        del answers, features

        bundle, verdicts = store_if_better(bundle, students, levels, chosen, classes, regardless)
        if regardless or any(verdict.kept for verdict in verdicts):
            run.discard()
        else:
            logger.info("The training stays in %s, so that more minutes go on with it", run.folder)
    return bundle, verdicts
