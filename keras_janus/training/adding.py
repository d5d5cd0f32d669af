"""Adding another pretrained network to a bundle, as it is."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import keras

from keras_janus.bundle.calibration import recover_calibration, with_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import Manifest
from keras_janus.bundle.writing import updating
from keras_janus.cnn.classifier import Classifier
from keras_janus.cnn.loading import Source
from keras_janus.core.network import Network, Origin
from keras_janus.core.plan import Level, Plan
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.image_lists import read_samples
from keras_janus.datasets.labels import class_order
from keras_janus.export.networks import Model, network_of, with_networks
from keras_janus.export.precision import in_float32
from keras_janus.measuring.bench import Bench
from keras_janus.measuring.levels import measured
from keras_janus.teaching.learning import with_heads
from keras_janus.teaching.own_classes import OwnPhoto, lacking_classes, with_classes
from keras_janus.vit.parts import parts_of
from keras_janus.vit.splitting import prune
from keras_janus.vit.variants import altered

logger = logging.getLogger("keras_janus")

_MOST_CHECKED = 100


def add_network(
    bundle: BundleFolder,
    model: Model,
    source: Source,
    images: tuple[Sequence[Entry], Sequence[int | None]] | None = None,
) -> tuple[BundleFolder, Level]:
    """Stores `model`, which was loaded from `source`. It is measured on `images`, if given."""
    model = _with_classes_of(bundle.manifest, model)
    network = separate_network(bundle.manifest, Origin.ADDED, model, source)
    level = Level.unmeasured(network)
    with updating(bundle) as (writer, manifest):
        if replaced := next((x for x in manifest.networks if x.role == network.role), None):
            logger.warning("This replaces the bundle's network %s, and its figures", replaced)
        before = recover_calibration(BundleFolder(bundle.folder, manifest))
        photos = getattr(model, "photo_record", None)
        manifest = with_networks(writer, manifest, {network: model}, photos)
        if images and network in lacking_classes(manifest):
            own = [OwnPhoto(entry.path, label) for entry, label in zip(*images, strict=True)]
            manifest = with_classes(writer, manifest, [network], own)
        manifest = with_heads(writer, manifest)
        if images:
            bench = Bench.for_batches(BundleFolder(bundle.folder, manifest))
            samples = read_samples(*images, manifest, _MOST_CHECKED)
            scores = bench.scores(samples, [bench.exported, Plan(level)])
            level = measured(bench, level, scores)
        after = before.only(lambda other: other.role != network.role).plus([level])
        return writer.commit(with_calibration(writer, manifest, after)), level


def separate_network(manifest: Manifest, origin: Origin, model: Model, source: Source) -> Network:
    """Its record, named after `source`. Raises unless it is cheaper than the bundle's model."""
    told = os.fspath(source) if isinstance(source, str | os.PathLike) else model.name
    if isinstance(source, str | os.PathLike) and Path(source).exists():  # No path is stored.
        told = Path(source).resolve().name
    stem = re.sub(r"(?i)\.keras$", "", told.rpartition("/")[2])
    name = re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_")[:60] or "network"
    if origin is Origin.STUDENT:
        name = f"student_{name}"
    elif name == "exported" or any(x.name == name and not x.is_separate for x in manifest.networks):
        name = f"added_{name}"
    network = network_of(manifest, name, origin, model, told.encode(errors="replace").decode())
    own = manifest.model.cost(manifest.schedule)
    if len(network.image_shape) != 3 or (cost := network.cost(network.schedule)) >= own:
        found = "a video model" if len(network.image_shape) != 3 else f"{cost / own:.2f} times that"
        raise ValueError(
            "The network must take single images, and do less work than the bundle's model. "
            f"Received: {told}, {found}"
        )
    return network


def _with_classes_of(manifest: Manifest, model: Model) -> Model:
    """`model` with its outputs in the bundle's order. The model that was given does not change."""
    count = model.num_outputs if isinstance(model, Classifier) else model.num_classes or 0
    if count != manifest.num_outputs:
        raise ValueError(
            f"The network must have the bundle's {manifest.num_outputs} classes, or be trained "
            f"for them by `distill --student`. Received: {count} classes"
        )
    if model.output_kind != manifest.output_kind:
        raise ValueError(
            f"The network's scores must be the bundle's kind, {manifest.output_kind}. "
            f"Received: {model.output_kind}"
        )
    if not (model.labels and manifest.labels):
        logger.info("Not both have names for their classes, so these are matched by index")
    order = class_order(model.labels, manifest.labels, count)
    labels = list(manifest.labels) if manifest.labels else model.labels
    if isinstance(model, Classifier):
        return replace(model if order == sorted(order) else _reordered(model, order), labels=labels)
    vit = prune(in_float32(model))
    if order == sorted(order):
        return vit
    copy = altered(vit, labels=labels, output_kind=vit.output_kind)
    head = parts_of(copy).head.classifier
    head.set_weights([weight[..., order] for weight in head.get_weights()])
    return copy


def _reordered(model: Classifier, order: list[int]) -> Classifier:
    if (old := model.head) is None:
        logits = keras.ops.take(model.model.outputs[0], order, axis=-1)
    else:
        head = keras.layers.Dense(len(order), use_bias=old.use_bias, name=old.name)
        logits = head(old.input)
        head.set_weights([weight[..., order] for weight in old.get_weights()])
    return replace(model, model=keras.Model(model.model.inputs[0], logits))
