"""`finetune`."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras
import numpy as np
from keras import ops

from keras_janus.core.checks import positive_number
from keras_janus.core.class_features import ClassFeatures, unit
from keras_janus.datasets.data_set import DataSet
from keras_janus.export.bundles import load_model, model_hash
from keras_janus.export.precision import in_float32
from keras_janus.training.adapters import Adapted
from keras_janus.training.augmenting import augmentation
from keras_janus.training.classes import Examples, divide, read_labelled
from keras_janus.training.features import all_features, cached_features
from keras_janus.training.linear import Marks, fit_linear, marks
from keras_janus.training.photos import Photos
from keras_janus.training.run import Run
from keras_janus.training.trainer import Trainer, require_tensorflow
from keras_janus.vit.model import ViT
from keras_janus.vit.parts import parts_of
from keras_janus.vit.shapes import Tensor
from keras_janus.vit.splitting import as_vit, prune
from keras_janus.vit.variants import with_new_head

logger = logging.getLogger("keras_janus")

DEFAULT_MODEL = "google/siglip-base-patch16-224"
_PEAK_RATE = 5e-4
_FEATURES_SHARE, _MOST_FEATURES = 0.6, 20_000
_MOST_EPOCHS = 40
# For `teach`, the finished model's features are kept for this many photos a class, time allowing.
_KEPT_A_CLASS, _LEAST_KEPT_A_CLASS, _KEEPING_SHARE = 32, 2, 0.07
_FEW_IMAGES = 2000
_NOISE = 0.01
_CHECK = 3  # Keras takes this many times as long as the int8 engine, for a held-out image.
_BETWEEN_CHECKS = 8  # Training goes on for this many times as long as a check takes.
_NO_TIME = (
    "The head is trained, but there was too little time for the backbone. More minutes may help"
)


def finetune(
    model: keras.Model | str | os.PathLike[str] | None,
    images: str | os.PathLike[str],
    *,
    validation: str | os.PathLike[str] | None = None,
    cost: float | None = None,
    minutes: float = 30,
    file_column: str | None = None,
    label_column: str | None = None,
) -> ViT:
    """Returns a classifier for the classes of `images`, trained from a pretrained ViT.

    A new head is fitted first, then the backbone is trained. The weights that do best on held-out
    images are kept. Called again with the same arguments, a stopped run goes on.

    Args:
        model: A hub id, a checkpoint folder, a `.keras` file, or a model, which does not change.
            None is google/siglip-base-patch16-224.
        images: A folder, in which an image's class is the folder that holds it, or a list. Of a
            set with splits, only the train split is trained on.
        validation: The held-out images, in the same form. By default the validation split, or a
            tenth of each class.
        cost: Train and return the model as `prune(model, cost=cost)` runs it.
        minutes: The most time to take.
        file_column: The lists' column of files, by heading or by number from 1.
        label_column: Their column of labels. In a folder, the level of the class folders.

    >>> mine = finetune("facebook/dinov2-small", "photos/", minutes=30)
    >>> mine.labels  # From the folders photos/cat/ and photos/dog/.
    ['cat', 'dog']
    """
    started, minutes = time.monotonic(), positive_number("minutes", minutes)
    data = read_labelled(images, validation, file_column=file_column, label_column=label_column)
    with trained_classifier(model, data, cost, minutes, started, logger.info) as classifier:
        return classifier


@contextmanager
def trained_classifier(
    source: keras.Model | str | os.PathLike[str] | None,
    data: DataSet,
    cost: float | None,
    minutes: float,
    started: float,
    tell: Callable[[str], None],
) -> Iterator[ViT]:
    """Trains a classifier, once `tell` has had each line of what was understood of `data`.

    The run can be resumed until the `with` ends without an error: make the classifier safe in it.
    """
    require_tensorflow("finetune")
    model, backbone_hash = _untrained(source, data.classes, cost)
    examples = divide(data, model.photo_record)
    for line in examples.summary:
        tell(line)
    identity = ["finetune", backbone_hash, model.schedule.get_config(), examples.identity]
    with Run(identity, minutes, started) as run:
        _train(model, examples, run)
        model.photo_record = examples.record
        yield model
        run.discard()


def _train(model: ViT, examples: Examples, run: Run) -> None:
    labels = examples.labels
    photos, held_out = (
        Photos(side.paths, model.preprocessing, model.image_shape)
        for side in (examples.training, examples.held_out)
    )
    if not (held := run.load("held-out")):
        (found,) = all_features(model, [(held_out, len(held_out))], "Running held-out images")
        held = dict(zip(("numbers", "features"), found, strict=True))
        run.save("held-out", held)
    most = min(len(photos), _MOST_FEATURES)
    cached = cached_features(model, photos, most, run, _FEATURES_SHARE, len(labels))
    targets, held_targets = (
        examples.training.targets[cached["numbers"]],
        examples.held_out.targets[held["numbers"]],
    )
    if unseen := sorted(set(range(len(labels))) - set(targets.tolist())):
        names = ", ".join(repr(labels[index]) for index in unseen[:5])
        logger.warning("No image of %d classes could be read: %s", len(unseen), names)
    kernel, bias = fit_linear(
        cached["features"], targets, held["features"], held_targets, len(labels)
    )
    parts_of(model).head.classifier.set_weights([kernel, bias])
    distinct = min(examples.distinct, len(held_targets))
    first = marks(held["features"] @ kernel + bias, held_targets)._replace(images=distinct)
    logger.info("With only the head trained, on %d images: %s", len(targets), first)

    def check(twin: keras.Model) -> Marks:
        logits = []
        for numbers in np.array_split(held["numbers"], -(-len(held_targets) // 4)):
            inputs = model.preprocessing.normalize(held_out.read(numbers)[1])
            logits.append(twin.predict_on_batch(inputs))
        return marks(np.concatenate(logits), held_targets)._replace(images=distinct)

    seconds = _CHECK * len(held_targets) * float(cached["seconds"])
    affordable = int(_KEEPING_SHARE * run.seconds / float(cached["seconds"]))
    count = min(max(affordable, _LEAST_KEPT_A_CLASS * len(labels)), _KEPT_A_CLASS * len(labels))
    most = _KEPT_A_CLASS * len(labels)
    kept = [(x["numbers"][:n], x["features"][:n]) for x, n in ((cached, most), (held, None))]
    if run.left > 3 * seconds or run.load("training"):
        sizes = min(count, len(photos)), len(held_out)
        times = seconds, sum(sizes) * float(cached["seconds"])
        if _train_backbone(model, photos, examples.training.targets, run, check, *times, first):
            sets = zip((photos, held_out), sizes, strict=True)
            kept = all_features(model, sets, "Keeping what `teach` needs")
    else:
        logger.warning(_NO_TIME)
    (trained, rows), (fresh, fresh_rows) = kept
    model._class_features = ClassFeatures(
        unit(np.concatenate([rows, fresh_rows])),
        np.concatenate([examples.training.targets[trained], examples.held_out.targets[fresh]]),
        np.repeat([False, True], [len(trained), len(fresh)]),
        model_hash(model),
    )


def _untrained(
    source: keras.Model | str | os.PathLike[str] | None, labels: list[str], cost: float | None
) -> tuple[ViT, str]:
    """The model to train, and the hash of what it starts from."""
    given = isinstance(source, keras.Model)
    loaded = source if given else load_model(os.fspath(source or DEFAULT_MODEL))
    vit = in_float32(as_vit(loaded))
    if len(vit.image_shape) == 4:
        raise ValueError(
            "`finetune` trains models of single images. Train a video model with Keras's `fit`. "
            f"Received: image_shape={vit.image_shape}"
        )
    dropped = [label for label in vit.labels or () if label not in labels]
    # A pretrained checkpoint's classes are expected to go, unless the photos are of some of them.
    own = given or vit.photo_record or str(source).lower().endswith(".keras")
    if dropped and (own or len(dropped) < len(vit.labels or ())):
        logger.warning(
            "The new model has only the classes of these photos, and drops %d of the %d that it "
            "had: %s. To keep a class, give photos of it too",
            len(dropped),
            len(vit.labels or ()),
            ", ".join(map(repr, dropped[:10])) + ", ..." * (len(dropped) > 10),
        )
    return with_new_head(prune(vit, cost=cost), labels, share=not given), model_hash(vit)


def _train_backbone(
    model: ViT,
    photos: Photos,
    targets: np.ndarray,
    run: Run,
    check: Callable[[keras.Model], Marks],
    check_seconds: float,
    afterwards: float,
    first: Marks,
) -> bool:
    """Leaves `model` with the weights that do best in `check`. False if those are its own."""
    adapted = Adapted([model])
    trainer, (twin,) = Trainer(adapted, _cross_entropy, _PEAK_RATE), adapted.models
    # With more minutes the head has been fitted again, and may beat the best so far.
    if not (best := run.load("best")) or first.loss < Marks(*best["marks"]).loss:
        run.save("best", trainer.state(optimizer=False) | {"marks": np.array(first)})
    trainer.restore(run.load("training"))

    def keep_if_best() -> None:
        found = check(twin)
        logger.info("After %d images with the backbone: %s", trainer.images, found)
        # Mere sureness lowers the loss too, so accuracy must hold as well.
        holds = found.accuracy >= first.accuracy - _NOISE
        if holds and found.loss < Marks(*run.load("best")["marks"]).loss:
            run.save("best", trainer.state(optimizer=False) | {"marks": np.array(found)})

    augment, batches = augmentation(), trainer.micro_batches(len(photos))
    until, checked = 0.98 * run.seconds - check_seconds - afterwards, run.spent
    pause = max(_BETWEEN_CHECKS * check_seconds, (until - run.spent) / 10)
    for share_of_time in run.steps("training", "Training", until, trainer.state):
        epochs = trainer.images / len(photos)
        if epochs >= _MOST_EPOCHS:
            run.finish("training", trainer.state())
            break
        # Even views are crops that are not mirrored: a class may be a word, or an arrow.
        batch, view = next(batches), 2 * (int(epochs) + 1)
        found, pixels = photos.read(batch + view * len(photos))
        if len(found):
            inputs = model.preprocessing.normalize(augment(pixels))
            done = max(share_of_time, epochs / _MOST_EPOCHS)
            trainer.step(twin, inputs, targets[batch[found]], done)
        if trainer.images and checked + pause < run.spent < until - pause / 2:
            keep_if_best()
            checked = run.spent
    if trainer.images:
        keep_if_best()
    if trainer.images < min(len(photos), _FEW_IMAGES):
        logger.warning("%s. It saw %d of the %d images", _NO_TIME, trainer.images, len(photos))
    best = run.load("best")
    logger.info("Kept the best weights: %s", Marks(*best["marks"]))
    trainer.restore(best)
    adapted.fold()
    return not np.allclose(best["marks"], first)


def _cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    return ops.mean(ops.sparse_categorical_crossentropy(targets, logits, from_logits=True))
