"""`finetune`."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_janus.core.checks import positive_number
from keras_janus.export.bundles import load_model, model_hash
from keras_janus.export.precision import in_float32
from keras_janus.training.adapters import Adapted
from keras_janus.training.classes import Task, read_task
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
_NOISE = 0.01
_CHECK = 3  # Keras takes this many times as long as the int8 engine, for a held-out image.
_BETWEEN_CHECKS = 8  # Training goes on for this many times as long as a check takes.


def finetune(
    model: keras.Model | str | os.PathLike[str] | None,
    images: str | os.PathLike[str],
    *,
    validation: str | os.PathLike[str] | None = None,
    cost: float | None = None,
    minutes: float = 30,
) -> ViT:
    """Returns a classifier for the classes of `images`, trained from a pretrained ViT.

    A new head is fitted first, then the backbone is trained. The weights that do best on held-out
    images are kept. Called again with the same arguments, a stopped run goes on.

    Args:
        model: A hub id, a checkpoint folder, a `.keras` file, or a model, which does not change.
            None is google/siglip-base-patch16-224.
        images: A folder, in which an image's class is the folder that holds it, or a list.
        validation: The held-out images, in the same form. By default a tenth of each class.
        cost: Train and return the model as `prune(model, cost=cost)` runs it.
        minutes: The most time to take.

    >>> mine = finetune("facebook/dinov2-small", "photos/", minutes=30)
    >>> mine.labels  # From the folders photos/cat/ and photos/dog/.
    ['cat', 'dog']
    """
    started, minutes = time.monotonic(), positive_number("minutes", minutes)
    task = read_task(Path(images), None if validation is None else Path(validation))
    classifier, run = train_classifier(model, task, cost, minutes, started)
    run.discard()
    return classifier


def train_classifier(
    source: keras.Model | str | os.PathLike[str] | None,
    task: Task,
    cost: float | None,
    minutes: float,
    started: float,
) -> tuple[ViT, Run]:
    """The classifier, and its run, which the caller discards once the classifier is safe."""
    require_tensorflow("finetune")
    model, backbone_hash = _untrained(source, task.labels, cost)
    photos, held_out = (
        Photos(examples.paths, model.preprocessing, model.image_shape)
        for examples in (task.training, task.held_out)
    )
    identity: list[object] = ["finetune", backbone_hash, model.schedule.get_config(), task.labels]
    identity += [photos.identity(), held_out.identity()]
    identity += [task.training.targets.tolist(), task.held_out.targets.tolist()]
    run = Run(identity, minutes, started)

    if not (held := run.load("held-out")):
        held = dict(zip(("numbers", "features"), all_features(model, held_out), strict=True))
        run.save("held-out", held)
    most = min(len(photos), _MOST_FEATURES)
    cached = cached_features(model, photos, most, run, _FEATURES_SHARE * run.seconds)
    targets, held_targets = (
        task.training.targets[cached["numbers"]],
        task.held_out.targets[held["numbers"]],
    )
    if unseen := sorted(set(range(len(task.labels))) - set(targets.tolist())):
        names = ", ".join(repr(task.labels[index]) for index in unseen[:5])
        logger.warning("No image of %d classes was read, or read in time: %s", len(unseen), names)
    kernel, bias = fit_linear(
        cached["features"], targets, held["features"], held_targets, len(task.labels)
    )
    parts_of(model).head.classifier.set_weights([kernel, bias])
    first = marks(held["features"] @ kernel + bias, held_targets)
    logger.info("With only the head trained, on %d images: %s", len(targets), first)

    def check(twin: keras.Model) -> Marks:
        logits = []
        for numbers in np.array_split(held["numbers"], -(-len(held_targets) // 4)):
            inputs = model.preprocessing.normalize(held_out.read(numbers)[1])
            logits.append(twin.predict_on_batch(inputs))
        return marks(np.concatenate(logits), held_targets)

    seconds = _CHECK * len(held_targets) * float(cached["seconds"])
    if run.left > 3 * seconds or run.load("training"):
        _train_backbone(model, photos, task.training.targets, run, check, seconds, first)
    else:
        logger.info("Too little time is left to train the backbone")
    return model, run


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
    return with_new_head(prune(vit, cost=cost), labels, share=not given), model_hash(vit)


def _train_backbone(
    model: ViT,
    photos: Photos,
    targets: np.ndarray,
    run: Run,
    check: Callable[[keras.Model], Marks],
    check_seconds: float,
    first: Marks,
) -> None:
    """Leaves `model` with the weights that do best in `check`, which may be those that it has."""
    adapted = Adapted([model])
    trainer, (twin,) = Trainer(adapted, _cross_entropy, _PEAK_RATE), adapted.models
    if not run.load("best"):
        run.save("best", trainer.state(optimizer=False) | {"marks": np.array(first)})
    trainer.restore(run.load("training"))

    def keep_if_best() -> None:
        found = check(twin)
        logger.info("After %d images with the backbone: %s", trainer.images, found)
        # Mere sureness lowers the loss too, so accuracy must hold as well.
        holds = found.accuracy >= first.accuracy - _NOISE
        if holds and found.loss < Marks(*run.load("best")["marks"]).loss:
            run.save("best", trainer.state(optimizer=False) | {"marks": np.array(found)})

    augment, batches = _augmentation(), trainer.micro_batches(len(photos))
    until, checked = 0.98 * run.seconds - check_seconds, run.spent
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
        if checked + pause < run.spent < until - pause / 2:
            keep_if_best()
            checked = run.spent
    keep_if_best()
    best = run.load("best")
    logger.info("Kept the best weights: %s", Marks(*best["marks"]))
    trainer.restore(best)
    adapted.fold()


def _augmentation() -> Callable[[np.ndarray], np.ndarray]:
    common = {"dtype": "float32", "seed": 0}
    layers = keras.layers.Pipeline(
        [
            keras.layers.RandomRotation(0.05, **common),
            keras.layers.RandomContrast(0.3, **common),
            keras.layers.RandomBrightness(0.15, **common),
        ]
    )
    augment = tf.function(lambda pixels: layers(pixels, training=True), autograph=False)
    return lambda pixels: augment(pixels.astype(np.float32)).numpy()


def _cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    return ops.mean(ops.sparse_categorical_crossentropy(targets, logits, from_logits=True))
