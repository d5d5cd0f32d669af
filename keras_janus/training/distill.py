"""`distill`: from a teacher and photos to students that are measured and stored."""

import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import keras

from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.checks import positive_number
from keras_janus.core.network import Network
from keras_janus.core.photo_record import PhotoRecord
from keras_janus.core.plan import Level, level_within
from keras_janus.core.saved_work import Run
from keras_janus.datasets.data_set import DataSet, read_data_set
from keras_janus.export.bundles import export_bundle, model_hash
from keras_janus.export.conversion import serialize_whole
from keras_janus.export.networks import Model
from keras_janus.models.classifier import Classifier, save_classifier
from keras_janus.models.loading import Source
from keras_janus.models.variants import as_vit
from keras_janus.models.vit import ViT
from keras_janus.training import storing
from keras_janus.training.loop import require_tensorflow
from keras_janus.training.photos import Photos
from keras_janus.training.planning import check_cost
from keras_janus.training.storing import Verdict
from keras_janus.training.students import SEPARATE, SMALLER_COPY, Method, smaller_copies

logger = logging.getLogger("keras_janus")

# In units of the teacher's time for one image: writing the files, and for each held-out image
# measuring the levels that a bundle has by default, those of a temporary one, and a copy of cost 1.
_WRITING, _MEASURING, _MEASURING_TEMPORARY, _MEASURING_COPY = 300, 9, 3, 4


@dataclass(frozen=True)
class _Student:
    """A network to train, or copies that share their blocks, with a level for each of `models`.

    `identity` tells its runs from others', and `measuring` is the time that a held-out image will
    take. `milder` levels are measured too, but not trained.
    """

    method: Method
    models: list[Model]
    levels: list[Level]
    identity: object
    measuring: float
    milder: list[Level] = field(default_factory=list)
    classes: storing.Classes = field(default_factory=dict)

    def hand_over(self, record: PhotoRecord | None) -> dict[Network, Model]:
        """Each network's first model. None stays here, so that its memory can be freed."""
        found: dict[Network, Model] = {}
        for level, model in zip(self.levels, self.models, strict=True):
            if isinstance(model, ViT):
                model.photo_record = record
            found.setdefault(level.network, model)
        self.models.clear()
        return found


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
        student = storing.load_vit(bundle, verdict.level.network)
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
    costs = sorted(set(costs), reverse=True)
    measuring = _MEASURING_COPY * sum([*costs, *milder])
    measuring += _MEASURING_TEMPORARY if regardless else _MEASURING

    def student_of(teacher: ViT) -> _Student:
        copies = smaller_copies(teacher, costs)
        levels = storing.copy_levels(bundle, copies)
        gentler = filter(None, (level_within(levels[0].network, cost) for cost in milder))
        return _Student(SMALLER_COPY, [*copies], levels, costs, measuring, list(gentler))

    return _distill(bundle, data, student_of, minutes, started, regardless)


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
    classes = storing.true_classes(bundle, data)
    model, level = storing.new_student(bundle, student, source)
    _check_storable(student)
    new = _Student(SEPARATE, [model], [level], _fingerprint(model), _MEASURING, classes=classes)
    del model
    return _distill(bundle, data, lambda _teacher: new, minutes, started)


def _distill(
    bundle: BundleFolder,
    data: DataSet,
    student_of: Callable[[ViT], _Student],
    minutes: float,
    started: float,
    regardless: bool = False,
) -> tuple[BundleFolder, list[Verdict]]:
    """If no level is kept, the run stays, and more minutes go on with it."""
    require_tensorflow("distill")
    teacher = storing.load_vit(bundle)
    chosen = data.select("distilling", teacher.photo_record)
    photos = Photos([x.path for x in chosen.photos], teacher.preprocessing, teacher.image_shape)
    logger.info("%d images to train on, %d held out", len(photos), len(chosen.held_out))
    student = student_of(teacher)
    ids = [chosen.ids[path] for path in photos.paths]
    labels = [student.classes.get(path) for path in photos.paths]
    with Run([_fingerprint(teacher), student.identity, ids, labels], minutes, started) as run:
        answers = student.method.answers(teacher, photos, labels, run)
        del teacher
        storing.free_memory()
        afterwards = _WRITING + student.measuring * len(chosen.held_out)
        afterwards *= answers.features.seconds
        student.method.train(student.models, photos, answers, run, afterwards)
        del answers

        models, levels = student.hand_over(chosen.record), [*student.milder, *student.levels]
        bundle, verdicts = storing.store_if_better(
            bundle, models, levels, chosen, student.classes, regardless
        )
        if regardless or any(verdict.kept for verdict in verdicts):
            run.discard()
        else:
            logger.info("The training stays in %s, so that more minutes go on with it", run.folder)
    return bundle, verdicts


def _check_storable(model: Model) -> None:
    """Raises what storing it would, so that no training is spent on it."""
    if isinstance(model, Classifier):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            save_classifier(model, Path(folder, "student.keras"))
        serialize_whole(model, None)


def _fingerprint(model: Model) -> str:
    """A hash of its weights, its layers and its preprocessing."""
    if not isinstance(model, Classifier):
        return model_hash(model) + json.dumps(model.schedule.get_config())
    # Not the layers' configs, whose names depend on what else the process has built.
    kinds = [type(layer).__name__ for layer in model.model.layers]
    described = [kinds, model.multiply_adds, model.preprocessing.get_config()]
    digest = hashlib.sha256(json.dumps(described).encode())
    for weight in model.model.get_weights():
        digest.update(weight.tobytes())
    return digest.hexdigest()
